"""What `plan --sample_shards` says, against what real ranks take and send."""

import json

import pytest
import torch

from openfold.benchmarks import projection
from openfold.benchmarks.hardware import CARDS
from openfold.cli.main import run_command
from openfold.execution.sharding.group import shard
from openfold.memory.budget import training_shape
from openfold.memory.layout import Layout
from openfold.memory.meters import allocator_peak
from openfold.memory.plan import Planner
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.memory.trace import parameter_bytes
from openfold.model.model import AlphaFold
from openfold.training.objective import Objective
from openfold.training.planning.options import Setup
from tests.support import MICRO_OVERRIDES, micro_config
from tests.training.jobs import as_flags

pytestmark = pytest.mark.slow

SETTINGS = {
    "model.evoformer_stack.no_blocks": 3,
    "globals.c_z": 64,
    "globals.blocks_per_ckpt": 1,
    "data.train.crop_size": 45,
    "data.train.uniform_recycling": False,
    "data.common.max_recycling_iters": 1,
}
SMALL = {
    "data.common.use_templates": False,
    "model.extra_msa.enabled": False,
    "model.structure_module.no_blocks": 1,
}


def peak_and_traffic(group):
    config = micro_config(overrides=SETTINGS)
    objective = Objective(AlphaFold(config), config)
    shard(objective, group)

    def step():
        torch.manual_seed(0)
        batch = synthetic_batch(config, Shape.largest(config, "train", 45), labels=True)
        objective(batch)[0].backward()

    before = group.traffic.bytes
    step()
    sent = group.traffic.bytes - before
    return allocator_peak(step, torch.device("cpu")), sent


def test_the_plan_has_the_first_ranks_peak_and_traffic(teams):
    (peak, sent), _ = teams(2).run(peak_and_traffic)
    planner = Planner(micro_config(overrides=SETTINGS), "cpu", Layout.of_shards(2))
    planned = planner.trace(planner.policy, training_shape(planner)).activations
    assert planned == pytest.approx(peak, rel=0.1)
    counted = projection._count_batch(planner, planner.policy, CARDS["H100"])
    assert counted[1] == pytest.approx(sent, rel=0.02)


def test_the_projection_adds_shards_beyond_the_batch_and_feels_the_link(monkeypatch):
    def count(planner, policy, card):
        shards = planner.layout.sample_shards
        return projection.np.array([1 / shards, 1e9 * (shards > 1), 100 * (shards > 1)])

    monkeypatch.setattr(projection, "_count_batch", count)
    setup = Setup(micro_config(), "cuda")
    fast, slow = (
        projection.projection_report(setup, "H100", link, 64)["rows"]
        for link in ("ib400", "ethernet25")
    )
    assert [row["gpus"] for row in fast] == [8, 16, 32, 64, 128, 256, 512, 1024]
    assert [row["sample_shards"] for row in fast] == [1, 1, 1, 1, 2, 4, 8, 16]
    assert fast[0]["step_seconds"] == pytest.approx(8, rel=1e-3) and fast[0]["efficiency"] == 1
    assert fast[0]["sent_bytes"] == 2 * 7 / 8 * parameter_bytes(setup.config, True)[1]
    assert fast[4]["step_seconds"] == pytest.approx(0.5 + 1e9 / 360e9 + 100 * 15e-6, rel=1e-3)
    assert slow[-1]["efficiency"] < 0.1 < 0.6 < fast[-1]["efficiency"] < fast[-2]["efficiency"]


def plan(capsys, *flags):
    words = ["--config_preset", "tiny", *as_flags(MICRO_OVERRIDES | SMALL), *map(str, flags)]
    return run_command("plan", words), capsys.readouterr()


def test_the_command_prints_the_traffic_and_says_that_its_times_are_a_model(capsys, monkeypatch):
    monkeypatch.setattr(Planner, "largest_crop", lambda *_: 8)  # a search that has its own tests
    flags = ["--card", "H100", "--global_batch_size", 1024, "--sample_shards", 2]
    status, said = plan(capsys, *flags)
    assert status == 0, said.err
    for text in ("1 group(s) of 2 ranks", "to the other shards", "1,024", "This is a model"):
        assert text in said.out


def test_shards_lengthen_the_longest_prediction(capsys):
    flags = ["--predict", "--accelerator", "gpu", "--memory_budget", "2GB", "--json"]
    one, four = (json.loads(plan(capsys, *flags, "--sample_shards", k)[1].out) for k in (1, 4))
    assert four["longest"] > 1.4 * one["longest"]
    assert 1.8e9 < four["lengths"][str(four["longest"])]["peak_bytes"] <= 2e9


def test_a_link_needs_a_card(capsys):
    status, said = plan(capsys, "--link", "ib200")
    assert status == 1 and "--link needs --card" in said.err
