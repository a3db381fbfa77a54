"""Text that is no protein sequence, though every letter of it could be an amino acid."""

from __future__ import annotations

import re

from openfold.np.residue_constants import restype_3to1

_OTHER_FORMATS = {
    r"LOCUS\s|ORIGIN\s*$|//$|/translation=": "a GenBank or UniProt record",
    r"ID {3}\w|SQ {3}SEQUENCE": "a UniProt or EMBL record",
    r">(?:P1|F1);": "a PIR file",
    r"CLUSTAL\s": "an alignment",
    r"(?:ATOM|HETATM) +\d|(?:HEADER|REMARK) |data_\w": "a structure",
}
_OTHER_FORMAT = re.compile("|".join(f"({pattern})" for pattern in _OTHER_FORMATS))
# Boltz and Chai give a record's kind in one of the first two fields of its header.
_OTHER_MOLECULE = re.compile(
    r"(dna|rna|ligand|glycan)\||[^|\s]*\|(dna|rna|smiles|ccd)(?:\||$)|\S+ mol:(na) ", re.IGNORECASE
)
_THREE_LETTER_CODES = {*restype_3to1, "SEC", "PYL", "XAA", "UNK", "ASX", "GLX", "TER"}
_SPELLED_OUT = re.compile(r"(?:H-|NH2-)?[A-Z][a-z]{2}(?:[ -]*[A-Z][a-z]{2})+|\w{3}(?:[ -]+\w{3})+")
_WORDS = re.compile(r"[A-Za-z][a-z]+(?: [A-Za-z]\w*)+|[A-Z][a-z]{2,}|[a-z]*[bjouz][a-z]*")
_MIN_BASES = 8


def other_format(line: str) -> str | None:
    """What kind of file a line comes from, if it is not FASTA."""
    match = _OTHER_FORMAT.match(line)
    return list(_OTHER_FORMATS.values())[match.lastindex - 1] if match and match.lastindex else None


def names_other_molecule(header: str) -> bool:
    return _OTHER_MOLECULE.match(header) is not None


def is_three_letter_code(text: str) -> bool:
    """`Met Lys`, `Met-Lys` or `MetLys`; unbroken capitals only from three different codes."""
    letters = re.sub(r"[^A-Za-z]", "", text.removeprefix("H-").removesuffix("-OH")).upper()
    if len(letters) < 6 or letters[:3] not in _THREE_LETTER_CODES:
        return False
    codes = {letters[start : start + 3] for start in range(0, len(letters), 3)}
    return codes <= _THREE_LETTER_CODES and (len(codes) > 2 or bool(_SPELLED_OUT.match(text)))


def is_nucleic_acid(chain: str) -> bool:
    """Nine letters in ten are bases, and all four occur. No natural protein comes near that."""
    if "U" in chain and not chain.strip("ACGU"):
        return len(chain) > 3
    counts = [*map(chain.count, "ACG"), chain.count("T") + chain.count("U")]
    share = (sum(counts) + chain.count("N")) / len(chain)
    return len(chain) >= _MIN_BASES and all(counts) and share >= 0.9


def is_title(line: str, following: str, starts_file: bool) -> bool:
    """Whether a line is written unlike the sequence below it, and like a name.

    Inside a record it has to read as words, since tags and linkers get lines of their own.
    """
    differs_in_case = following.isupper() and not line.isupper()
    is_words = len(line) < 200 and _WORDS.fullmatch(line) is not None
    if not starts_file:
        return differs_in_case and is_words
    has_lone_spaces = " " in line and " " not in following and len(following) > 10
    is_capitalised = line[:1].isupper() and is_words
    return differs_in_case or is_capitalised or has_lone_spaces or 2 * len(line) <= len(following)
