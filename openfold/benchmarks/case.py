"""What a benchmark measures. No torch here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from openfold.resources import EXAMPLE_DIR

OURS, PEER = "openfold", "openfold3"
PEER_INSTALL = (
    "pip install --no-deps --target DIR openfold3==0.5.0 biotite==1.6.0 biotraj==1.2.2 networkx"
)


@dataclass(frozen=True)
class Case:
    """One implementation at one size. Two cases that are compared differ in nothing else."""

    work: str  # block, stack, inference, step, batched or singly
    residues: int
    rows: int
    blocks: int
    precision: str
    device: str
    threads: int
    dropout: bool = True
    implementation: str = OURS
    backend: str = "auto"
    compile: bool = False
    tile_bytes: int | None = None
    chunk_size: int | None = None  # the peer's
    peer_folder: str | None = None
    edited: bool = False  # so that every layer runs as written
    keep_intermediates: bool = False

    @property
    def label(self) -> str:
        chunks = f", chunks of {self.chunk_size}" if self.chunk_size else ""
        work = f", {self.work}" if self.work in ("batched", "singly") else ""
        return self.implementation + chunks + work


class Benchmark(NamedTuple):
    summary: str
    work: str
    residues: tuple[int, ...] = (64,)
    rows: int = 32
    blocks: int = 4


BENCHMARKS = {
    "block": Benchmark("one Evoformer block, forward and backward", "block", (128,), 128, 1),
    "stack": Benchmark("checkpointed blocks, forward and backward", "stack", (128, 256), 128, 2),
    "inference": Benchmark("blocks without gradients", "inference", (384,), 128, 1),
    "step": Benchmark("a whole training step with every loss, Adam and the EMA", "step"),
    "calls": Benchmark("aten calls in that step, at a GPU's tile size", "step"),
    "gpu-counts": Benchmark("a GPU's launches, bytes and FLOPs in bf16", "block", (256,), 128, 48),
    "scaling": Benchmark("a stack's peak memory by length", "stack", (256, 512, 1024), 128, 1),
    "batching": Benchmark("four short chains on tiny, as one batch and singly", "batched"),
    "plan": Benchmark("the memory plan against real steps", "step", (48, 96, 160), 32, 3),
    "shards": Benchmark("checkpointed blocks on 1, 2 and 4 ranks", "stack", (256,), 128, 4),
    "shards-step": Benchmark("a whole step's memory on 1, 2 and 4 ranks", "step", (256,), 128, 4),
    "data": Benchmark("reading, featurizing and loading", "data"),
    "convergence": Benchmark("steps and seconds until tiny has learned a chain", "convergence"),
}
PEER_CHUNK_SIZES = (4, 16, 64)


@dataclass(frozen=True)
class Convergence:
    """The task of the benchmark of that name, under the names of its flags."""

    structures: Path = EXAMPLE_DIR / "mmcif"
    alignments: Path | None = EXAMPLE_DIR / "alignments"
    chains: Sequence[str] = ("2hhb_A",)
    recipes: Sequence[str] = ()  # none stands for all
    seeds: int = 3
    target: float = 0.8  # lDDT-Cα
    max_steps: int = 1500


@dataclass(frozen=True)
class Options:
    """What `openfold benchmark` may change, under the names of its flags."""

    residues: Sequence[int] | None
    rows: int | None
    blocks: int | None
    data_scale: float
    device: str | None
    precision: str
    threads: int | None
    no_dropout: bool
    repeats: int
    no_calls: bool
    backend: str
    compile: bool
    tile_bytes: int | None
    peer: Path | None
    peer_chunk_sizes: Sequence[int]
    edited: bool = False
    keep_intermediates: bool | None = None  # by default on a GPU
    convergence: Convergence = Convergence()
