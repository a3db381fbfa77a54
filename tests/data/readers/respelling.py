"""Pieces of haemoglobin, written as simulation and design programs write them."""

import io
from dataclasses import dataclass, replace
from functools import cache

import biotite.structure.io.pdbx as pdbx
import gemmi

from openfold.resources import EXAMPLE_DIR

STATES = {
    "HIS": ["HID", "HIE", "HIP", "HSD", "HSE", "HSP", "HISE", "HISD"],
    "CYS": ["CYX", "CYM", "CYS2"],
    "ASP": ["ASH", "ASPP"],
    "GLU": ["GLH", "GLUH"],
    "LYS": ["LYN", "LSN", "LYSH"],
}
OXYGENS = [("O", "OXT"), ("OT1", "OT2"), ("OC1", "OC2"), ("O1", "O2")]
SOLVENTS = [("SOL", "OW"), ("WAT", "O"), ("TIP3", "OH2"), ("HOH", "O"), ("CA", "CA"), ("CAL", "CA")]
SOLVENTS += [("Na+", "Na+"), ("CLA", "CLA"), ("POPC", "P")]
SCORE_LINES = ["atomic_contacts 14", "hetatm_sasa 3.5", "model_score -3", "ter_dist 8", "END_x 1"]
CHAIN_MARKS = ["ids", "segments", "filler", "ter", "one_id", "restart", "terminal_oxygen"]


@dataclass(frozen=True)
class Residue:
    name: str
    atoms: dict
    record: str = "ATOM"


@cache
def _haemoglobin():
    structure = gemmi.read_structure(str(EXAMPLE_DIR / "mmcif/2hhb.cif"))
    return [
        [Residue(r.name, {a.name: a.pos.tolist() for a in r}) for r in chain.get_polymer()]
        for chain in structure[0]
    ]


def pieces(rng):
    """Two to four chains, some of them copies, each with a terminal oxygen."""
    start, length = rng.randrange(110), rng.randint(4, 25)
    chains = [chain[start : start + length] for chain in _haemoglobin()[: rng.randint(2, 4)]]
    for chain in chains:
        oxygen = [x + 1 for x in chain[-1].atoms["C"]]
        chain[-1] = replace(chain[-1], atoms=chain[-1].atoms | {"OXT": oxygen})
    return chains


def residue_lines(residue, chain_id, number, segment=""):
    return [
        f"{residue.record:<6}    1 {name.ljust(3):>4}"
        + f" {residue.name:>3}".ljust(5)
        + f"{chain_id}{number:4}    {x:8.3f}{y:8.3f}{z:8.3f}  1.00 20.00      {segment}".rstrip()
        for name, (x, y, z) in residue.atoms.items()
    ]


def pdb_text(chains, marks="ids", solvent=(), first_number=1):
    lines, number = [], first_number
    for letter, chain in zip("ABCD", chains, strict=False):
        chain_id = {"ids": letter, "filler": "P", "one_id": "A"}.get(marks, " ")
        segment = f"PRO{letter}" if marks in ("segments", "filler") else ""
        if marks not in ("ter", "terminal_oxygen"):
            number = first_number
        for residue in chain:
            lines += residue_lines(residue, chain_id, number, segment)
            number += 1
        lines += ["TER"] * (marks == "ter")
    for offset, residue in enumerate(solvent):
        lines += residue_lines(residue, chain_id, number + offset, segment and "SOLV")
    return "\n".join([*lines, "END", ""])


def renamed(chain, rng):
    """Force-field names, hydrogens, caps, and the atoms of each residue in any order."""
    result = []
    for residue in chain:
        new_names = {"CD1": rng.choice(["CD", "CD1"])} if residue.name == "ILE" else {}
        if "OXT" in residue.atoms:
            new_names |= dict(zip(("O", "OXT"), rng.choice(OXYGENS), strict=True))
        atoms = [(new_names.get(name, name), place) for name, place in residue.atoms.items()]
        atoms += [(name, residue.atoms["N"]) for name in rng.sample(["HN", "1HB", "HG11"], 1)]
        rng.shuffle(atoms)
        name = rng.choice([residue.name, *STATES.get(residue.name, [])])
        is_inner = 0 < len(result) < len(chain) - 1
        record = "HETATM" if name != residue.name and is_inner and rng.random() < 0.5 else "ATOM"
        result.append(Residue(name, dict(atoms), record))
    if rng.random() < 0.3 and len(result[0].name) == 3:
        result[0] = replace(result[0], name="N" + result[0].name)
    if rng.random() < 0.5:
        x, y, z = chain[0].atoms["N"]
        result.insert(0, Residue("ACE", {"CA": (x + 2.4, y, z), "C": (x + 1.3, y, z)}))
    return result


def respelled_pdb(chains, rng):
    name, atom = rng.choice(SOLVENTS)
    solvent = [Residue(name, {atom: (90, 4 * i, 0)}) for i in range(rng.choice([0, 3, 200]))]
    chains = [renamed(chain, rng) for chain in chains]
    text = pdb_text(chains, rng.choice(CHAIN_MARKS), solvent, rng.choice([1, -2, 500]))
    if rng.random() < 0.3:
        text = text.removesuffix("END\n") + "\n".join(rng.sample(SCORE_LINES, 3))
    return text


def gro_text(chains):
    residues = [(n, r) for chain in chains for n, r in enumerate(chain, 1)]
    lines = [
        f"{number:5}{residue.name:<5}{name:>5}    1" + "".join(f"{x / 10:9.4f}" for x in place)
        for number, residue in residues
        for name, place in residue.atoms.items()
    ]
    return "\n".join(["A title", f"{len(lines):5}", *lines, "   6.0   6.0   6.0", ""])


def binary_cif(text, compressed=True):
    """The mmCIF text, as Biotite encodes it."""
    file = pdbx.BinaryCIFFile()
    for block_name, block in pdbx.CIFFile.deserialize(text).items():
        file[block_name] = pdbx.BinaryCIFBlock()
        for name, table in block.items():
            columns = {key: _typed(column) for key, column in table.items()}
            file[block_name][name] = pdbx.BinaryCIFCategory(columns)
    stream = io.BytesIO()
    (pdbx.compress(file) if compressed else file).write(stream)
    return stream.getvalue()


def _typed(column):
    mask = None if column.mask is None else column.mask.array
    for kind in (int, float):
        try:
            return pdbx.BinaryCIFColumn(column.as_array(kind, masked_value=0), mask)
        except (ValueError, OverflowError):
            continue
    return pdbx.BinaryCIFColumn(column.data.array, mask)
