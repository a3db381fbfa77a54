"""`predict --sample_shards`, with its real followers."""

import os
import signal

import pytest
import torch

from openfold.cli.main import run_command
from openfold.errors import InputError
from openfold.inference import Predictor, followers
from openfold.model.model import AlphaFold
from openfold.np.protein import from_pdb_string
from openfold.resources import EXAMPLE_DIR
from openfold.weights.saving import save_weights
from tests.sharding.test_network import build
from tests.support import micro_config, randomize_

pytestmark = pytest.mark.slow

SEQUENCE = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNI"


@pytest.fixture(scope="module", autouse=True)
def _no_follower_stays():
    yield
    followers.dismiss_followers()


def weights(folder, multimer=False):
    config = micro_config(multimer, train=False)
    save_weights(randomize_(AlphaFold(config)).state_dict(), config, folder / "w.safetensors")
    return folder / "w.safetensors"


@pytest.mark.parametrize("multimer", [False, True])
def test_two_ranks_fold_as_one_does(tmp_path, multimer):
    path, sequence = weights(tmp_path, multimer), SEQUENCE[:40] + ":" * multimer + SEQUENCE[40:]
    settings = {"model.recycle_early_stop_tolerance": 1e3, "data.common.max_recycling_iters": 3}
    one, two = (Predictor(path, settings, sample_shards=k).fold(sequence) for k in (1, 2))
    assert (two.positions - one.positions).abs().max() < 1e-3
    assert two.prediction.recycles == one.prediction.recycles == 1
    assert two.outputs.keys() == one.outputs.keys()
    for name in ("pair", "plddt", "distogram_logits", *["iptm_score"] * multimer):
        torch.testing.assert_close(two.outputs[name], one.outputs[name], atol=1e-3, rtol=1e-3)


def test_the_command_writes_the_same_structure(tmp_path):
    common = [EXAMPLE_DIR / "fasta", EXAMPLE_DIR / "template_mmcif", "--weights", weights(tmp_path)]
    common += ["--use_precomputed_alignments", EXAMPLE_DIR / "val_alignments", "--skip_relaxation"]
    found = []
    for shards in (1, 2):
        flags = ["--sample_shards", shards, "--output_dir", tmp_path / str(shards)]
        flags += ["--model_device", "cpu", "--num_recycles", 0]
        assert run_command("predict", [str(word) for word in (*common, *flags)]) == 0
        (file,) = (tmp_path / str(shards)).rglob("*.pdb")
        found.append(from_pdb_string(file.read_text()).atom_positions)
    assert abs(found[0] - found[1]).max() < 1.5e-3  # the file has three decimals


def test_a_killed_follower_is_an_error_and_leaves_no_group_behind(tmp_path):
    predictor = Predictor(weights(tmp_path), sample_shards=2)
    predictor.fold("MKV")
    os.kill(followers._teams[0]._followers[0].pid, signal.SIGKILL)
    with pytest.raises(InputError, match="rank 1 with status -9"):
        predictor.fold("MKV")
    assert not torch.distributed.is_initialized()


def positions(group, multimer):
    model, batch = build(multimer, (57,), 61)
    followers.shard(model.eval(), group)
    with torch.no_grad():
        return model(batch)["final_atom_positions"][:, :57]


@pytest.mark.parametrize("multimer", [False, True])
def test_four_ranks_predict_as_one_does(teams, multimer):
    expected = positions(followers.ALONE, multimer)
    for found in teams(4).run(positions, multimer):
        assert (found - expected).abs().max() < 1e-3
