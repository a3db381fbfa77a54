"""Each tiled sublayer against the reference: outputs and every gradient, with masks and dropout."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from openfold.model.msa import (
    MSAColumnAttention,
    MSAColumnGlobalAttention,
    MSARowAttentionWithPairBias,
)
from openfold.model.outer_product_mean import OuterProductMean
from openfold.model.pair_transition import PairTransition
from openfold.model.template import TemplatePointwiseAttention
from openfold.model.triangular_attention import (
    TriangleAttentionEndingNode,
    TriangleAttentionStartingNode,
)
from openfold.model.triangular_multiplicative_update import (
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
)
from openfold.ops.arguments import Residual
from openfold.ops.policy import ExecutionPolicy, set_policy
from tests.support import randomize_

C_M, C_Z = 12, 10
# name: (layer, its arguments, whether it takes dropout)
LAYERS = {
    "row": (lambda: MSARowAttentionWithPairBias(C_M, C_Z, 4, 3), "m z msa_mask", True),
    "column": (lambda: MSAColumnAttention(C_M, 4, 3), "m msa_mask", False),
    "global": (lambda: MSAColumnGlobalAttention(C_M, 4, 3), "m msa_mask", False),
    "transition": (lambda: PairTransition(C_Z, 2), "z", False),
    "outer": (lambda: OuterProductMean(C_M, C_Z, 3), "m msa_mask pair_mask z", False),
    "outgoing": (lambda: TriangleMultiplicationOutgoing(C_Z, 6), "z pair_mask", True),
    "incoming": (lambda: TriangleMultiplicationIncoming(C_Z, 6, True), "z pair_mask", True),
    "starting": (lambda: TriangleAttentionStartingNode(C_Z, 4, 2), "z pair_mask", True),
    "ending": (lambda: TriangleAttentionEndingNode(C_Z, 4, 2), "z pair_mask", True),
}
REFERENCE = ExecutionPolicy(backend="reference")
TILINGS = {
    "one tile": ExecutionPolicy(backend="portable"),
    "two rows": ExecutionPolicy(backend="portable", chunk_size=2),
    "one row": ExecutionPolicy(backend="portable", tile_bytes=1),
    "two samples": ExecutionPolicy(backend="portable", chunk_size=15),
}


def make_inputs(batch=3, rows=5, length=7, masked=True, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)

    def mask(*shape):
        keep = torch.rand(shape, generator=generator) > (0.3 if masked else -1)
        keep[:, 0], keep[:, :, 0] = True, True  # a row without any key has no defined result
        return keep.to(dtype)

    return {
        "m": torch.randn(batch, rows, length, C_M, generator=generator).to(dtype),
        "z": torch.randn(batch, length, length, C_Z, generator=generator).to(dtype),
        "msa_mask": mask(batch, rows, length),
        "pair_mask": mask(batch, length, length),
    }


def results(layer, names, inputs, policy, **options):
    """The output, then the gradients of the activations and of the parameters."""
    set_policy(layer, policy)
    arguments = [inputs[name].clone().requires_grad_("mask" not in name) for name in names.split()]
    out = layer(*arguments, **options)
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out.dtype)
    leaves = [x for x in [*arguments, *layer.parameters()] if x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, direction)]


def dropout_for(name, inputs):
    _, names, takes_dropout = LAYERS[name]
    x = inputs[names.split()[0]]
    return Residual((torch.rand_like(x[:, :1]) > 0.25) / 0.75 if takes_dropout else None)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", LAYERS)
def test_tiles_match_the_reference(name, tiling, residual, masked):
    build, names, _ = LAYERS[name]
    layer, inputs = randomize_(build()).double(), make_inputs(masked=masked)
    options = {"residual": dropout_for(name, inputs)} if residual else {}
    torch.testing.assert_close(
        results(layer, names, inputs, TILINGS[tiling], **options),
        results(layer, names, inputs, REFERENCE, **options),
    )


@pytest.mark.parametrize("name", LAYERS)
def test_overwriting_the_input_gives_the_same_result(name):
    build, names, _ = LAYERS[name]
    layer, inputs = randomize_(build()).double(), make_inputs()
    residual = dropout_for(name, inputs)
    expected = results(layer, names, inputs, REFERENCE, residual=residual)[0]
    set_policy(layer, TILINGS["two rows"])
    with torch.no_grad():
        out = layer(*map(inputs.get, names.split()), residual=residual._replace(overwrite=True))
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_frozen_parameters_leave_the_other_gradients_alone(name):
    build, names, _ = LAYERS[name]
    layer, inputs = randomize_(build()).double(), make_inputs()
    for parameter in list(layer.parameters())[::3]:
        parameter.requires_grad_(False)
    torch.testing.assert_close(
        results(layer, names, inputs, TILINGS["two rows"]), results(layer, names, inputs, REFERENCE)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
@pytest.mark.parametrize("name", LAYERS)
def test_16_bit_tiles_follow_fp32(name, dtype, tolerance):
    build, names, _ = LAYERS[name]
    layer, inputs = randomize_(build()), make_inputs(dtype=torch.float32)
    expected = results(layer, names, inputs, REFERENCE)
    inputs |= {key: inputs[key].to(dtype) for key in "mz"}
    with torch.autocast("cpu", dtype):
        actual = results(layer, names, inputs, TILINGS["two rows"])
    assert actual[0].dtype == dtype
    floor = 0.01 * max(x.norm() for x in expected)  # some gradients are zero but for rounding
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() <= tolerance * (exact.norm() + floor)


def test_template_attention_in_tiles():
    layer = randomize_(TemplatePointwiseAttention(C_M, C_Z, 4, 2)).double()
    inputs = make_inputs() | {
        "t": torch.randn(3, 2, 7, 7, C_M).double(),
        "mask": torch.tensor([[1, 1], [1, 0], [0, 0]]).double(),
    }
    tiled = results(layer, "t z mask", inputs, TILINGS["two rows"])
    torch.testing.assert_close(tiled, results(layer, "t z mask", inputs, REFERENCE))
    assert tiled[0][1].any() and not tiled[0][2].any()


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.largest = max(self.largest, x.untyped_storage().nbytes())
        return result


WIDE_LAYERS = {
    "row": (lambda: MSARowAttentionWithPairBias(C_M, C_Z, 4, 3), "m z msa_mask"),
    "starting": (lambda: TriangleAttentionStartingNode(C_Z, 4, 2), "z pair_mask"),
    "transition": (lambda: PairTransition(C_Z, 4), "z"),
    "outer": (lambda: OuterProductMean(C_M, C_Z, 6), "m msa_mask pair_mask z"),
    "outgoing": (lambda: TriangleMultiplicationOutgoing(C_Z, C_Z), "z pair_mask"),
}


@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_wide_intermediates_never_exist_whole(name):
    build, names = WIDE_LAYERS[name]
    inputs = make_inputs(batch=1, rows=24, length=32)
    largest = {}
    for policy in (REFERENCE, replace(TILINGS["two rows"], chunk_size=4)):
        with LargestTensor() as watch:
            results(build().double(), names, inputs, policy)
        largest[policy.backend] = watch.largest / inputs["z"].nbytes
    assert largest["portable"] <= 2 < largest["reference"]


def test_autotuning_changes_only_the_tiles():
    build, names, _ = LAYERS["starting"]
    layer, inputs = randomize_(build()).double(), make_inputs()
    tuning = ExecutionPolicy(backend="portable", autotune=True, tile_bytes=4000)
    torch.testing.assert_close(
        results(layer, names, inputs, tuning), results(layer, names, inputs, REFERENCE)
    )


def test_second_derivatives_are_refused_rather_than_wrong():
    z = make_inputs(dtype=torch.float32)["z"].requires_grad_()
    with pytest.raises(RuntimeError, match="reference"):
        torch.autograd.grad(PairTransition(C_Z, 2)(z).sum(), z, create_graph=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("name", LAYERS)
def test_the_matmul_route_for_amd_processors(name, monkeypatch):
    monkeypatch.setattr("openfold.ops.matmul.cpu_prefers_onednn", lambda: True)
    monkeypatch.setattr("openfold.ops.matmul._ONEDNN_MIN_PRODUCTS", 0)
    build, names, _ = LAYERS[name]
    layer, inputs = randomize_(build()), make_inputs(dtype=torch.float32)
    tiled, plain = (results(layer, names, inputs, p) for p in (TILINGS["two rows"], REFERENCE))
    torch.testing.assert_close(tiled, plain, atol=1e-4, rtol=1e-4)
