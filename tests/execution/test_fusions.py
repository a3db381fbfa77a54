"""Each fusion against its layer as written: outputs and every gradient, with masks and dropout."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from openfold.execution.fusions.blocks import FUSIONS
from openfold.execution.kernels import autotune, sublayers
from openfold.execution.layer import following
from openfold.execution.routes import route_of
from openfold.model.evoformer import EvoformerBlock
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
from openfold.ops import primitives
from openfold.ops.checking import EXACT
from openfold.ops.policy import ExecutionPolicy, set_policy
from tests.support import randomize_

C_M, C_Z = 12, 10
# name: (layer, its arguments)
LAYERS = {
    "row": (lambda: MSARowAttentionWithPairBias(C_M, C_Z, 4, 3), "m z msa_mask"),
    "column": (lambda: MSAColumnAttention(C_M, 4, 3), "m msa_mask"),
    "global": (lambda: MSAColumnGlobalAttention(C_M, 4, 3), "m msa_mask"),
    "transition": (lambda: PairTransition(C_Z, 2), "z"),
    "outer": (lambda: OuterProductMean(C_M, C_Z, 3), "m msa_mask pair_mask"),
    "outgoing": (lambda: TriangleMultiplicationOutgoing(C_Z, 6), "z pair_mask"),
    "incoming": (lambda: TriangleMultiplicationIncoming(C_Z, 6, True), "z pair_mask"),
    "starting": (lambda: TriangleAttentionStartingNode(C_Z, 4, 2), "z pair_mask"),
    "ending": (lambda: TriangleAttentionEndingNode(C_Z, 4, 2), "z pair_mask"),
}
REFERENCE = ExecutionPolicy(backend="reference")
TILINGS = {
    "one tile": ExecutionPolicy(backend="portable"),
    "two rows": ExecutionPolicy(backend="portable", chunk_size=2),
    "one row": ExecutionPolicy(backend="portable", tile_bytes=1),
    "two samples": ExecutionPolicy(backend="portable", chunk_size=15),
}
WHOLE = ExecutionPolicy(backend="portable", keep_intermediates=True)
KERNELS = TILINGS | {"whole": WHOLE}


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


def edited(layer):
    for part in layer.modules():
        if isinstance(part, torch.nn.LayerNorm):
            part.eps = 0.1
    return layer


def results(layer, names, inputs, policy, **options):
    """The output, then the gradients of the activations and of the parameters."""
    set_policy(layer, policy)
    arguments = [inputs[name].clone().requires_grad_("mask" not in name) for name in names.split()]
    out = layer(*arguments, **options)
    out = torch.cat([x.flatten() for x in out]) if isinstance(out, tuple) else out
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out.dtype)
    leaves = [x for x in [*arguments, *layer.parameters()] if x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, direction)]


FUSED = [name for name in LAYERS if name != "global"]


def route(layer):
    return route_of(layer, EXACT)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("tiling", KERNELS)
@pytest.mark.parametrize("name", FUSED)
def test_a_fusion_matches_its_layer(name, tiling, masked):
    build, names = LAYERS[name]
    layer, inputs = randomize_(build()).double(), make_inputs(masked=masked)
    fused = results(layer, names, inputs, KERNELS[tiling])
    assert route(layer).direct
    torch.testing.assert_close(fused, results(layer, names, inputs, REFERENCE))


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", LAYERS)
def test_an_edited_layer_in_tiles_matches_itself_whole(name, tiling, caplog):
    build, names = LAYERS[name]
    layer, inputs = edited(randomize_(build())).double(), make_inputs()
    tiled = results(layer, names, inputs, TILINGS[tiling])
    assert route(layer).fusion is None and "runs whole" not in caplog.text
    torch.testing.assert_close(tiled, results(layer, names, inputs, REFERENCE))


@pytest.mark.parametrize("tiling", TILINGS)
def test_global_attention_follows_algorithm_19(tiling):
    layer, inputs = randomize_(LAYERS["global"][0]()).double(), make_inputs()
    set_policy(layer, TILINGS[tiling])
    m, mask, mha = layer.layer_norm_m(inputs["m"]), inputs["msa_mask"], layer.global_attention
    mean = (mha.linear_q(m) * mask[..., None]).sum(1) / mask.sum(1)[..., None]
    logits = torch.einsum("bihc,bsic->bihs", mean.unflatten(-1, (3, 4)), mha.linear_k(m)) / 2
    weights = logits.masked_fill(mask.mT[:, :, None] == 0, -torch.inf).softmax(-1)
    o = torch.einsum("bihs,bsic->bihc", weights, mha.linear_v(m)).flatten(-2)
    expected = mha.linear_o(mha.linear_g(m).sigmoid() * o[:, None])
    torch.testing.assert_close(layer(inputs["m"], mask), expected)


def block(**options):
    sizes = {"c_hidden_msa_att": 4, "c_hidden_opm": 3, "c_hidden_mul": 6, "c_hidden_pair_att": 4}
    sizes |= {"no_heads_msa": 3, "no_heads_pair": 2, "transition_n": 2}
    rates = {"msa_dropout": 0.15, "pair_dropout": 0.25}
    built = EvoformerBlock(MSAColumnAttention, c_m=C_M, c_z=C_Z, **sizes, **rates, **options)
    return randomize_(built).double()


@pytest.mark.parametrize("opm_first", [False, True])
@pytest.mark.parametrize("tiling", KERNELS)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_blocks_fusion_matches_it_with_dropout_on(opm_first, tiling, swapped):
    layer, found = block(opm_first=opm_first), []
    if swapped:  # each kernel is then given dropout along the other axis
        pairs = layer.pair_stack
        pairs.tri_att_start, pairs.tri_att_end = pairs.tri_att_end, pairs.tri_att_start
    for policy in (REFERENCE, KERNELS[tiling]):
        torch.manual_seed(0)
        found.append(results(layer, "m z msa_mask pair_mask", make_inputs(), policy))
    assert route(layer).wholly_fused
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("opm_first", [False, True])
@torch.no_grad()
def test_a_block_that_may_overwrite_its_inputs_does_so_with_the_same_result(opm_first):
    layer, inputs = block(opm_first=opm_first).eval(), list(make_inputs().values())
    set_policy(layer, REFERENCE)
    expected = layer(*inputs)
    set_policy(layer, TILINGS["two rows"])
    run = following(layer, route(layer), FUSIONS[route(layer).fusion].run)
    torch.testing.assert_close(run(layer, *inputs, overwrite=True), expected)
    torch.testing.assert_close(tuple(inputs[:2]), expected)


@pytest.mark.parametrize("tiling", ["two rows", "whole"])
@pytest.mark.parametrize("name", LAYERS)
def test_frozen_parameters_leave_the_other_gradients_alone(name, tiling):
    build, names = LAYERS[name]
    layer, inputs = randomize_(build()).double(), make_inputs()
    for parameter in list(layer.parameters())[::3]:
        parameter.requires_grad_(False)
    torch.testing.assert_close(
        results(layer, names, inputs, KERNELS[tiling]), results(layer, names, inputs, REFERENCE)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
@pytest.mark.parametrize("kind", ["stock", "edited", "whole"])
@pytest.mark.parametrize("name", LAYERS)
def test_16_bit_tiles_follow_fp32(name, kind, dtype, tolerance):
    build, names = LAYERS[name]
    layer, inputs = randomize_(build()), make_inputs(dtype=torch.float32)
    layer = edited(layer) if kind == "edited" else layer
    expected = results(layer, names, inputs, REFERENCE)
    inputs |= {key: inputs[key].to(dtype) for key in "mz"}
    with torch.autocast("cpu", dtype):
        actual = results(layer, names, inputs, WHOLE if kind == "whole" else TILINGS["two rows"])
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
    "outer": (lambda: OuterProductMean(C_M, C_Z, 6), "m msa_mask pair_mask"),
    "outgoing": (lambda: TriangleMultiplicationOutgoing(C_Z, C_Z), "z pair_mask"),
}


def largest_tensor(layer, names, policy):
    """As a multiple of the pair representation."""
    inputs = make_inputs(batch=1, rows=24, length=32)
    with LargestTensor() as watch:
        results(layer.double(), names, inputs, policy)
    return watch.largest / inputs["z"].nbytes


@pytest.mark.parametrize("edit", [None, "layer", "op"])
@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_wide_intermediates_never_exist_whole(name, edit, monkeypatch):
    build, names = WIDE_LAYERS[name]
    if edit == "op":  # so that the logits are made by plain code
        plain = primitives.attention.definition
        monkeypatch.setattr(primitives.attention, "definition", lambda *inputs: plain(*inputs))
    layer = edited(build()) if edit else build()
    tiled = largest_tensor(layer, names, replace(TILINGS["two rows"], chunk_size=4))
    assert tiled <= 2
    assert name == "outgoing" or largest_tensor(layer, names, REFERENCE) > 2


def test_autotuning_takes_the_tiles_that_were_fastest(monkeypatch):
    build, names = LAYERS["transition"]
    layer, inputs, used = randomize_(build()).double(), make_inputs(), []
    monkeypatch.setattr(autotune, "_fastest", {})
    monkeypatch.setattr(autotune, "_seconds", lambda kernel, *_: abs(kernel.tiling.size - 2000))
    tuning = ExecutionPolicy(backend="portable", autotune=True, tile_bytes=4000)
    route(layer)  # the checks run kernels too
    run_kernel = sublayers.run_kernel
    monkeypatch.setattr(
        sublayers, "run_kernel", lambda k, *rest: used.append(k.tiling.size) or run_kernel(k, *rest)
    )
    tuned = results(layer, names, inputs, tuning)
    assert used == [2000]
    torch.testing.assert_close(tuned, results(layer, names, inputs, REFERENCE))


def test_autotuning_really_times_the_kernels(monkeypatch):
    monkeypatch.setattr(autotune, "_fastest", {})
    layer, tuning = PairTransition(C_Z, 2).double(), ExecutionPolicy(autotune=True, tile_bytes=4000)
    results(layer, "z", make_inputs(), tuning)
    assert [t.size in (1000, 2000, 4000, 8000, 16000) for t in autotune._fastest.values()] == [True]


@pytest.mark.parametrize("tiling", ["one tile", "whole"])
def test_second_derivatives_are_refused_rather_than_wrong(tiling):
    z, layer = make_inputs(dtype=torch.float32)["z"].requires_grad_(), PairTransition(C_Z, 2)
    set_policy(layer, KERNELS[tiling])
    with pytest.raises(RuntimeError, match="reference"):
        torch.autograd.grad(layer(z).sum(), z, create_graph=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("name", LAYERS)
def test_the_matmul_route_for_amd_processors(name, monkeypatch):
    monkeypatch.setattr("openfold.ops.matmul.cpu_prefers_onednn", lambda: True)
    monkeypatch.setattr("openfold.ops.matmul._ONEDNN_MIN_PRODUCTS", 0)
    build, names = LAYERS[name]
    layer, inputs = randomize_(build()), make_inputs(dtype=torch.float32)
    tiled, plain = (results(layer, names, inputs, p) for p in (TILINGS["two rows"], REFERENCE))
    torch.testing.assert_close(tiled, plain, atol=1e-4, rtol=1e-4)
