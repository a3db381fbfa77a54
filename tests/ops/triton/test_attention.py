"""The kernels against plain attention: on a GPU if there is one, else in Triton's interpreter.

The interpreter computes bf16 wrongly, so that precision is tested on a GPU only.
"""

import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from openfold.errors import InputError
from openfold.ops.triton.attention import attention_backward, attention_forward
from tests.support import require_module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def triton():
    require_module("triton")


def make_inputs(batch=1, rows=2, heads=2, length=20, dim=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)
    shape = (batch, rows, heads, length, dim)
    q, k, v, d_out = (torch.randn(shape, generator=generator) for _ in range(4))
    bias = torch.randn(batch, 1, heads, length, length, generator=generator)
    mask = torch.rand(batch, rows, length, generator=generator) > 0.3
    mask[..., -1] = True
    floats = {"d_out": d_out, "q": q * dim**-0.5, "k": k, "v": v, "bias": bias}
    return {name: x.to(DEVICE, dtype) for name, x in floats.items()} | {"mask": mask.to(DEVICE)}


def run_kernels(d_out, q, k, v, bias, mask):
    out, saved = attention_forward(q, k, v, bias, mask)
    return out, *attention_backward(d_out, q, k, v, bias, mask, out, saved)


def run_plain(d_out, q, k, v, bias, mask):
    q, k, v = (x.double().requires_grad_() for x in (q, k, v))
    logits = q @ k.mT
    if bias is not None:
        bias = bias.double().requires_grad_()
        logits = logits + bias
    if mask is not None:
        logits = logits.masked_fill(~mask[:, :, None, None, :], -torch.inf)
    out = logits.softmax(-1) @ v
    out.backward(d_out.double())
    return out.detach(), q.grad, k.grad, v.grad, None if bias is None else bias.grad


def assert_same(results, expected, dtype=torch.float32):
    for name, got, wanted in zip(("out", "q", "k", "v", "bias"), results, expected, strict=True):
        if wanted is None:
            assert got is None
            continue
        assert got.shape == wanted.shape
        assert got.dtype == (torch.float32 if name == "bias" else dtype)
        assert (got - wanted).abs().max() <= TOLERANCE[dtype] * max(1, wanted.abs().max()), name


def assert_matches_plain(inputs):
    assert_same(run_kernels(**inputs), run_plain(**inputs), inputs["q"].dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_outputs_and_gradients(triton, dtype):
    assert_matches_plain(make_inputs(dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("dim", "length"), [(8, 67), (16, 64), (32, 65), (32, 1), (8, 5), (4, 17), (24, 33), (64, 33)]
)
def test_head_sizes_and_lengths(triton, dim, length, dtype):
    assert_matches_plain(make_inputs(heads=1, length=length, dim=dim, dtype=dtype))


@pytest.mark.slow
def test_batches_and_uneven_groups_of_rows(triton):
    assert_matches_plain(make_inputs(batch=2, rows=9, heads=2, length=7, dim=8))


@pytest.mark.parametrize("absent", [("bias",), ("mask",), ("bias", "mask")])
def test_bias_and_mask_are_optional(triton, absent):
    assert_matches_plain(make_inputs(heads=1) | dict.fromkeys(absent))


def test_strided_inputs(triton):
    """Column attention on a fused projection, with the bias of the ending node."""
    inputs = make_inputs()
    fused = torch.stack([inputs[name].permute(0, 3, 1, 2, 4) for name in "qkv"], dim=3)
    inputs.update(zip("qkv", fused.permute(3, 0, 2, 4, 1, 5), strict=True))
    inputs["bias"] = inputs["bias"].transpose(2, 4).contiguous().transpose(2, 4)
    inputs["mask"] = inputs["mask"].mT.contiguous().mT
    inputs["d_out"] = inputs["d_out"].mT.contiguous().mT
    assert_matches_plain(inputs)


def test_a_whole_block_of_masked_keys_and_large_logits(triton):
    inputs = make_inputs(rows=1, heads=1, length=40)
    inputs["mask"][..., :35] = False
    inputs["bias"][..., :35] = 1e4
    inputs["bias"][..., 35:] -= 100
    assert_matches_plain(inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_without_keys_gives_zeros_and_leaves_the_others_alone(triton, dtype):
    inputs = make_inputs(heads=1, dtype=dtype)
    inputs["mask"][:, 1] = False
    results = run_kernels(**inputs)
    for result in results[:4]:
        assert result[:, 1].count_nonzero() == 0
    first_row = {name: x[:, :1] for name, x in inputs.items()}
    assert_same([x[:, :1] for x in results], run_plain(**first_row), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [1, 3], ids=["rows", "positions"])
def test_offsets_past_32_bits(triton, axis):
    """Each stride fits 32 bits and its multiples do not. The gaps are never touched."""
    inputs = make_inputs(rows=3, heads=1, length=3, dtype=torch.float16)
    strides = [0, 16, 0, 16, 1]
    strides[axis] = 2**30 + 64
    spread = torch.empty_strided((1, 3, 1, 3, 16), strides, dtype=torch.float16, device=DEVICE)
    inputs["k"] = inputs["v"] = inputs["q"] = spread.copy_(inputs["q"])
    assert_matches_plain(inputs)


@pytest.mark.slow
def test_compiles_without_a_graph_break(triton):
    inputs = make_inputs()
    compiled = torch.compile(run_kernels, backend="aot_eager", fullgraph=True)
    assert_same(compiled(**inputs), run_plain(**inputs))


def test_fake_tensors_get_the_layout_of_real_ones(triton):
    inputs = make_inputs(heads=2, rows=1)
    with FakeTensorMode() as mode:
        fakes = run_kernels(**{name: mode.from_tensor(x) for name, x in inputs.items()})
    for fake, real in zip(fakes, run_kernels(**inputs), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


@pytest.mark.parametrize("name", ["k", "v", "bias", "mask"])
def test_wrong_shapes_are_refused(name):
    inputs = make_inputs()
    inputs[name] = inputs[name][..., :-1]
    with pytest.raises(ValueError, match=f"{name} has shape"):
        run_kernels(**inputs)


def test_too_wide_a_head_is_refused():
    with pytest.raises(InputError, match="portable"):
        run_kernels(**make_inputs(dim=256))


@pytest.mark.slow
def test_importing_does_not_load_triton():
    code = (
        "import sys, openfold.ops.selfcheck, openfold.model.model; print('triton' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize("dim", [8, 16, 32])
@pytest.mark.parametrize("length", [255, 256])
def test_training_sizes_on_a_gpu(triton, length, dim, dtype):
    inputs = make_inputs(batch=2, rows=64, heads=4, length=length, dim=dim, dtype=dtype)
    assert_matches_plain(inputs)
    assert all(map(torch.equal, run_kernels(**inputs), run_kernels(**inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "heads", "length"), [(10240, 8, 16), (2, 1, 4000)])
def test_large_grids_on_a_gpu(triton, rows, heads, length):
    assert_matches_plain(make_inputs(rows=rows, heads=heads, length=length, dtype=torch.float16))
