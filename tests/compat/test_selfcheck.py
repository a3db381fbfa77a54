"""`openfold.ops.selfcheck`, which checked all of a back end at once."""

import logging
import sys

import pytest
import torch
from openfold.ops.selfcheck import find_fault, resolve_backend

from openfold.errors import InputError
from openfold.ops import backends, selfcheck
from openfold.ops.triton import attention as triton_core
from tests.ops.faults import spoil
from tests.support import require_module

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
    def fail(*args, **named):
        raise error

    monkeypatch.setattr(triton_core, "launch", fail)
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
