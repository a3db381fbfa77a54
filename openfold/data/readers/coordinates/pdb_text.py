"""PDB text as programs bend it, made into what the archive would write."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from openfold.data.readers.coordinates.names import (
    FORCE_FIELD_NAMES,
    one_letter,
    standard_atom_name,
)
from openfold.data.readers.coordinates.polymers import MAX_CA_STEP, MAX_PEPTIDE_BOND
from openfold.np.protein import PDB_CHAIN_IDS

# Rosetta ends a file with its scores, one to a line, which gemmi would take by their first letters.
_NO_RECORD = re.compile(
    rb"\n(?!HETATM|[A-Z]{3,6}(?![A-Za-z_:])|(?i:atom  |hetatm)[^\n]{28}\.|\n)[^\n]+"
)
_FIRST_MODEL_END = re.compile(rb"\nEND(?:MDL)?\b")
_ALPHA_CARBON = re.compile(rb"\n(?:ATOM|HETA).{8}(?: CA |CA  )(.)(...)(..)(.{5})")
_DECLARED_CHAIN = re.compile(rb"\nSEQRES.{4}(..)")
_SEGMENT_LETTER = re.compile(rb"(?:PRO)?([A-Z])")
_BLANK = b"  "
# VMD and CHARMM-GUI fill the chain column with these, and tell chains apart by their segments.
_FILLERS = (b" P", b" X")


@dataclass
class _Residue:
    start: int
    line: bytes
    follows_ter: bool
    atoms: dict[str, bytes] = field(default_factory=dict)

    @property
    def segment(self) -> bytes:
        return self.line[72:76].strip()

    @property
    def is_amino_acid(self) -> bool:
        name = self.line[17:20].strip().decode("latin-1")
        is_known = one_letter(name) != "X" or name == "UNK" or name in FORCE_FIELD_NAMES
        return "CA" in self.atoms and (is_known or {"N", "C"} <= self.atoms.keys())

    def is_bonded_to(self, following: _Residue) -> bool:
        if "C" in self.atoms and "N" in following.atoms:
            return _distance(self.atoms["C"], following.atoms["N"]) < MAX_PEPTIDE_BOND
        return _distance(self.atoms["CA"], following.atoms["CA"]) < MAX_CA_STEP


@dataclass
class _Chain:
    start: int
    segment: bytes
    places: set[bytes]


def tidy_pdb(content: bytes) -> bytes:
    """Blank what is no record, and give each protein chain of the first model an id of its own."""
    content = content.replace("\xa0".encode(), b" ")  # as pasted from a web page
    content = _NO_RECORD.sub(b"\n", b"\n" + content)
    end = match.start() if (match := _FIRST_MODEL_END.search(content)) else len(content)
    carbons = _ALPHA_CARBON.findall(content, 0, end)
    ids = {chain_id for _, _, chain_id, _ in carbons}
    is_plain = all(i[:1] == b" " and i != _BLANK for i in ids) and not ids <= set(_FILLERS)
    if is_plain and len({(c[0], c[2], c[3]) for c in carbons}) == len(carbons):
        return content[1:]
    lines = content[:end].split(b"\n")
    _shorten_residue_names(lines, carbons)
    _name_chains(lines, set(_DECLARED_CHAIN.findall(content, 0, end)))
    return (b"\n".join(lines) + content[end:])[1:]


def _is_atom(line: bytes) -> bool:
    return line.startswith((b"ATOM", b"HETA")) and len(line) >= 54


def _shorten_residue_names(lines: list[bytes], carbons: list[tuple[bytes, ...]]) -> None:
    """A fourth letter, as in HISE, stands where a chain id of two letters would start."""
    parents = {name.encode(): parent.encode() for name, parent in FORCE_FIELD_NAMES.items()}
    true_ids = {chain_id for _, name, chain_id, _ in carbons if name + chain_id[:1] not in parents}
    for index, line in enumerate(lines):
        if line[17:21] in parents and _is_atom(line) and line[20:22] not in true_ids:
            lines[index] = b"%s%s %s" % (line[:17], parents[line[17:21]], line[21:])


def _residues(lines: list[bytes]) -> Iterator[_Residue]:
    residue, key, follows_ter = None, None, False
    for index, line in enumerate(lines):
        if line.startswith(b"TER"):
            key, follows_ter = None, True
        elif _is_atom(line):
            if residue is None or key != line[17:27] + line[72:76].strip():
                if residue and residue.is_amino_acid:
                    yield residue
                elif residue:
                    follows_ter |= residue.follows_ter
                residue = _Residue(index, line, follows_ter)
                key, follows_ter = line[17:27] + residue.segment, False
            name = standard_atom_name("", line[12:16].strip().decode("latin-1"))
            residue.atoms.setdefault(name, line)
    if residue and residue.is_amino_acid:
        yield residue


def _distance(one: bytes, other: bytes) -> float:
    try:
        return math.dist(*([float(x[i : i + 8]) for i in (30, 38, 46)] for x in (one, other)))
    except ValueError:
        return math.inf


def _pieces(residues: list[_Residue]) -> Iterator[_Chain]:
    """Cut wherever one chain may end, unless a bond shows that it goes on."""
    starts = [0]
    for index, (last, this) in enumerate(itertools.pairwise(residues), 1):
        is_marked = this.follows_ter or this.segment != last.segment or "OXT" in last.atoms
        if (is_marked or this.line[22:26] < last.line[22:26]) and not last.is_bonded_to(this):
            starts.append(index)
    for start, end in itertools.pairwise([*starts, len(residues)]):
        places = {r.line[22:27] + r.atoms["CA"][16:17] for r in residues[start:end]}
        yield _Chain(residues[start].start, residues[start].segment, places)


def _chains(residues: list[_Residue], is_named: bool) -> list[_Chain]:
    """Pieces under one id or segment are one chain with gaps, until a residue number returns."""
    chains: list[_Chain] = []
    for piece in _pieces(residues):
        belongs = chains and (is_named or (piece.segment and piece.segment == chains[-1].segment))
        if belongs and chains[-1].places.isdisjoint(piece.places):
            chains[-1].places |= piece.places
        else:
            chains.append(piece)
    return chains


def _name_chains(lines: list[bytes], declared: set[bytes]) -> None:
    by_id: dict[bytes, list[_Residue]] = {}
    for residue in _residues(lines):
        by_id.setdefault(residue.line[20:22], []).append(residue)
    taken = {line[20:22] for line in lines if _is_atom(line)}
    pairs = map("".join, itertools.product(PDB_CHAIN_IDS, repeat=2))
    every_id = (name.rjust(2).encode() for name in itertools.chain(PDB_CHAIN_IDS, pairs))
    free = (name for name in every_id if name not in taken)
    renamed: dict[bytes, dict[int, bytes]] = {}
    for old, residues in by_id.items():
        is_filler = old in _FILLERS and len(by_id) == 1 and bool(residues[0].segment)
        is_named = old in declared or not (old == _BLANK or is_filler)
        chains = _chains(residues, is_named)
        is_lone = len(chains) == 1 and not (old == _BLANK and b" A" in by_id)
        names = [old] if is_named or is_lone else []
        if old == _BLANK and names:  # It will be read as A.
            taken.add(b" A")
        for chain in chains[len(names) :]:
            letter = _SEGMENT_LETTER.fullmatch(chain.segment)
            is_free = letter and b" " + letter[1] not in taken
            name = b" " + letter[1] if letter and is_free else next(free, None)
            if name is None:
                raise ValueError("it has more chains than ids of two characters can name")
            names.append(name)
            taken.add(name)
        renamed[old] = dict(zip((chain.start for chain in chains), names, strict=True))
    current = {old: next(iter(names.values())) for old, names in renamed.items()}
    for index, line in enumerate(lines):
        if (old := line[20:22]) in renamed and _is_atom(line):
            current[old] = renamed[old].get(index, current[old])
            lines[index] = line[:20] + current[old] + line[22:]
