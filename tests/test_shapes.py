import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, require_module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "fused"),
    [
        # Checked layers count as edited ones, so the kernels need a run of their own.
        ("model ops losses geometry metrics data training inference", "; 0 of 27"),
        ("execution ops.portable ops.triton metrics", "27 of 27"),
    ],
)
def test_the_annotated_shapes_are_those_of_training_and_prediction(tmp_path, packages, fused):
    require_module("beartype")
    done = subprocess.run(
        [sys.executable, "-m", "tests.checked_shapes", tmp_path, *packages.split()],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "A wrong shape is refused." in done.stdout and fused in done.stderr
