"""What a benchmark measures. No torch here."""

from dataclasses import dataclass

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

    @property
    def label(self) -> str:
        chunks = f", chunks of {self.chunk_size}" if self.chunk_size else ""
        work = f", {self.work}" if self.work in ("batched", "singly") else ""
        return self.implementation + chunks + work
