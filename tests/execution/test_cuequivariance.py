"""The adapter against a stand-in that follows cuEquivariance's documentation and is as strict."""

import logging
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from openfold.errors import InputError
from openfold.execution import routes
from openfold.execution.fusions import cuequivariance
from openfold.execution.report import announce
from openfold.execution.stacks import run_block
from openfold.model.pair_stack import PairBlock
from openfold.ops import registry
from openfold.ops.policy import ExecutionPolicy, set_policy
from tests.support import randomize_

BOTH = ExecutionPolicy(
    use_cuequivariance_attention=True, use_cuequivariance_multiplicative_update=True
)


class StandIn:
    def __init__(self):
        self.lengths = {"attention": [], "outgoing": [], "incoming": []}
        self.error = 1.0

    def triangle_attention(self, q, k, v, bias, mask=None, scale=None, return_aux=False):
        batch, rows, heads, length, dim = q.shape
        assert q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype
        assert bias.shape == (batch, 1, heads, length, length)
        self.lengths["attention"].append(length)
        logits = q @ k.mT * (dim**-0.5 if scale is None else scale) + bias
        if mask is not None:
            assert mask.shape == (batch, rows, 1, 1, length) and mask.dtype == torch.bool
            logits = logits.where(mask, -1e9)
        # Only long inputs reach its kernels.
        return (logits.softmax(-1) @ v).to(q.dtype) * (self.error if length > 100 else 1)

    def triangle_multiplicative_update(self, x, direction, mask=None, eps=1e-5, **weights):
        batch, length, _, width = x.shape
        assert width % 32 == 0 and (mask is None or mask.shape == (batch, length, length))
        assert weights["p_in_weight"].shape == weights["g_in_weight"].shape == (2 * width, width)
        self.lengths[direction].append(length)

        def of(name):
            return weights.pop(f"{name}_weight"), weights.pop(f"{name}_bias")

        x = F.layer_norm(x.float(), [width], *of("norm_in"), eps)
        edges = F.linear(x, *of("p_in")) * F.linear(x, *of("g_in")).sigmoid()
        a, b = (edges if mask is None else edges * mask[..., None]).chunk(2, -1)
        equation = {"outgoing": "bikc,bjkc->bijc", "incoming": "bkic,bkjc->bijc"}[direction]
        product = F.layer_norm(torch.einsum(equation, a, b).float(), [width], *of("norm_out"), eps)
        update = F.linear(product, *of("p_out")) * F.linear(x, *of("g_out")).sigmoid()
        assert not weights
        return update


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(registry, "say_once", lines.append)
    monkeypatch.setattr(routes, "_faults", dict(routes._faults))
    cuequivariance.import_fault.cache_clear()
    yield lines
    cuequivariance.import_fault.cache_clear()


@pytest.fixture
def library(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", stand_in := StandIn())
    kernels = SimpleNamespace(init_triton_cache=lambda: None)
    monkeypatch.setitem(sys.modules, "cuequivariance_ops_torch", kernels)
    return stand_in


def pair_block(hidden=32, fused=False):
    return randomize_(PairBlock(32, hidden, 8, 2, 1, 0.25, fused, True))


def results(block, policy):
    torch.manual_seed(0)
    z, mask = torch.randn(2, 9, 9, 32, requires_grad=True), (torch.rand(2, 9, 9) > 0.3).float()
    mask[:, 0], mask[:, :, 0] = 1, 1
    set_policy(block, policy)
    (out,) = run_block(block, z, mask, recompute=True)
    return out, torch.autograd.grad(out.square().mean(), [z, *block.parameters()])


def assert_as_written(block, policy):
    expected = results(block, ExecutionPolicy("reference"))
    torch.testing.assert_close(results(block, policy), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("fused", [False, True])
def test_layouts_masks_and_dropout_are_those_of_the_layers(fused, library, said, caplog):
    assert_as_written(block := pair_block(fused=fused), BOTH)
    assert not said and all(9 in each and max(each) > 100 for each in library.lengths.values())
    with caplog.at_level(logging.INFO):
        announce(block, BOTH, torch.device("cpu"))
    assert "triangle attention cuequivariance" in caplog.text


def test_a_wrong_kernel_is_passed_over_and_takes_no_other_with_it(library, said):
    library.error = 1.02
    assert_as_written(block := pair_block(), BOTH)
    assert 9 not in library.lengths["attention"] and 9 in library.lengths["outgoing"]
    assert "globals.use_cuequivariance_attention: cuEquivariance cannot run" in said[0]
    with pytest.raises(InputError, match="is off by"):
        results(block, replace(BOTH, backend="portable"))


def test_an_edited_layer_runs_as_written(library):
    block = pair_block()
    block.tri_mul_in.layer_norm_out.eps = 0.5
    assert_as_written(block, BOTH)
    assert library.lengths["outgoing"] and not library.lengths["incoming"]


def test_widths_that_it_does_not_take_are_named(library, said):
    assert_as_written(pair_block(hidden=16), BOTH)
    assert "multiples of 32, not 32 and 16" in said[0] and not library.lengths["outgoing"]


def test_a_missing_package_is_named(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", None)
    assert_as_written(pair_block(), BOTH)
    assert "ModuleNotFoundError" in said[0] and "cuequivariance_torch" in said[0]
