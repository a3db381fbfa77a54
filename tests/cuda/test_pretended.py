"""Training, validation and prediction under CUDA's rules, on the path that a GPU takes."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch

from openfold.benchmarks.gpu_counts import as_on_a_gpu
from openfold.data.collate import collate, largest_sizes
from openfold.data.featurize import featurize
from openfold.data.loading.chain_set import ChainSet
from openfold.execution.sharding.group import ShardGroup, shard
from openfold.inference.predictor import Predictor
from openfold.losses import heads
from openfold.memory.trace import policy_on
from openfold.model.model import AlphaFold
from openfold.model.msa import GlobalAttention
from openfold.ops.policy import set_policy
from openfold.training import example_data
from openfold.training.module import AlphaFoldModule, StepData
from openfold.training.objective import Objective
from openfold.training.optimizers.ema import WeightAverage
from openfold.training.optimizers.strategies import Strategy
from openfold.training.planning.options import RunOptions, Setup
from openfold.training.ranks.group import Ranks
from openfold.training.ranks.signals import StopRequest
from openfold.training.validation import Validator
from tests.cuda.pretence import Fault, cuda_autocast_lists, cuda_rules
from tests.support import micro_config

pytestmark = pytest.mark.slow

RANKS = Ranks(torch.device("cpu"))
LABELS = ("all_atom_", "gt_")
SETTINGS = {
    "globals.precision": "bf16",
    "globals.c_e": 16,  # more than its heads, whose softmax is in fp32
    "data.common.max_recycling_iters": 1,
    "data.train.uniform_recycling": False,
    "loss.violation.weight": 1.0,
    "model.structure_module.no_blocks": 1,
}


@cache
def sample(multimer, labels):
    """A crop with every row in use, so that an activation is larger than anything per head."""
    config = micro_config(multimer, overrides=SETTINGS)
    chains = ChainSet(replace(example_data().train, cache_dir=None), config).load(0)
    cropped = featurize(chains, config, "train", 0)
    compact = collate([cropped], largest_sizes(config, "train"))
    if not labels:
        compact.tensors = {k: x for k, x in compact.tensors.items() if not k.startswith(LABELS)}
    return compact


@contextmanager
def on_a_gpu(multimer, keep, labels=True):
    config, compact = micro_config(multimer, overrides=SETTINGS), sample(multimer, labels)
    with torch.device("meta"):
        model = AlphaFold(config)
    set_policy(model, policy_on("cuda", replace(model.policy, keep_intermediates=keep)))
    with as_on_a_gpu(model):
        yield model, compact._map(lambda x: torch.empty(x.shape, dtype=x.dtype))


def waits_of_a_step(monkeypatch, tmp_path, multimer=False, keep=True, shards=1):
    with on_a_gpu(multimer, keep) as (model, compact):
        shard(model, ShardGroup(shards))
        config = model.config
        strategy = Strategy(Objective(model, config), config.optimizer, RANKS, 1)
        options = RunOptions(tmp_path, max_steps=1, seed=0)
        average = WeightAverage(model, 0.9)
        module = AlphaFoldModule(model, average, strategy, Setup(config), options, StopRequest())
        with cuda_rules(monkeypatch) as waits:
            module.training_step(StepData([compact], 0.0))
    assert module.progress.updates == 1
    return waits


@pytest.mark.parametrize("keep", [True, False])
def test_a_step_waits_only_for_its_verdict(keep, monkeypatch, tmp_path):
    assert waits_of_a_step(monkeypatch, tmp_path, keep=keep) == ["reach_verdict"]


def test_shards_add_no_wait_to_a_step(monkeypatch, tmp_path):
    assert waits_of_a_step(monkeypatch, tmp_path, shards=2) == ["reach_verdict"]


def test_a_complex_waits_once_more_to_match_its_chains(monkeypatch, tmp_path):
    assert waits_of_a_step(monkeypatch, tmp_path, multimer=True) == ["_to_host", "reach_verdict"]


@pytest.mark.parametrize("multimer", [False, True])
def test_validation_waits_only_after_the_network(multimer, monkeypatch):
    with on_a_gpu(multimer, keep=False) as (model, compact):
        validator = Validator(model.eval(), Setup(model.config), RANKS, None)
        validator._policy_for = lambda length, policy=model.policy: policy
        with cuda_rules(monkeypatch) as waits:
            assert "lddt_ca" in validator.score(compact, show=False)
    assert waits == ["_to_host"] * multimer + ["best_fit", "_score", "_score"]


@pytest.mark.parametrize("multimer", [False, True])
def test_the_network_predicts_without_a_wait(multimer, monkeypatch):
    with on_a_gpu(multimer, keep=False, labels=False) as (model, compact):
        model.to = lambda device: model  # fake parameters cannot be moved
        predictor = Predictor.__new__(Predictor)
        predictor.model, predictor.config, predictor.device = model.eval(), model.config, "cpu"
        with cuda_rules(monkeypatch) as waits, torch.no_grad():
            assert "plddt" in predictor._run(compact)[1]
    assert waits == []


def test_a_tensor_made_without_its_device_is_caught(monkeypatch, tmp_path):
    def bins(squared, first, last, count):
        return (squared[..., None] > torch.linspace(first, last, count - 1) ** 2).sum(-1)

    monkeypatch.setattr(heads, "_distance_bins", bins)
    with pytest.raises(Fault, match="distogram_loss gives gt a tensor that was made without"):
        waits_of_a_step(monkeypatch, tmp_path)


def test_an_fp32_activation_that_only_cuda_would_make_is_caught(monkeypatch, tmp_path):
    right = GlobalAttention.forward
    monkeypatch.setattr(GlobalAttention, "forward", lambda *inputs: right(*inputs).exp())
    with pytest.raises(Fault, match="an fp32 activation"):
        waits_of_a_step(monkeypatch, tmp_path)


def test_each_kind_of_wait_is_caught(monkeypatch, tmp_path):
    right = heads._well_resolved

    def waiting(batch, config):
        resolution = batch["resolution"]
        if resolution.sum() > 0:
            resolution.tolist()
        torch.tensor([1.0], device=resolution.device)
        torch.ones(1).to(resolution.device)
        return right(batch, config)

    monkeypatch.setattr(heads, "_well_resolved", waiting)
    assert waits_of_a_step(monkeypatch, tmp_path).count("plddt_loss") == 4


def test_cudas_autocast_lists_apply_for_a_while():
    x = torch.ones(2, 2, dtype=torch.bfloat16)

    def dtypes():
        with torch.autocast("cpu"):
            return {y.dtype for y in (x.sum(0), x.softmax(0), x.square(), torch.layer_norm(x, [2]))}

    with cuda_autocast_lists():
        assert dtypes() == {torch.float32}
    assert dtypes() == {torch.bfloat16}
