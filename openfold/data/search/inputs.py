"""The chains that `openfold align` is given, named as training and prediction look for them."""

from pathlib import Path

from tqdm import tqdm

from openfold.data.catalog.layouts import Structures
from openfold.data.readers.structure import read_structure
from openfold.data.targets import read_targets
from openfold.errors import InputError

Chains = list[tuple[str, str]]

_STRUCTURE_SUFFIXES = (".cif", ".mmcif", ".pdb", ".ent")


def read_chains(source: Path) -> tuple[Chains, list[str]]:
    """(name, sequence) of each chain in a file or folder, and why some files are left out."""
    is_structure = source.name.lower().removesuffix(".gz").endswith(_STRUCTURE_SUFFIXES)
    chains, failures = _structure_chains(source) if is_structure or source.is_dir() else ([], [])
    if not is_structure:
        try:
            targets, left_out = read_targets(source, complexes=True)
        except InputError as error:  # There is no FASTA file.
            if not chains and not failures:
                raise InputError(f"{error}, and no mmCIF or PDB file with a protein") from error
        else:
            chains += [chain for target in targets for chain in target.chains]
            failures += left_out.values()
    if not chains:
        raise InputError("\n".join(failures) or f"{source} has no protein chain.")
    return chains, failures


def _structure_chains(source: Path) -> tuple[Chains, list[str]]:
    structures = Structures(source)
    chains, failures = [], []
    for entry in tqdm(sorted(set(structures.table.names())), "Reading", delay=2, disable=None):
        if (file := structures.find(entry)) is None:
            continue
        try:
            found = read_structure(file).chains
        except InputError as error:
            failures.append(str(error))
            continue
        for chain_id, chain in found.items():
            # A file of one chain may carry that chain's name already, as 1abc_A.pdb does.
            stem = entry.removesuffix(f"_{chain_id.lower()}") if len(found) == 1 else entry
            chains.append((f"{stem}_{chain_id}" if chain_id.strip() else stem, chain.sequence))
    return chains, failures
