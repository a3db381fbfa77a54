"""What simulation and design programs call residues and atoms."""

from __future__ import annotations

from functools import lru_cache

import gemmi

from openfold.np import residue_constants as rc

# Amber, CHARMM, GROMACS and Maestro name a residue by its protonation or its bond.
_STATES = {
    "HIS": "HID HIE HIP HSD HSE HSP HISA HISB HISD HISE HISH HISP HIS1",
    "CYS": "CYX CYM CYS1 CYS2 CYSD CYSH",
    "ASP": "ASH AS4 ASPH ASPP",
    "GLU": "GLH GL4 GLUH GLUP",
    "LYS": "LYN LYP LSN LYSH LYSN",
    "ARG": "AR0 ARN ARGN",
    "ASN": "NLN ASN1",
    "SER": "OLS",
    "THR": "OLT",
    "TYR": "TYM",
}
FORCE_FIELD_NAMES = {name: parent for parent, names in _STATES.items() for name in names.split()}
# Amber's first and last residues: NALA, CHIE.
FORCE_FIELD_NAMES |= {
    end + name: FORCE_FIELD_NAMES.get(name, name)
    for name in (*rc.restype_3to1, *FORCE_FIELD_NAMES)
    for end in "NC"
    if len(name) == 3
}
CAPS = frozenset({"ACE", "FOR", "NAC", "NH2", "NHE", "NMA", "NME"})
ATOM_ALIASES = {
    **dict.fromkeys(("OT1", "OC1", "OCT1", "O'"), "O"),
    **dict.fromkeys(("OT2", "OC2", "OCT2", "O''", "OT"), "OXT"),
}
# Modified residues and ligands use these names for other atoms.
_STANDARD_ONLY_ALIASES = {"O1": "O", "O2": "OXT"}


@lru_cache(maxsize=4096)
def one_letter(name: str) -> str:
    """A modified residue has its parent's letter, and anything else `X`."""
    known = gemmi.find_tabulated_residue(name)
    if known and known.is_amino_acid() and known.one_letter_code.isalpha():
        return known.one_letter_code.upper()
    return "X"


def standard_atom_name(residue_name: str, name: str) -> str:
    """The archive's name for an atom of a standard residue."""
    if (residue_name, name) == ("ILE", "CD"):
        return "CD1"
    return ATOM_ALIASES.get(name) or _STANDARD_ONLY_ALIASES.get(name, name)


def is_hydrogen(name: str) -> bool:
    """Of an amino acid. Files without elements leave `HG` and `HE` open to other readings."""
    return name.lstrip("0123456789")[:1] in "HD"


def standard_residue_name(residue: gemmi.Residue) -> str:
    """The archive has components of its own under some of these names: HSE is homoserine."""
    parent = FORCE_FIELD_NAMES.get(residue.name)
    if parent is None:
        return residue.name
    heavy = {standard_atom_name(parent, a.name) for a in residue if not is_hydrogen(a.name)}
    is_other = residue.het_flag == "H" and not heavy <= {*rc.residue_atoms[parent], "OXT"}
    return residue.name if is_other else parent
