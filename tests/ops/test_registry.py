"""The primitive ops' back ends against their definitions, and the choice among them."""

import sys
from dataclasses import replace

import pytest
import torch

from openfold.cli.main import run_command
from openfold.errors import InputError
from openfold.execution.report import announce, fusable_layers
from openfold.execution.routes import forget_checks
from openfold.model.evoformer import EvoformerStack
from openfold.ops import primitives, registry
from openfold.ops.checking import TOLERANCE, Place
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.registry import backend_in_use
from openfold.ops.triton import attention as triton_core
from tests.ops.faults import spoil
from tests.support import micro_config, randomize_, require_module

CPU = torch.device("cpu")
FP32 = Place(CPU, torch.float32)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _forget_verdicts():
    def forget():
        registry.find_fault.cache_clear()
        registry._checked_backends.cache_clear()
        forget_checks()

    forget()
    yield
    forget()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    backends = registry.BACKENDS["attention"]
    monkeypatch.setitem(backends, "triton", replace(backends["triton"], device_type="cpu"))


@pytest.fixture
def interpreter():
    if not require_module("triton").knobs.runtime.interpret:
        pytest.skip("needs Triton's interpreter")


def chosen(wanted="auto", place=FP32):
    return {op: backend_in_use(op, wanted, place) for op in registry.BACKENDS}


def stack_and_inputs():
    stack = randomize_(EvoformerStack(**micro_config().model.evoformer_stack)).eval()
    return stack, (torch.randn(1, 3, 5, 16), torch.randn(1, 5, 5, 8))


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_every_portable_back_end_and_fusion_passes(dtype, caplog):
    assert set(chosen(place=Place(CPU, dtype)).values()) == {"portable"}
    layers = fusable_layers(stack_and_inputs()[0], Place(CPU, dtype))
    assert len(layers) == 11 and all(route.fusion for _, route in layers.values())
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "index", "factor", "blamed"),
    [
        ("attend", None, 1.01, "the output"),
        ("attend", None, torch.nan, "the output"),
        ("attend_with_gradients", 2, 1.01, "a gradient"),
        ("attend_with_gradients", 4, 1.01, "a gradient"),
    ],
)
def test_a_wrong_kernel_takes_no_other_op_with_it(monkeypatch, caplog, name, index, factor, blamed):
    spoil(monkeypatch, name, index, factor)
    assert chosen() == dict.fromkeys(registry.BACKENDS, "portable") | {"attention": "reference"}
    assert f"{blamed} of attention" in caplog.text
    with pytest.raises(InputError, match=f"portable back end .* {blamed} of attention"):
        chosen("portable")


def test_the_network_leaves_out_only_the_fusions_with_a_wrong_kernel(monkeypatch, caplog):
    spoil(monkeypatch, "attend", None, 2.0)
    stack, inputs = stack_and_inputs()
    announce(stack, stack.policy, CPU)
    assert "attention reference, triangle_product portable" in caplog.text
    assert "7 of 11 layers fused" in caplog.text
    found = stack(*inputs)
    set_policy(stack, ExecutionPolicy(backend="reference"))
    torch.testing.assert_close(found, stack(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_state_neither_matters_nor_changes(mode, caplog):
    stack = stack_and_inputs()[0]
    before = torch.get_rng_state(), {k: v.clone() for k, v in stack.state_dict().items()}
    with mode():
        announce(stack, stack.policy, CPU)
    assert "11 of 11 layers fused" in caplog.text and not stack.blocks[0].training
    torch.testing.assert_close(
        (torch.get_rng_state(), dict(stack.state_dict())), before, rtol=0, atol=0
    )


def test_a_missing_triton_is_named(monkeypatch, caplog, as_on_a_gpu):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert chosen()["attention"] == "portable" and "pip install triton" in caplog.text
    with pytest.raises(InputError, match="pip install triton"):
        chosen("triton")


def test_a_kernel_that_does_not_build_leaves_the_fusions_on(
    monkeypatch, caplog, interpreter, as_on_a_gpu
):
    def fail(*args, **named):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton_core, "launch", fail)
    stack = stack_and_inputs()[0]
    announce(stack, stack.policy, CPU)
    assert "C compiler" in caplog.text and "attention portable" in caplog.text
    assert "11 of 11 layers fused" in caplog.text


def attention_results(backend, q, k, v, bias, mask):
    leaves = [x.to(DEVICE).clone().requires_grad_() for x in (q, k, v, bias)]
    out = primitives.attention(*leaves, mask.to(DEVICE), policy=ExecutionPolicy(backend))
    return out, torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("backend", ["portable", pytest.param("triton", marks=pytest.mark.slow)])
def test_attention_takes_whatever_its_definition_does(backend):
    if backend == "triton":
        require_module("triton")
    q, k, v = torch.randn(3, 2, 2, 40, 8)
    distance = (torch.arange(40)[:, None] - torch.arange(40)).abs()
    window = torch.zeros(1, 40, 40).masked_fill(distance > 3, -torch.inf)
    cases = {
        "one window for all heads": (q, k, v, window, torch.ones(40)),
        "fewer keys": (q, k[:, :, :9], v[:, :, :9], torch.randn(2, 40, 9), torch.ones(2, 9)),
        "wider values": (q, k, v.repeat(1, 1, 1, 2), torch.randn(2, 40, 40), torch.ones(2, 40)),
    }
    for name, inputs in cases.items():
        found, expected = (attention_results(each, *inputs) for each in (backend, "reference"))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, msg=name)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_back_end_and_fusion_passes_on_a_gpu(dtype):
    require_module("triton")
    place = Place(torch.device("cuda", 0), dtype)
    assert chosen(place=place) == dict.fromkeys(registry.BACKENDS, "portable") | {
        "attention": "triton"
    }
    assert all(route.fusion for _, route in fusable_layers(stack_and_inputs()[0], place).values())


@pytest.mark.slow
def test_doctor_reports_each_precision_and_what_is_missing(capsys, monkeypatch, tmp_path):
    if not torch.cuda.is_available():  # where Triton would need the compiler on the path
        monkeypatch.setenv("PATH", str(tmp_path))
    assert run_command("doctor", []) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "portable 32 ok portable bf16 ok portable 16 ok triton not used" in text
    assert "fusions 32 ok fusions bf16 ok fusions 16 ok" in text
    assert torch.cuda.is_available() or "hhsearch missing: install hhsuite" in text


@pytest.mark.slow
def test_doctor_fails_on_a_wrong_kernel(capsys, monkeypatch):
    spoil(monkeypatch, "attend", None, 2.0)
    assert run_command("doctor", []) == 1
    assert "FAILED: the output of attention" in capsys.readouterr().out
