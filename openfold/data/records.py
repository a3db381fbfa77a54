"""The frozen records that the readers produce and the feature pipeline consumes."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

import numpy as np
from jaxtyping import Bool, Float32, Int32, UInt8, UInt64

ALPHABET = "ARNDCQEGHILKMFPSTWYVX-"
UNKNOWN = ALPHABET.index("X")
GAP = ALPHABET.index("-")
ATOMS_PER_RESIDUE = 37

# AlphaFold reads an ambiguous or rare letter of an MSA or a template as its nearest residue.
_NEAREST_RESIDUE = {"B": "D", "Z": "E", "U": "C"}


def _token_table(substitutes: dict[str, str]) -> bytes:
    letters = (substitutes.get(chr(code), chr(code)) for code in range(256))
    return bytes(ALPHABET.index(letter) if letter in ALPHABET else UNKNOWN for letter in letters)


_QUERY_TOKENS = _token_table({})
ALIGNED_TOKENS = _token_table(_NEAREST_RESIDUE)


def encode_sequence(sequence: str) -> UInt8[np.ndarray, " res"]:
    """The `aatype` of a target: anything but the 20 standard letters is unknown."""
    return np.frombuffer(sequence.encode("ascii").translate(_QUERY_TOKENS), np.uint8).copy()


def encode_aligned(row: str) -> UInt8[np.ndarray, " res"]:
    """The tokens of an MSA row or a template."""
    return np.frombuffer(row.encode("ascii").translate(ALIGNED_TOKENS), np.uint8).copy()


def decode_tokens(tokens: UInt8[np.ndarray, " res"]) -> str:
    return np.frombuffer(ALPHABET.encode(), np.uint8)[tokens].tobytes().decode()


@dataclass(frozen=True, eq=False)
class Msa:
    """Aligned rows, the query first. Tokens index `ALPHABET`; deletions stop at 255.

    Only an MSA for pairing has `species`: a code for each row, equal for the same species in any
    chain, and 0 for the query and where the species is unknown. Rows that were paired by the
    search have a code of their own, shared by their partners.
    """

    tokens: UInt8[np.ndarray, "rows res"]
    deletions: UInt8[np.ndarray, "rows res"]
    species: UInt64[np.ndarray, " rows"] | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def of_query(cls, sequence: str) -> Msa:
        tokens = encode_aligned(sequence)[None]
        return cls(tokens, np.zeros_like(tokens))

    def select(self, rows: slice | np.ndarray) -> Msa:
        species = None if self.species is None else self.species[rows]
        return Msa(self.tokens[rows], self.deletions[rows], species)


@dataclass(frozen=True, eq=False)
class Templates:
    """Templates that passed every filter, best first. Uncovered positions hold `GAP`.

    `rejected` gives the name and the cause of each hit that was passed over on the way.
    """

    aatype: UInt8[np.ndarray, "templates res"]
    positions: Float32[np.ndarray, "templates res 37 3"]
    mask: Bool[np.ndarray, "templates res 37"]
    sum_probs: Float32[np.ndarray, " templates"]
    names: tuple[str, ...]
    rejected: tuple[tuple[str, str], ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def empty(cls, length: int) -> Templates:
        return cls(
            aatype=np.zeros((0, length), np.uint8),
            positions=np.zeros((0, length, ATOMS_PER_RESIDUE, 3), np.float32),
            mask=np.zeros((0, length, ATOMS_PER_RESIDUE), bool),
            sum_probs=np.zeros(0, np.float32),
            names=(),
        )


@dataclass(frozen=True, eq=False)
class ChainStructure:
    """A protein chain over its whole sequence; what is not resolved is masked and zero.

    `chain_id` is the author's. `b_factors` holds each residue's mean, which is its pLDDT in a
    predicted structure. `residue_numbers` are the author's, 0 where a residue is not resolved.
    """

    chain_id: str
    sequence: str
    positions: Float32[np.ndarray, "res 37 3"]
    mask: Bool[np.ndarray, "res 37"]
    b_factors: Float32[np.ndarray, " res"]
    residue_numbers: Int32[np.ndarray, " res"] | None = None
    label_id: str = ""
    entity_id: str = ""


@dataclass(frozen=True, eq=False)
class Structure:
    """The first model's protein chains, by author id. Resolution is 0 where there is none."""

    chains: dict[str, ChainStructure]
    resolution: float = 0.0
    release_date: date | None = None
    methods: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ChainData:
    """All that the feature pipeline needs of one chain. A prediction target has no structure.

    For a distillation chain the pLDDT mask is already applied. `notes` tells of files that did
    not quite fit, or were not used.
    """

    name: str
    chain_id: str
    sequence: str
    msa: Msa
    pairing_msa: Msa | None
    templates: Templates
    structure: ChainStructure | None = None
    resolution: float = 0.0
    is_distillation: bool = False
    notes: tuple[str, ...] = ()

    @property
    def aatype(self) -> UInt8[np.ndarray, " res"]:
        return encode_sequence(self.sequence)
