"""`--example`: a few minutes of training on the structures that ship with the package."""

import itertools
import shlex
import sys
from pathlib import Path
from typing import Any

from openfold.config import recipe_settings
from openfold.data.sources import DataSource, DataSources, default_cache_dir
from openfold.resources import EXAMPLE_DIR, EXAMPLE_MAX_TEMPLATE_DATE

PRESET, RECIPE = "tiny", "quick_muon"
# Settings on top of those two, and defaults of flags. The command line overrides both.
SETTINGS: dict[str, Any] = {
    "data.train.crop_size": 40,
    "data.train.max_templates": 1,
    "data.train.subsample_templates": False,
    "data.common.max_recycling_iters": 0,
    # On crops, FAPE alone keeps the chain collapsed for longer than the example lasts. The loss
    # on distances opens it up from the first steps.
    "loss.drmsd.weight": 0.05,
    "loss.distogram.weight": 1.0,
    "loss.masked_msa.weight": 0.2,
    "optimizer.learning_rate": 1e-3,  # small crops give noisier gradients than whole chains
    "ema.decay": 0.98,
}
FLAGS: dict[str, Any] = {
    "max_steps": 1000,
    "val_check_interval": 100,
    "num_sanity_val_steps": -1,
    "log_every_n_steps": 20,
}
DATA: dict[str, Any] = {
    "train_data_dir": EXAMPLE_DIR / "mmcif",
    "train_alignment_dir": EXAMPLE_DIR / "alignments",
    "template_mmcif_dir": EXAMPLE_DIR / "template_mmcif",
    "max_template_date": EXAMPLE_MAX_TEMPLATE_DATE,
    "val_data_dir": EXAMPLE_DIR / "val_mmcif",
    "val_alignment_dir": EXAMPLE_DIR / "val_alignments",
}


def settings(optimizer: str | None = None) -> dict[str, Any]:
    """A resumed run that names another `optimizer` than the recipe's did not start with it."""
    recipe = recipe_settings(RECIPE)
    return (recipe if optimizer in (None, recipe["optimizer.name"]) else {}) | SETTINGS


def example_data() -> DataSources:
    """The bundled training and validation sets."""
    shared: dict[str, Any] = {"cache_dir": default_cache_dir()}
    shared |= {
        "template_dir": DATA["template_mmcif_dir"],
        "max_template_date": DATA["max_template_date"],
    }
    return DataSources(
        DataSource("train", DATA["train_data_dir"], DATA["train_alignment_dir"], **shared),
        DataSource("validation", DATA["val_data_dir"], DATA["val_alignment_dir"], **shared),
    )


def output_folder(*, resuming: bool) -> Path:
    """A new folder under the current one or, when resuming, the latest that exists."""
    latest = Path("openfold_example")
    folder = latest
    for number in itertools.count(2):
        if not folder.exists():
            break
        latest, folder = folder, Path(f"openfold_example_{number}")
    return latest if resuming else folder


def closing_words(folder: Path, rows: list[dict[str, Any]], weights: Path | None = None) -> str:
    """What the run learned, from the rows of its metrics file, and where its files are."""
    lines = ["", "What the example learned (lDDT-Cα is 1 for a perfect structure):"]
    for name, label in (
        ("val/lddt_ca", "lDDT-Cα of the held-out chain"),
        ("train/lddt_ca", "lDDT-Cα of the training crops"),
        ("train/loss", "training loss"),
    ):
        if logged := [row for row in rows if name in row]:
            first, last = (
                f"{row[name]:6.2f} at step {row['step']}" for row in (logged[0], logged[-1])
            )
            lines.append(f"  {label:<31}{first:<18} -> {last}")
    weights = weights or folder / "weights.safetensors"
    return "\n".join(
        [
            *lines,
            "",
            f"Its files are in {folder.resolve()}:",
            "  report.html            curves, and the predicted structure over the true one",
            "  best.safetensors       the weights that validated best",
            "  weights.safetensors    the last weights",
            "  checkpoints/last.ckpt  to continue from",
            "  metrics.jsonl          every logged number",
            "",
            "To predict with these weights:",
            f"  {shlex.quote(sys.executable)} -m openfold predict \\",
            f"    {shlex.quote(str(EXAMPLE_DIR / 'fasta'))} \\",
            f"    --use_precomputed_alignments {shlex.quote(str(DATA['val_alignment_dir']))} \\",
            f"    --weights {weights} --output_dir {folder} --skip_relaxation",
        ]
    )
