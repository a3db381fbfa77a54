"""The steps' kernels against their torch definitions: on a GPU, else in Triton's interpreter."""

import pytest
import torch

from openfold.errors import InputError
from openfold.ops import steps
from openfold.ops.checking import Place
from openfold.ops.portable import steps as portable
from openfold.ops.portable.layer_norm import Affine
from openfold.ops.portable.steps import Factors, Heads
from openfold.ops.triton import gated_attention, pointwise
from tests.support import require_module

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter computes bf16 wrongly.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE.type == "cuda")]


@pytest.fixture(autouse=True)
def unchecked_triton():
    require_module("triton")
    torch.manual_seed(0)
    yield
    steps.find_fault.cache_clear()
    steps._checked_steps.cache_clear()


def random(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", steps.Steps._fields)
def test_a_step_passes_its_check(step, dtype):
    assert steps.find_fault(step, Place(DEVICE, dtype)) is None


@pytest.mark.parametrize(("length", "channels"), [(1, 1), (3, 7), (65, 64), (5, 1000)])
def test_the_norm_matches_autograd_at_odd_sizes(length, channels):
    x = (random(2, length, 2, channels) + 30).transpose(1, 2).requires_grad_()
    norm = Affine(random(channels).requires_grad_(), random(channels).requires_grad_())
    d_out = random(1, 1, 1, channels).expand(x.shape)
    expected = torch.nn.functional.layer_norm(x.double(), [channels], *(p.double() for p in norm))
    expected = [expected, *torch.autograd.grad(expected, [x, *norm], d_out.double())]
    with torch.no_grad():
        d_x, sums = pointwise.normalize_backward(d_out, x, norm, 1e-5, None)
        found = [pointwise.normalize(x, norm, 1e-5).view(x.shape), d_x, *sums]
    torch.testing.assert_close(found, expected, check_dtype=False, atol=2e-3, rtol=1e-4)
    assert d_x.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize(("length", "channels"), [(1, 1), (66, 5), (3, 130)])
def test_combining_in_place_matches_autograd_at_odd_sizes(length, channels, mask_dtype):
    x, update, gate, d_out = (random(2, 3, length, channels) for _ in range(4))
    mask = (random(2, 3, length) > -0.5).to(mask_dtype)
    draws = random(2, 1, length, channels).sigmoid()
    leaves = [update.clone().requires_grad_(), gate.clone().requires_grad_()]
    out = x + leaves[0] * leaves[1].sigmoid() * mask[..., None] * (draws >= 0.25) / 0.75
    gradients = torch.autograd.grad(out, leaves, d_out)
    factors, d_gate = Factors(gate, mask, draws, rate=0.25), torch.empty_like(gate)
    pointwise.combine(x, x, update, factors)
    sums = pointwise.combine_backward(d_out, d_out, d_gate, update, factors)
    expected = [out, *gradients, *(gradient.sum((0, 1, 2)) for gradient in gradients)]
    torch.testing.assert_close([x, d_out, d_gate, *sums.chunk(2)], expected, atol=1e-4, rtol=1e-4)


def test_gated_attention_gives_zeros_for_a_row_without_keys():
    projected, mask = random(1, 2, 5, 4 * 6), torch.tensor([[[0] * 5, [1, 0, 1, 1, 0]]]).to(DEVICE)
    inputs, heads, found = (projected, random(1, 1, 2, 5, 5), mask), Heads(2, 0.4, 1), []
    d_gated = random(2 * 5, 6)
    for own in (gated_attention, portable):
        gated, saved = own.gated_attention(*inputs, heads)
        found.append(
            (gated, own.gated_attention_backward(d_gated, *inputs, gated, saved, heads)[0])
        )
    assert not any(x[:5].any() for x in found[0])
    torch.testing.assert_close(*([x[5:] for x in results] for results in found))


def test_a_wrong_kernel_takes_no_other_step_with_it(monkeypatch):
    right = pointwise.normalize
    monkeypatch.setattr(pointwise, "normalize", lambda *arguments: right(*arguments) * 1.02)
    place = Place(DEVICE, torch.float16)
    with pytest.raises(InputError, match=r"kernels of normalize .* off by a factor of 1\.02"):
        steps.triton_steps("triton", *place)
    said = []
    monkeypatch.setattr(steps, "refuse_or_warn", lambda fault, wanted: said.append(fault))
    assert steps.triton_steps("triton", *place) == ("combine", "gated_attention")
    assert len(said) == 1
