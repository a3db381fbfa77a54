"""What the pages call each logged metric, and where they show it."""

from collections.abc import Iterable
from typing import NamedTuple

ACCURACY, LOSSES, OPTIMIZER, SPEED = SECTIONS = (
    "Accuracy",
    "Losses",
    "Optimizer",
    "Speed and data",
)
SPLITS = {"train": "training", "val": "validation"}


class Metric(NamedTuple):
    section: str
    title: str
    unit: float = 1
    may_use_log: bool = False


# In the order shown. Any other `train/` or `val/` metric is a term of the loss.
METRICS = {
    "lddt_ca": Metric(ACCURACY, "lDDT-Cα"),
    "dockq": Metric(ACCURACY, "DockQ"),
    "tm_score": Metric(ACCURACY, "TM-score"),
    "drmsd_ca": Metric(ACCURACY, "dRMSD-Cα (Å)"),
    "alignment_rmsd": Metric(ACCURACY, "RMSD-Cα (Å)"),
    "gdt_ts": Metric(ACCURACY, "GDT-TS"),
    "gdt_ha": Metric(ACCURACY, "GDT-HA"),
    "plddt": Metric(ACCURACY, "pLDDT"),
    "loss": Metric(LOSSES, "Total loss", may_use_log=True),
    "unscaled_loss": Metric(LOSSES, "Total loss before length scaling", may_use_log=True),
    "grad_norm": Metric(OPTIMIZER, "Gradient norm", may_use_log=True),
    "learning_rate": Metric(OPTIMIZER, "Learning rate"),
    "skipped_steps": Metric(OPTIMIZER, "Skipped steps"),
    "loss_scale": Metric(OPTIMIZER, "Loss scale", may_use_log=True),
    "samples_per_second": Metric(SPEED, "Samples per second"),
    "data_wait_share": Metric(SPEED, "Time spent waiting for data (%)", 0.01),
    "peak_memory_bytes": Metric(SPEED, "Peak memory (GiB)", 2**30),
    "skipped_chains": Metric(SPEED, "Skipped chains"),
    "chains": Metric(SPEED, "Samples validated"),
}


def title_of(key: str) -> str:
    return METRICS[key].title if key in METRICS else key


def metrics_among(logged: Iterable[str]) -> dict[str, Metric]:
    """The metrics that names such as `val/fape` stand for, by key and in the order shown."""
    keys = {key for split, _, key in (name.partition("/") for name in logged) if split in SPLITS}
    terms = {key: Metric(LOSSES, key, may_use_log=True) for key in sorted(keys - METRICS.keys())}
    return {key: metric for key, metric in METRICS.items() if key in keys} | terms
