"""The kernels compile for Ampere and Hopper, within the resources of those cards."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import require_module

# Cards of compute capability 8.6 and 8.9 run sm_80 code, and have the least shared memory.
SHARED_MEMORY_LIMIT = {80: 99 * 1024, 90: 227 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "precision", "dim", "length", "operands"),
    [
        (80, "bfloat16", 32, 256, "bias,mask"),
        (80, "float16", 8, 4001, "bias"),
        (80, "float32", 16, 100, "bias,mask"),
        (90, "bfloat16", 8, 384, "bias,mask"),
        (90, "float16", 16, 1, "mask"),
        (90, "tf32", 32, 256, "bias,mask"),
    ],
)
def test_kernels_compile(capability, precision, dim, length, operands):
    require_module("triton")
    settings = map(str, (capability, precision, dim, length, operands))
    command = [sys.executable, "-m", "tests.ops.triton.compile_offline", *settings]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    kernels = json.loads(subprocess.check_output(command, env=environment, text=True))

    names = ["forward", "query_gradient", "key_value_gradient"]
    assert [kernel["name"] for kernel in kernels] == names + ["bias_gradient"] * (
        "bias" in operands
    )
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY_LIMIT[capability], kernel
        assert not kernel["atomics"], kernel
        assert kernel["spilled_bytes"] <= 256, kernel
        # Tensor cores would round fp32 to TF32.
        assert kernel["tensor_cores"] == (precision != "float32"), kernel


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["80 16 21 extra", "90 bf16 32 evoformer"])
def test_the_kernels_of_whole_blocks_compile_without_spills(settings):
    require_module("triton")
    capability = int(settings.split()[0])
    command = [sys.executable, "-m", "tests.ops.triton.compile_offline", "block", *settings.split()]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    kernels = json.loads(subprocess.check_output(command, env=environment, text=True))

    pointwise = {"normalize", "normalize_backward", "combine", "combine_backward"}
    assert {kernel["name"] for kernel in kernels} > pointwise | {"bias_gradient"}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY_LIMIT[capability], kernel
        assert not kernel["atomics"] and not kernel["spilled_bytes"], kernel
