"""A structure file of any format that we read, told by its content."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import gemmi

from openfold.data.readers.blob import Blob
from openfold.data.readers.coordinates.binary_cif import is_binary_cif, read_binary_cif
from openfold.data.readers.coordinates.pdb_text import tidy_pdb
from openfold.data.readers.header import Header, mmcif_header, pdb_header
from openfold.errors import InputError

# In order of preference, where an entry has several.
STRUCTURE_EXTENSIONS = ("cif", "mmcif", "bcif", "pdb", "ent", "pdb1", "pqr", "pdbqt", "gro")
# Old PDB files keep a line number where new ones have element and charge.
_PDB_COLUMNS = 76

_MMCIF_START = re.compile(rb"(?:\s*+#[^\n]*+\n)*+\s*+data_", re.IGNORECASE)
_PROTEINNET_START = re.compile(rb"\s*\[(ID|PRIMARY)\]")
_GRO_START = re.compile(rb"[^\n]*\n *(\d{1,9}) *\n(?=[ \d]{4}\d[^\n]{15}[ \d-]{4}\.)")


@dataclass(frozen=True)
class StructureFile:
    """`block` is the one of `document` that has the atoms. Only mmCIF and BinaryCIF have them."""

    structure: gemmi.Structure
    header: Header
    document: gemmi.cif.Document | None = None
    block: gemmi.cif.Block | None = None


def open_structure(blob: Blob, max_bytes: int) -> StructureFile:
    with blaming(blob, ValueError, RuntimeError, IndexError):
        if is_binary_cif(blob.head()):
            file = _from_cif(read_binary_cif(blob.read_binary(max_bytes)))
        else:
            file = _from_text(blob, blob.read(max_bytes))
    if not len(file.structure) or not file.structure[0].count_atom_sites():
        raise blob.error("holds no atoms; expected a whole mmCIF or PDB file")
    return file


@contextmanager
def blaming(blob: Blob, *kinds: type[Exception]) -> Iterator[None]:
    """gemmi refuses a file with errors of these kinds."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        located = re.match(r"(?:data|string):(\d+)\S*(?: in \S+)? *(.*)", str(error))
        line, cause = (int(located[1]), located[2]) if located else (None, str(error))
        raise blob.error(f"not a valid structure file ({cause.strip()[:200]})", line) from error


def _from_text(blob: Blob, content: bytes) -> StructureFile:
    if _PROTEINNET_START.match(content) or ".core" in blob.name.lower()[-8:]:
        raise blob.error(
            "ProteinNet .core files are not supported: they hold only the backbone, and the "
            "losses need side chains. Use the entry's mmCIF file."
        )
    if _MMCIF_START.match(content):
        return _from_cif(gemmi.cif.read_string(content, check_level=0))
    if gro := _GRO_START.match(content):
        content = _gro_as_pdb(content[gro.end() :], int(gro[1]))
    content = tidy_pdb(content)
    structure = gemmi.read_pdb_string(content, max_line_length=_PDB_COLUMNS, ignore_ter=True)
    return StructureFile(structure, pdb_header(structure, content))


def _from_cif(document: gemmi.cif.Document) -> StructureFile:
    block = next((b for b in document if b.find_values("_atom_site.Cartn_x")), document[0])
    return StructureFile(
        gemmi.make_structure_from_block(block), mmcif_header(block), document, block
    )


def _gro_as_pdb(table: bytes, count: int) -> bytes:
    """GROMACS's columns, in nanometres, are as wide as their decimal points are apart."""
    lines = table.split(b"\n", count)
    if len(lines) <= count:
        raise ValueError(f"it ends before its {count:,} atoms do")
    width = lines[0].index(b".", 25) - 24
    records = []
    for line in lines[:count]:
        x, y, z = (10 * float(line[20 + i * width :][:width]) for i in range(3))
        atom, residue = line[10:15].strip()[:4].ljust(3), line[5:10].strip()[:4]
        fields = atom, residue, int(line[:5]) % 10_000, x, y, z
        records.append(b"ATOM      1 %4s %-4s %4d    %8.3f%8.3f%8.3f\n" % fields)
    return b"".join(records)
