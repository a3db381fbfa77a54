"""The whole path learns: a silent loss of accuracy anywhere in it fails here."""

import pytest

from openfold.cli.main import run_command
from tests.support import shared_path
from tests.training.jobs import Run

STEPS = 600  # past the steep part of the curve, where a processor's rounding decides the score
LDDT_FLOOR = 0.8  # healthy runs reach 0.85 to 0.97 by now, and a collapsed chain scores 0.2


@pytest.mark.slow
def test_tiny_overfits_ubiquitin(tmp_path):
    data = shared_path("data/pdb_set")
    (tmp_path / "chains.txt").write_text("1ubq_A\n")
    arguments = [data / "mmcif", data / "alignments", "none", tmp_path / "run", "2021-10-10"]
    (tmp_path / "val").mkdir()
    (tmp_path / "val/1ubq_A").symlink_to((data / "alignments/1ubq_A").resolve())
    arguments += ["--val_data_dir", data / "mmcif", "--val_alignment_dir", tmp_path / "val"]
    arguments += ["--num_sanity_val_steps", -1]
    arguments += ["--config_preset", "tiny", "--train_filter_path", tmp_path / "chains.txt"]
    arguments += ["--set", "data.train.crop=false", "--precision", 32, "--seed", 0]
    assert run_command("train", [*map(str, arguments), "--max_steps", str(STEPS)]) == 0
    lddt = Run(tmp_path / "run").column("val/lddt_ca")
    assert lddt[0] < 0.2
    assert lddt[-1] >= LDDT_FLOOR
