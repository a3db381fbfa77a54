"""The chains that `openfold align` is given, named as training and prediction look for them."""

from pathlib import Path

from tqdm import tqdm

from openfold.data.catalog.layouts import Structures, chain_names
from openfold.data.readers.coordinates.formats import STRUCTURE_EXTENSIONS
from openfold.data.readers.structure import read_structure
from openfold.data.search.pairing import Complex
from openfold.data.targets import read_targets
from openfold.errors import InputError

Chains = list[tuple[str, str]]

_STRUCTURE_SUFFIXES = tuple(f".{extension}" for extension in STRUCTURE_EXTENSIONS)


def read_chains(source: Path) -> tuple[Chains, list[str]]:
    """(name, sequence) of each chain in a file or folder, and why some files are left out."""
    chains, _, failures = read_inputs(source)
    return chains, failures


def read_inputs(source: Path) -> tuple[Chains, list[Complex], list[str]]:
    """As `read_chains`, with the complexes that the chains form in between."""
    is_structure = source.name.lower().removesuffix(".gz").endswith(_STRUCTURE_SUFFIXES)
    entries, failures = _structure_chains(source) if is_structure or source.is_dir() else ({}, [])
    chains = [chain for found in entries.values() for chain in found]
    complexes = [Complex.of_structure(entry, found) for entry, found in entries.items()]
    if not is_structure:
        try:
            targets, left_out = read_targets(source, complexes=True)
        except InputError as error:  # There is no FASTA file.
            if not chains and not failures:
                raise InputError(f"{error}, and no mmCIF or PDB file with a protein") from error
        else:
            chains += [chain for target in targets for chain in target.chains]
            complexes += [Complex.of_target(target.name, target.chains) for target in targets]
            failures += left_out.values()
    if not chains:
        raise InputError("\n".join(failures) or f"{source} has no protein chain.")
    return chains, complexes, failures


def _structure_chains(source: Path) -> tuple[dict[str, Chains], list[str]]:
    structures = Structures(source)
    entries: dict[str, Chains] = {}
    failures = []
    for entry in tqdm(sorted(set(structures.table.names())), "Reading", delay=2, disable=None):
        if (file := structures.find(entry)) is None:
            continue
        try:
            found = read_structure(file).chains
        except InputError as error:
            failures.append(str(error))
            continue
        names = chain_names(entry, found, structures.table.rows)
        for name, chain in zip(names, found.values(), strict=True):
            entries.setdefault(entry, []).append((name, chain.sequence))
    return entries, failures
