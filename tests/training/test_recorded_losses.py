"""Training gives the numbers that release 73d4514 gave, with dropout on.

The figures are this project's own, so they show that nothing has drifted, not that it is right.
For the multimer they were taken with one fault of that release mended: six template biases shared
a gradient buffer, and so were clipped six times.
"""

import json
from pathlib import Path

import pytest
import torch

from openfold.model.model import AlphaFold
from openfold.weights.saving import save_weights
from tests.support import micro_config, randomize_
from tests.training.jobs import SETTINGS, train

RECORDED = Path(__file__).with_name("recorded_losses.json")
COLUMNS = ("loss", "fape", "distogram", "masked_msa", "grad_norm")
# As in AlphaFold, a monomer template's torsion whose atoms are missing is made of rounding errors,
# and so differs between CPUs.
REPEATABLE = {"tiny": {"model.template.embed_angles": False}, "tiny_multimer": {}}
DEEPER = {"model.evoformer_stack.no_blocks": 2, "data.train.subsample_templates": False}

pytestmark = pytest.mark.skipif(
    not torch.backends.mkl.is_available(), reason="dropout draws other masks without MKL"
)


def columns_of_a_run(folder, preset, precision, settings):
    network = DEEPER | REPEATABLE[preset]
    config = micro_config(preset == "tiny_multimer", overrides=SETTINGS | network)
    start = folder / "start.safetensors"
    save_weights(randomize_(AlphaFold(config)).state_dict(), config, start)
    flags = ["--resume_from_ckpt", start, "--resume_model_weights_only"]
    flags += ["--max_steps", 4, "--batch_size", 2, "--seed", 3]
    run = train(
        folder / "run", *flags, preset=preset, precision=precision, settings=network | settings
    )
    return {name: run.column(f"train/{name}") for name in COLUMNS}


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["tiny", "tiny_multimer"])
@pytest.mark.parametrize(
    ("precision", "settings", "tolerance"),
    [
        ("32", {}, 1e-4),
        ("32", {"globals.backend": "reference"}, 1e-4),
        ("32", {"globals.blocks_per_ckpt": 1, "globals.chunk_size": 3}, 1e-4),
        ("bf16", {}, 0.03),
    ],
)
def test_losses_are_the_recorded_ones(tmp_path, preset, precision, settings, tolerance):
    found = columns_of_a_run(tmp_path, preset, precision, settings)
    for name, expected in json.loads(RECORDED.read_text())[preset].items():
        allowed = 10 * tolerance if name == "grad_norm" else tolerance
        assert found[name] == pytest.approx(expected, rel=allowed), name
