"""The sharded network, on real ranks, gives one rank's loss and gradients."""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from openfold.execution import routes
from openfold.execution.declarations import independent
from openfold.execution.sharding.group import ALONE, ShardGroup, shard
from openfold.execution.sharding.tensor import whole
from openfold.features import MSA, RES, pad_and_stack, select_pass
from openfold.losses.total import AlphaFoldLoss, Loss
from openfold.memory.meters import TensorMeter
from openfold.model.evoformer import EvoformerBlock, EvoformerStack
from openfold.model.model import AlphaFold
from openfold.model.pair_transition import PairTransition
from openfold.model.triangular_attention import TriangleAttentionEndingNode
from openfold.ops import primitives, registry, steps
from openfold.ops.policy import ExecutionPolicy, set_policy
from tests.data.made_up_chains import batch_of, made_up_chain
from tests.support import micro_config, randomize_, require_module

pytestmark = pytest.mark.slow

SETTINGS = {
    "model.evoformer_stack.no_blocks": 2,
    "model.template.use_unit_vector": True,
    "model.heads.tm.enabled": True,
    "loss.tm.enabled": True,
    "loss.tm.weight": 0.1,
    "loss.violation.weight": 0.1,
    "data.train.crop_size": 61,
    "data.train.subsample_templates": False,
}
# The lengths of a batch's samples, and the length that they are padded to.
SIXTY_ONE, SHORT = ((57,), 61), ((11,), 13)
SPREAD = Loss(lambda out, batch: out["pair"].square().mean((1, 2, 3)), 0.01)


def build(multimer, lengths, padded, depth=20):
    config, samples = micro_config(multimer, overrides=SETTINGS), []
    for seed, length in enumerate(lengths):
        parts = (length - length // 3, length // 3) if multimer else (length,)
        chains = [made_up_chain(n, depth, 2, seed + 9 * i) for i, n in enumerate(parts)]
        samples.append({k: x[0] for k, x in batch_of(chains, config, "train", passes=2).items()})
    rows = {MSA: samples[0]["msa_mask"].shape[0] + (depth > 1)}
    return randomize_(AlphaFold(config)), pad_and_stack(samples, at_least={RES: padded, **rows})


def step(group, multimer, sizes, policy=(), edit=nullcontext, depth=20):
    model, batch = build(multimer, *sizes, depth)
    with edit(model):
        set_policy(model, replace(model.policy, **dict(policy)))
        shard(model, group)
        torch.manual_seed(0)
        losses = AlphaFoldLoss(model.config.loss, {"spread": SPREAD})
        loss = losses(model(batch), select_pass(batch, -1))
        parts = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return loss.item(), torch.cat([part.flatten() for part in parts])


@cache
def step_alone(*arguments):
    return step(ALONE, *arguments)


def assert_as_alone(team, *arguments, tolerance=1e-5):
    losses, gradients = zip(*team.run(step, *arguments), strict=True)
    loss, gradient = step_alone(*arguments)
    assert len(set(losses)) == 1
    assert losses[0] == pytest.approx(loss, rel=tolerance)
    assert (torch.stack(gradients).mean(0) - gradient).norm() <= tolerance * gradient.norm()


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("multimer", [False, True])
def test_61_padded_residues_with_dropout_give_one_ranks_gradient(teams, shards, multimer):
    assert_as_alone(teams(shards), multimer, SIXTY_ONE)
    assert teams(shards).said == []  # no pair tensor was gathered


POLICIES = {
    "nothing recomputed": {"blocks_per_ckpt": None},
    "two blocks together, offloaded": {"blocks_per_ckpt": 2, "offload_activations": True},
    "small tiles, timed": {"tile_bytes": 4000, "checkpointed_share": 0.5, "autotune": True},
    "intermediates kept": {"keep_intermediates": True, "blocks_per_ckpt": None},
    "kept and checkpointed": {"keep_intermediates": True},
    "reference": {"backend": "reference"},
}


@pytest.mark.parametrize("name", POLICIES)
def test_every_policy_can_be_sharded(teams, name):
    multimer = list(POLICIES).index(name) % 2 == 0
    assert_as_alone(teams(2), multimer, SHORT, tuple(POLICIES[name].items()))
    assert teams(2).said == []


@pytest.mark.parametrize("kept", [False, True])
def test_bf16_differs_only_by_its_rounding(teams, kept):
    policy = (("precision", "bf16"), ("keep_intermediates", kept))
    losses, gradients = zip(*teams(2).run(step, False, SHORT, policy), strict=True)
    (loss, rounded), exact = step_alone(False, SHORT, policy), step_alone(False, SHORT)[1]
    assert losses[0] == pytest.approx(loss, rel=0.02)
    assert (torch.stack(gradients).mean(0) - exact).norm() <= 2 * (rounded - exact).norm()


@pytest.mark.parametrize(
    "policy", [(), (("keep_intermediates", True),), (("backend", "reference"),)]
)
def test_fewer_residues_and_rows_than_ranks(teams, policy):
    assert_as_alone(teams(4), False, ((3,), 3), policy, nullcontext, 1)


def pair_and_msa(group, backend, kept):
    settings = micro_config(overrides={"model.evoformer_stack.no_heads_pair": 1}).model
    stack = randomize_(EvoformerStack(**settings.evoformer_stack))
    set_policy(stack, ExecutionPolicy(backend, keep_intermediates=kept))
    shard(stack, group)
    torch.manual_seed(0)
    widths = settings.evoformer_stack.c_m, settings.evoformer_stack.c_z
    state = [torch.randn(1, rows, 5, c) for rows, c in zip((3, 5), widths, strict=True)]
    with ExitStack() as unchecked:  # the kernels' own checks take the interpreter a minute
        for module in (registry, steps, routes):
            unchecked.enter_context(patch.object(module, "find_fault", return_value=None))
        unchecked.enter_context(patch.dict(routes._faults))
        loss = sum(whole(x).square().sum() for x in stack(*state))
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*stack.parameters()])])


@pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks need Triton's interpreter")
@pytest.mark.parametrize("kept", [False, True])
def test_tritons_kernels_take_the_parts(teams, kept):
    require_module("triton")
    found = torch.stack(teams(2).run(pair_and_msa, "triton", kept)).mean(0)
    expected = pair_and_msa(ALONE, "reference", False)
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_a_batch_whose_padding_is_cut_off_draws_the_same_masks(teams):
    assert_as_alone(teams(2), False, ((5, 14), 14))


@contextmanager
def another_eps(model):
    for part in model.modules():
        if isinstance(part, nn.LayerNorm):
            part.eps = 0.1
    yield


class _MeanOverRows(PairTransition):
    @independent("rows")
    def forward(self, z: Float[Tensor, "*b rows res c"]) -> Float[Tensor, "*b rows res c"]:
        return self.linear_2(self.linear_1(z - z.mean(-3, keepdim=True)))


class _OwnDropout(PairTransition):
    @independent("rows")
    def forward(self, z: Float[Tensor, "*b rows res c"]) -> Float[Tensor, "*b rows res c"]:
        return F.dropout(self.linear_2(self.linear_1(z)), 0.5)


class _Rolled(TriangleAttentionEndingNode):
    def forward(self, x, mask):
        return super().forward(x, mask).roll(1, -3) * (x.shape[-3] > 10)


class _Symmetrized(EvoformerBlock):
    def forward(self, m, z, msa_mask, pair_mask):
        m, z = super().forward(m, z, msa_mask, pair_mask)
        z = z + z.transpose(-2, -3)
        z[:, 0] = 0
        return m * msa_mask[..., None], z.flip(-3)


@contextmanager
def _as_class(layer, kind):
    layer.__class__ = kind
    yield


def mean_over_rows(model):
    return _as_class(model.evoformer.blocks[0].pair_stack.pair_transition, _MeanOverRows)


def own_dropout(model):
    return _as_class(model.evoformer.blocks[0].msa_transition, _OwnDropout)


def rolled(model):
    return _as_class(model.evoformer.blocks[0].pair_stack.tri_att_end, _Rolled)


def symmetrized(model):
    return _as_class(model.evoformer.blocks[0], _Symmetrized)


def _product_with_the_diagonal(a, b, outgoing):
    return torch.einsum("...ikc,...jkc->...ijc", a, b) + a.diagonal(0, -3, -2).mT[..., None, :]


def edited_op(model):
    return patch.object(primitives.triangle_product, "definition", _product_with_the_diagonal)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (another_eps, None),
        (mean_over_rows, "_MeanOverRows.forward is not sharded, so every rank gathers its inputs"),
        (own_dropout, "it draws random numbers"),
        (rolled, f"roll in {__file__}"),
        (symmetrized, f"flip in {__file__}"),
        (edited_op, f"einsum in {__file__}"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_edit_stays_sharded_or_is_gathered_and_named(teams, edit, said):
    assert_as_alone(teams(2), False, SHORT, (), edit)
    gathered = [line for line in teams(2).said if "gathers" in line]
    assert any(said in line for line in gathered) if said else not gathered


class _Largest(TensorMeter):
    largest = 0

    def count(self, *tensors):
        pairs = (x.numel() for x in tensors if x.ndim > 3 and x.shape.count(40) > 1)
        self.largest = max(self.largest, *pairs, 0)


@pytest.mark.parametrize("multimer", [False, True])
def test_no_rank_makes_a_whole_pair_representation(multimer):
    """Not in the embedders, heads or losses either. Their narrowest is c_t."""
    wide = {"globals.c_z": 48, "globals.c_t": 48, "globals.chunk_size": 3}
    wide["model.evoformer_stack.no_blocks"] = 1
    config = micro_config(multimer, overrides=SETTINGS | wide | {"data.train.crop_size": 40})
    chains = [made_up_chain(40 // (1 + multimer), 5, 1, seed) for seed in range(1 + multimer)]
    model, batch, found = AlphaFold(config), batch_of(chains, config, "train", passes=2), []
    for group in (ALONE, ShardGroup(8)):
        shard(model, group)
        with _Largest() as meter:
            AlphaFoldLoss(config.loss)(model(batch), select_pass(batch, -1)).backward()
        found.append(meter.largest / 40**2)
    assert found[0] >= 48 and found[1] <= 14, found
