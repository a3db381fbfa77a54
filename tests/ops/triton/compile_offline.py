"""Compiles the kernels for a GPU that is not there, and prints what they need, as JSON.

It calls the public functions, so Triton specialises the very arguments that a launch would pass.
Run it in a process of its own: Triton chooses between compiler and interpreter at import.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from openfold.ops.triton.attention import attention_backward, attention_forward


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    compiled = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only
    return compiled


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(capability, precision, dim, length, operands):
    compiled = compile_instead_of_launching(int(capability))
    if precision == "tf32":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    length = int(length)
    q = torch.empty(1, 8, length, 4, int(dim), dtype=dtype).transpose(2, 3)
    bias = torch.empty(1, 1, 4, length, length, dtype=dtype) if "bias" in operands else None
    mask = torch.empty(1, 8, length, dtype=torch.bool) if "mask" in operands else None
    out, saved = attention_forward(q, q, q, bias, mask)
    attention_backward(out, q, q, q, bias, mask, out, saved)
    print(json.dumps([describe(kernel) for kernel in compiled]))


if __name__ == "__main__":
    main(*sys.argv[1:])
