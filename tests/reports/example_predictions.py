"""Predictions made from the bundled example's true structures, so that no network has to run."""

from functools import cache

import numpy as np

from openfold.data.readers.structure import read_structure
from openfold.data.records import GAP, ChainStructure, encode_sequence
from openfold.np.prediction import Prediction
from openfold.np.protein import PDB_CHAIN_IDS, Protein
from openfold.resources import EXAMPLE_DIR

MARKUP = '</script><img src=x onerror="document.title=1"> $\\bad{ $ {{ 7*7 }} <!-- ../é蛋'


@cache
def haemoglobin():
    """The α and β chains of 2hhb."""
    (path,) = (EXAMPLE_DIR / "mmcif").glob("2hhb.*")
    return tuple(read_structure(path).chains.values())[:2]


def part(chain, rows, chain_id=None):
    rows = np.arange(len(chain.sequence))[rows]
    sequence = "".join(chain.sequence[row] for row in rows)
    arrays = (array[rows] for array in (chain.positions, chain.mask, chain.b_factors))
    return ChainStructure(chain_id or chain.chain_id, sequence, *arrays)


def protein_of(chains):
    lengths = [len(chain.sequence) for chain in chains]
    mask = np.concatenate([chain.mask for chain in chains]).astype(np.float32)
    return Protein(
        atom_positions=np.concatenate([chain.positions for chain in chains]),
        aatype=encode_sequence("".join(chain.sequence for chain in chains)).astype(np.int64),
        atom_mask=mask,
        residue_index=np.concatenate([np.arange(1, length + 1) for length in lengths]),
        b_factors=np.zeros_like(mask),
        chain_index=np.repeat(np.arange(len(chains)), lengths),
    )


def prediction_of(chains, **changes):
    """Confidence runs through all four bands, and the MSA has paired and unpaired rows."""
    protein = protein_of(chains)
    length, rng = len(protein.aatype), np.random.default_rng(0)
    ca = protein.atom_positions[:, 1]
    msa = np.where(
        rng.random((60, length)) < np.linspace(0, 0.8, 60)[:, None],
        rng.integers(20, size=(60, length)),
        protein.aatype,
    )
    for row in range(20, 60):
        msa[row, protein.chain_index != row % len(chains)] = GAP
        msa[row, : rng.integers(length // 4 + 1)] = GAP
    fields = {
        "protein": protein,
        "chain_ids": tuple(PDB_CHAIN_IDS[: len(chains)]),
        "plddt": (68 + 30 * np.cos(np.arange(length) / 14)).astype(np.float32),
        "ranking_score": 0.7,
        "pae": (np.linalg.norm(ca[:, None] - ca, axis=-1) / 2).clip(max=31).astype(np.float32),
        "ptm": 0.78,
        "iptm": 0.68 if len(chains) > 1 else None,
        "msa": msa.astype(np.uint8),
        "recycles": 3,
    }
    return Prediction(**fields | changes)
