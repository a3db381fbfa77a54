import logging
import sys

import pytest
import torch

from openfold.cli.main import run_command
from openfold.errors import InputError
from openfold.model.evoformer import EvoformerStack
from openfold.ops import backends, selfcheck
from openfold.ops.selfcheck import find_fault, resolve_backend
from openfold.ops.tiled import attention_core
from openfold.ops.triton import attention as triton_core
from tests.support import micro_config, randomize_, require_module

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _forget_verdicts(monkeypatch):
    monkeypatch.setattr(backends, "_resolved", {})
    for cached in (find_fault, resolve_backend):
        cached.cache_clear()
    yield
    for cached in (find_fault, resolve_backend):
        cached.cache_clear()


@pytest.fixture
def interpreter():
    if not require_module("triton").knobs.runtime.interpret:
        pytest.skip("needs Triton's interpreter")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(selfcheck, "candidates", lambda device_type: ("triton", "portable"))


def spoil(monkeypatch, name, index, factor):
    """Make one result of a function of the portable attention wrong."""
    right = getattr(attention_core, name)

    def wrong(*args):
        results = right(*args)
        if index is None:
            return results * factor
        filled = [*args[-2], args[-1]][index]  # out, d_q, d_k, d_v, d_bias
        return None if filled is None else filled.mul_(factor)

    monkeypatch.setattr(attention_core, name, wrong)


@pytest.mark.parametrize("dtype", list(selfcheck.TOLERANCE))
def test_the_portable_back_end_passes(dtype, caplog):
    assert resolve_backend("auto", CPU, dtype) == "portable"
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
def test_a_wrong_kernel_is_caught(monkeypatch, caplog, name, index, factor, blamed):
    spoil(monkeypatch, name, index, factor)
    with caplog.at_level(logging.WARNING):
        assert resolve_backend("auto", CPU, torch.float32) == "reference"
    assert f"{blamed} of attention" in caplog.text
    with pytest.raises(InputError, match=f"portable back end .* {blamed} of attention"):
        resolve_backend("portable", CPU, torch.float32)


def test_the_network_does_not_use_a_wrong_kernel(monkeypatch):
    stack = randomize_(EvoformerStack(**micro_config().model.evoformer_stack)).eval()
    inputs = torch.randn(1, 3, 5, 16), torch.randn(1, 5, 5, 8)
    expected = stack(*inputs)
    spoil(monkeypatch, "attend", None, 2.0)
    find_fault.cache_clear()
    resolve_backend.cache_clear()
    torch.testing.assert_close(stack(*inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_state_neither_matters_nor_changes(mode):
    before = torch.get_rng_state()
    with mode():
        assert find_fault("portable", CPU, torch.float32) is None
    assert torch.equal(before, torch.get_rng_state())


def test_a_missing_triton_is_named(monkeypatch, caplog, as_on_a_gpu):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert resolve_backend("auto", CPU, torch.float32) == "portable"
    assert "pip install triton" in caplog.text
    with pytest.raises(InputError, match="pip install triton"):
        resolve_backend("triton", CPU, torch.float32)


def test_triton_is_refused_on_a_cpu(monkeypatch):
    monkeypatch.setattr(require_module("triton").knobs.runtime, "interpret", False)
    with pytest.raises(InputError, match="needs a CUDA device"):
        resolve_backend("triton", CPU, torch.float32)


@pytest.mark.parametrize(
    ("error", "reason"),
    [(RuntimeError("Failed to find C compiler"), "C compiler"), (OSError(), "OSError")],
)
def test_a_kernel_that_does_not_build_gives_a_reason(
    monkeypatch, caplog, interpreter, as_on_a_gpu, error, reason
):
    def fail(*args):
        raise error

    monkeypatch.setattr(triton_core, "_launch", fail)
    assert resolve_backend("auto", CPU, torch.float32) == "portable"
    assert reason in caplog.text


@pytest.mark.slow
def test_triton_is_chosen_when_it_is_right(interpreter, as_on_a_gpu):
    assert resolve_backend("auto", CPU, torch.float16) == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_back_end_passes_on_a_gpu(dtype):
    require_module("triton")
    for backend in selfcheck.candidates("cuda"):
        assert find_fault(backend, torch.device("cuda", 0), dtype) is None


def test_doctor_reports_each_precision_and_what_is_missing(capsys, monkeypatch, tmp_path):
    if not torch.cuda.is_available():  # where Triton would need the compiler on the path
        monkeypatch.setenv("PATH", str(tmp_path))
    assert run_command("doctor", []) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "portable 32 ok portable bf16 ok portable 16 ok triton not used" in text
    assert torch.cuda.is_available() or "hhsearch missing: install hhsuite" in text


def test_doctor_fails_on_a_wrong_kernel(capsys, monkeypatch):
    spoil(monkeypatch, "attend", None, 2.0)
    assert run_command("doctor", []) == 1
    assert "FAILED: the output of attention" in capsys.readouterr().out
