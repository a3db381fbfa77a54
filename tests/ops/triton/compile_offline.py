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

from openfold.config import model_config
from openfold.execution import routes
from openfold.model.evoformer import EvoformerStack, ExtraMSAStack
from openfold.ops import registry, steps
from openfold.ops.policy import ExecutionPolicy, set_policy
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


def whole_block(capability, precision, length, name):
    """Every variant that the forward and backward pass of a stack's block launches."""
    compiled = compile_instead_of_launching(int(capability))
    steps._checked_steps = lambda wanted, place: steps.Steps._fields * (wanted == "triton")
    registry._checked_backends = lambda op, wanted, place: ("portable",)
    routes.find_fault = lambda *arguments: None  # nothing runs, so no check could pass
    config, length = model_config("initial_training").model, int(length)
    policy = ExecutionPolicy("triton", precision, keep_intermediates=True)
    kind, settings = {
        "evoformer": (EvoformerStack, config.evoformer_stack),
        "extra": (ExtraMSAStack, config.extra_msa.extra_msa_stack),
    }[name]
    stack = kind(**settings.to_dict() | {"no_blocks": 1})
    set_policy(stack, policy)
    m, z = torch.zeros(1, 16, length, settings.c_m), torch.zeros(1, length, length, 128)
    sum(x.sum() for x in stack.update(m, z.requires_grad_(), None, None)).backward()
    print(json.dumps([describe(kernel) for kernel in {id(k): k for k in compiled}.values()]))


if __name__ == "__main__":
    whole_block(*sys.argv[2:]) if sys.argv[1] == "block" else main(*sys.argv[1:])
