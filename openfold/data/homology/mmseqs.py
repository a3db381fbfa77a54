"""Pairs that MMseqs2 takes for homologues."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int64

from openfold.data.search.programs import run_program
from openfold.data.search.rows import Row, write_a3m


def clustered_pairs(
    program: str, sequences: Sequence[str], identity: float, workers: int
) -> Int64[np.ndarray, "pairs 2"]:
    """The index of each sequence beside that of its cluster's representative."""
    with tempfile.TemporaryDirectory(prefix="openfold-split-") as folder:
        fasta, found = Path(folder, "chains.fasta"), Path(folder, "found")
        write_a3m(fasta, [Row(str(index), text) for index, text in enumerate(sequences)])
        run_program(
            program, "easy-cluster", fasta, found, Path(folder, "work"), "--dbtype", 1,
            "--min-seq-id", identity, "--seq-id-mode", 1, "-c", 0.5, "--cov-mode", 1,
            "--single-step-clustering", 1, "--threads", workers,
        )  # fmt: skip
        return np.loadtxt(f"{found}_cluster.tsv", np.int64, ndmin=2)
