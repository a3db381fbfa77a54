"""Directories written by DeepSpeed itself, on two ranks."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from openfold.errors import InputError
from openfold.weights.loading import read_weights
from tests.support import REPOSITORY, skip_for_lack_of
from tests.weights.layouts import assert_same_state, micro_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    if importlib.util.find_spec("deepspeed") is None:
        skip_for_lack_of("deepspeed is not installed")
    folder = tmp_path_factory.mktemp("zero")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.weights.write_zero_checkpoints", rank, folder],
            cwd=REPOSITORY,
            env=os.environ
            | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("stage", [2, 3])
def test_the_average_and_the_fp32_weights_are_read(stage, checkpoints):
    path = checkpoints / f"stage{stage}"
    assert_same_state(read_weights(path).state_dict, micro_model(seed=2).state_dict())
    assert_same_state(read_weights(path, ema=False).state_dict, micro_model(seed=1).state_dict())


def test_a_lost_shard_is_noticed(checkpoints, tmp_path):
    copy = shutil.copytree(checkpoints / "stage2", tmp_path / "copy")
    next(copy.glob("checkpoint/*zero_pp_rank_1_*_optim_states.pt")).unlink()
    with pytest.raises(InputError, match="holds 1 of its 2 optimizer shards"):
        read_weights(copy, ema=False)
