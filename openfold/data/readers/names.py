"""The many spellings of a PDB entry or chain."""

from __future__ import annotations

import re
import sys
from urllib.parse import quote, unquote

_PDB_NAME = re.compile(
    r"(?:pdb_0000|pdb[|:]?)?([0-9][a-z0-9]{3})"
    r"(?:\.(?:cif|bcif|pdb|ent)(?:\.gz)?)?"
    r"(?:[_.:|/-]([a-z0-9]{1,4})|([a-z]))?",
    re.IGNORECASE | re.ASCII,
)
_STRUCTURE_ENDING = re.compile(r"\.(?:cif|mmcif|bcif|pdb|ent|pdb1|pqr|pdbqt|gro)(?:\.gz)?$", re.I)
# What separates names in a list, starts a comment, or starts a formula in a spreadsheet.
_UNSAFE_IN_A_LIST = re.compile(r"[^\w.+()-]|^[+-]")


def split_name(name: str) -> tuple[str, str]:
    """The lower-case entry id and the chain of `<id>_<chain>`; no chain for a bare id."""
    entry, separator, chain = name.rpartition("_")
    return (entry.lower(), chain) if separator else (name.lower(), "")


def standard_name(name: str) -> str:
    """`1ABC.A`, `1abcA`, `pdb|1ABC|A` or `pdb_00001abc_A` as `1abc_A`. Other names are kept."""
    if not (match := _PDB_NAME.fullmatch(name)):
        return name
    return "_".join(filter(None, (match[1].lower(), match[2], match[3])))


def parse_name(name: str) -> tuple[str, str]:
    """As `split_name`, for any spelling."""
    return split_name(standard_name(name))


def entry_spellings(entry_id: str) -> tuple[str, ...]:
    """A lower-case id, and after it the PDB's short or extended id of the same entry."""
    if len(entry_id) == 12 and entry_id.startswith("pdb_0000"):
        return entry_id, entry_id[8:]
    is_short = len(entry_id) == 4 and entry_id[0].isdigit()
    return (entry_id, f"pdb_0000{entry_id}") if is_short else (entry_id,)


def without_extension(name: str) -> str:
    """The id in a structure file's name or path; any other name is kept."""
    stem = file_stem(name)
    return name if stem is None else re.split(r"[/\\]", stem)[-1]


def file_stem(name: str) -> str | None:
    """What precedes the extension, if that is one of a structure file."""
    ending = _STRUCTURE_ENDING.search(name)
    return name[: ending.start()] if ending else None


def escape_name(name: str) -> str:
    """As one word of a list: `my design` is `my%20design`, as in a URL."""

    def escaped(match: re.Match[str]) -> str:
        return "%2D" if match[0] == "-" else quote(match[0], "", errors="surrogateescape")

    return _UNSAFE_IN_A_LIST.sub(escaped, name)


def as_line(name: str) -> str:
    """As a whole line of a list, which needs an escape only for the oddest names."""
    is_plain = name.isprintable() and name == name.strip() and name[0] not in "=+-@"
    return name if is_plain and "%" not in name and "\\" not in name else escape_name(name)


def unescape_name(word: str) -> str:
    return as_listed_by_the_system(unquote(word, errors="surrogateescape"))


def as_listed_by_the_system(text: str) -> str:
    """In an ASCII locale, Python gives the other letters of a file's name as undecoded bytes."""
    if text.isascii() or sys.getfilesystemencoding() != "ascii":
        return text
    return text.encode(errors="surrogateescape").decode("ascii", "surrogateescape")
