"""Inputs on which the naive 16-bit form fails, and ours does not."""

import pytest
import torch
import torch.nn.functional as F

from openfold.geometry.rigid import Rigid
from openfold.model.embedders import distance_bins
from openfold.model.invariant_point_attention import InvariantPointAttention
from openfold.model.msa import MSAColumnGlobalAttention
from openfold.model.outer_product_mean import OuterProductMean
from openfold.model.pair_transition import PairTransition
from openfold.model.primitives import LayerNorm
from openfold.model.triangular_attention import TriangleAttentionStartingNode
from openfold.model.triangular_multiplicative_update import (
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
)
from openfold.ops.policy import ExecutionPolicy, set_policy
from tests.support import randomize_

BACKENDS = pytest.mark.parametrize("backend", ["reference", "portable", "as written"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def use(layer, backend):
    """As written, the layer calls the portable ops, since a hook turns its fusion off."""
    set_policy(layer, ExecutionPolicy(backend="portable" if backend == "as written" else backend))
    for part in layer.modules() if backend == "as written" else ():
        part.register_forward_pre_hook(lambda *_: None)


def assert_fp16_follows_fp32(layer, backend, x, *rest, tolerance=0.02):
    set_policy(layer, ExecutionPolicy(backend="reference"))
    expected = layer(x.half().float(), *rest)
    use(layer, backend)
    x = x.half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        out = layer(x, *rest)
    assert (out - expected).norm() <= tolerance * expected.norm()
    out.float().mean().backward()
    assert all(leaf.grad.isfinite().all() for leaf in [x, *layer.parameters()])


@BACKENDS
def test_outer_product_mean_of_5120_rows(backend):
    layer, m = randomize_(OuterProductMean(8, 4, 2)), torch.randn(1, 5120, 3, 8)
    with torch.no_grad():
        layer.linear_1.bias.fill_(5)
        layer.linear_2.bias.fill_(5)
    a, b = (side(layer.layer_norm(m)).half() for side in (layer.linear_1, layer.linear_2))
    assert torch.einsum("bsic,bsje->bijce", a, b).isinf().all()
    assert_fp16_follows_fp32(layer, backend, m, torch.ones(1, 5120, 3))


@BACKENDS
def test_outer_product_mean_leaves_padded_pairs_alone(backend):
    """There AlphaFold divides the bias by 0.001, which 48 blocks add up past fp16's range."""
    layer, mask = randomize_(OuterProductMean(8, 4, 2)), torch.tensor([[1.0, 1, 0]])
    use(layer, backend)
    update = layer(torch.randn(1, 1, 3, 8), mask[:, None], mask[:, None] * mask[..., None])
    assert update[0, :2, :2].all() and not update[0, 2].any() and not update[0, :, 2].any()


@BACKENDS
@pytest.mark.parametrize("kind", [TriangleMultiplicationOutgoing, TriangleMultiplicationIncoming])
def test_triangle_product_of_large_edges(kind, backend):
    layer, z = randomize_(kind(4, 4)), torch.randn(1, 48, 48, 4)
    with torch.no_grad():
        layer.linear_a_p.bias.copy_(torch.tensor([150.0, -100, 120, 90]))
        layer.linear_b_p.bias.fill_(100)
    x = layer.layer_norm_in(z)
    a = (layer.linear_a_p(x) * layer.linear_a_g(x).sigmoid()).half()
    b = (layer.linear_b_p(x) * layer.linear_b_g(x).sigmoid()).half()
    assert torch.einsum("bikc,bjkc->bijc", a, b).isinf().any()
    assert_fp16_follows_fp32(layer, backend, z, torch.ones(1, 48, 48))


@BACKENDS
def test_global_attention_over_5120_rows(backend):
    layer, m = randomize_(MSAColumnGlobalAttention(8, 4, 2)), torch.randn(1, 5120, 2, 8)
    with torch.no_grad():
        layer.layer_norm_m.bias.fill_(20)
        layer.global_attention.linear_q.weight.mul_(0.01)
    assert layer.layer_norm_m(m).half().sum(1).isinf().all()
    assert_fp16_follows_fp32(layer, backend, m, torch.ones(1, 5120, 2))


@BACKENDS
def test_masked_attention_stays_finite(backend):
    assert (1e9 * (torch.zeros(3).half() - 1)).softmax(0).isnan().all()
    layer, mask = randomize_(TriangleAttentionStartingNode(4, 4, 2)), torch.ones(1, 6, 6)
    mask[:, :, 4:] = 0
    assert_fp16_follows_fp32(layer, backend, torch.randn(1, 6, 6, 4), mask)
    mask[:, 5] = 0
    z = torch.randn(1, 6, 6, 4).half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        out = layer(z, mask)
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), z)[0].isfinite().all()


@BACKENDS
def test_layer_norm_of_large_values(backend):
    z = 2000 * torch.randn(1, 3, 3, 8)
    assert z.half().square().mean(-1).isinf().all()
    assert_fp16_follows_fp32(randomize_(PairTransition(8, 2)), backend, z)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layer_norm_keeps_the_dtype_and_sums_gradients_in_fp32(dtype):
    x, norm = torch.randn(8192, 16).to(dtype), LayerNorm(16)
    with torch.autocast("cpu", dtype):
        out = norm(x)
    assert out.dtype == dtype
    out.sum().backward()
    torch.testing.assert_close(norm.bias.grad, torch.full((16,), 8192.0))
    exact = F.layer_norm(x.float(), (16,)).sum(0)
    torch.testing.assert_close(norm.weight.grad, exact, rtol=1e-3, atol=1e-2)


def test_distances_of_300_angstroms():
    points = torch.tensor([[0.0, 0, 0], [300, 0, 0], [303.8, 0, 0]])
    assert (points[0] - points[1]).half().square().sum().isinf()
    with torch.autocast("cpu", torch.float16):
        bins = distance_bins(points, 3.25, 20.75, 15)
    assert bins[0, 1].argmax() == 14 and bins[1, 2, 0] == 1 and not bins[0, 0].any()

    ipa = randomize_(InvariantPointAttention(8, 4, 4, 2, 2, 2))
    s, z = torch.randn(3, 8).half(), torch.randn(3, 3, 4).half()
    expected = ipa(s.float(), z.float(), Rigid(None, points), torch.ones(3))
    with torch.autocast("cpu", torch.float16):
        out = ipa(s, z, Rigid(None, points), torch.ones(3))
    assert out.isfinite().all()
    torch.testing.assert_close(out, expected)
