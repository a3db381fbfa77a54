"""What a GPU is asked to do, counted on fake tensors: launches, bytes moved and matmul FLOPs.

Nothing is computed and nothing is timed. Each operand counts once for each kernel, with no cache.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from openfold.benchmarks.case import PEER, Case
from openfold.benchmarks.hardware import CARDS, SHORTEST_KERNEL, Card
from openfold.benchmarks.workloads import config_for, peer_stack, training_step
from openfold.config import model_config
from openfold.execution.stacks import run_block
from openfold.losses import tiles as loss_tiles
from openfold.memory.shortcuts import FakeMeter
from openfold.memory.stand_ins import make_fake_
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.memory.trace import policy_on
from openfold.model.evoformer import EvoformerStack
from openfold.model.model import AlphaFold
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.precision import compute_precision
from openfold.ops.triton.attention import IMPLEMENTATIONS
from openfold.training.objective import Objective

_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FIRST_IS_NOT_READ = {
    *("copy_", "fill_", "zero_", "bernoulli_", "_foreach_copy_"),
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}
_LEFT_FACTOR = {"mm": 0, "bmm": 0} | dict.fromkeys(
    ["addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_"], 1
)


class Launch(NamedTuple):
    name: str
    bytes: int
    flops: int = 0


def _bytes(*trees: Any) -> int:
    """A broadcast axis counts once."""
    return sum(
        x.element_size() * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tree_leaves(trees)
        if isinstance(x, Tensor)
    )


def _launches(func: Any, args: Any, kwargs: Any, out: Any) -> list[Launch]:
    name = func.overloadpacket.__name__
    if func is torch.ops.openfold.kernel.default:
        return [Launch(f"triton {args[1]}", _bytes(args[0]), args[2])]
    written = args[0] if name.startswith("_foreach") and out is None else out
    free = func.is_view or name in _ONLY_ALLOCATE or name == "_unsafe_view"
    if free or func.namespace != "aten" or not _bytes(written):
        return []
    read = args[name in _FIRST_IS_NOT_READ :], [x for key, x in kwargs.items() if key != "out"]
    if name == "native_layer_norm_backward" and out[1] is not None:  # two kernels on CUDA
        return [Launch(name, _bytes(read, out[0])), Launch(name, _bytes(read, out[1:]))]
    flops = 2 * out.numel() * args[_LEFT_FACTOR[name]].shape[-1] if name in _LEFT_FACTOR else 0
    return [Launch(name, _bytes(read, written), flops)]


class LaunchCounter(FakeMeter):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace == "openfold" and func.overloadpacket.__name__ in IMPLEMENTATIONS:
            with self:  # its kernels, each with its own operands
                return IMPLEMENTATIONS[func.overloadpacket.__name__](*args)
        if func is torch.ops.aten._local_scalar_dense.default:  # it has no value, and any will do
            return 1.0
        out = super().run(func, args, kwargs)
        self.launches += _launches(func, args, kwargs, out)
        return out


class _SharedFakeMode(FakeTensorMode):
    def __deepcopy__(self, memo: Any) -> "_SharedFakeMode":
        return self  # The weight average copies the network. A copy would free its pointers twice.


@contextmanager
def as_on_a_gpu(network: nn.Module) -> Iterator[None]:
    """Fake CUDA tensors need a CUDA build, so fake CPU tensors take the GPU's branches."""
    pairs, loss_tiles.CPU_PAIRS = loss_tiles.CPU_PAIRS, loss_tiles.ACCELERATOR_PAIRS
    FakeTensor.is_cpu = False  # type: ignore[misc]
    try:
        with _SharedFakeMode(allow_non_fake_inputs=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Accessing the data pointer")  # as deepcopy does
            make_fake_(network)
            yield
    finally:
        del FakeTensor.is_cpu
        loss_tiles.CPU_PAIRS = pairs


def _policy(case: Case, keep: bool) -> ExecutionPolicy:
    policy = ExecutionPolicy(case.backend, "bf16", case.dropout, tile_bytes=case.tile_bytes)
    return policy_on("cuda", replace(policy, keep_intermediates=keep))


def count_block(case: Case, train: bool, recompute: bool, keep: bool = True) -> list[Launch]:
    """One Evoformer block in bf16: a recycling pass, or with `train` forward and backward."""
    settings, policy = model_config("initial_training").model.evoformer_stack, _policy(case, keep)
    settings.no_blocks = 1
    with torch.device("meta"):
        is_peer = case.implementation == PEER
        stack: Any = peer_stack(case, settings, policy) if is_peer else EvoformerStack(**settings)
    block = stack.blocks[0]
    set_policy(block, policy)
    with as_on_a_gpu(block), torch.set_grad_enabled(train):
        shapes = [
            (1, case.rows, case.residues, settings.c_m),
            (1, *[case.residues] * 2, settings.c_z),
        ]
        state = [torch.empty(s, dtype=torch.bfloat16, requires_grad=train) for s in shapes]
        masks = [torch.empty(s[:-1], dtype=torch.bfloat16 if is_peer else None) for s in shapes]
        gradients = [torch.empty_like(x) for x in state]
        with LaunchCounter() as counter:
            with compute_precision(policy, state[0].device):
                if not is_peer:
                    out = run_block(block, *state, *masks, recompute=recompute)
                elif recompute:
                    out = checkpoint(block, *state, *masks, use_reentrant=False)
                else:
                    out = block(*state, *masks, inplace_safe=not train)
            if train:
                torch.autograd.backward(out, gradients)
    return counter.launches


def count_step(case: Case) -> list[Launch]:
    """All passes, losses, metrics and backward of `initial_training`, without the optimizer."""
    config = model_config("initial_training")
    config.model.evoformer_stack.no_blocks = case.blocks
    config.data.train.max_msa_clusters = case.rows
    with torch.device("meta"):
        model = AlphaFold(config)
    set_policy(model, _policy(case, keep=True))
    with as_on_a_gpu(model):
        shape = Shape.largest(config, "train", case.residues)
        batch = synthetic_batch(config, shape, labels=True)
        with LaunchCounter() as counter:
            Objective(model, config)(batch)[0].backward()
    return counter.launches


def count_calls(case: Case, recompute: bool) -> int:
    """Calls into torch, views too, and kernels of ours in `benchmark step`, with its update."""
    config = config_for(case)
    with torch.device("meta"):
        model = AlphaFold(config)
    policy = replace(_policy(case, keep=True), precision=case.precision)
    set_policy(model, replace(policy, blocks_per_ckpt=1 if recompute else None))
    with as_on_a_gpu(model):
        step = training_step(model, config, update=True)
        batch = synthetic_batch(config, Shape.largest(config, "train", case.residues), labels=True)
        with LaunchCounter() as counter:
            step(batch)
    return counter.calls


def roofline_seconds(launches: list[Launch], card: Card, precision: str) -> float:
    flops = card.single_flops if precision == "32" else card.half_flops
    return sum(
        max(x.bytes / card.bytes_per_second, x.flops / flops, SHORTEST_KERNEL) for x in launches
    )


def totals(launches: list[Launch]) -> dict[str, Any]:
    return {
        "launches": len(launches),
        "moved_bytes": sum(x.bytes for x in launches),
        "flops": sum(x.flops for x in launches),
        "roofline_seconds": roofline_seconds(launches, CARDS["H100"], "bf16"),
    }


def gpu_counts(case: Case, with_peer: bool) -> list[dict[str, Any]]:
    found = {
        "block, forward": count_block(case, train=False, recompute=False),
        "block, nothing recomputed": count_block(case, train=True, recompute=False),
        "block, checkpointed": count_block(case, train=True, recompute=True),
        "block, checkpointed in tiles": count_block(case, train=True, recompute=True, keep=False),
    }
    if with_peer:
        peer = replace(case, implementation=PEER)
        found[f"{PEER} block, forward"] = count_block(peer, train=False, recompute=False)
        found[f"{PEER} block, nothing recomputed"] = count_block(peer, train=True, recompute=False)
        found[f"{PEER} block, checkpointed"] = count_block(peer, train=True, recompute=True)
    found[f"step of {case.blocks} blocks, nothing recomputed"] = count_step(case)
    return [{"name": name} | totals(launches) for name, launches in found.items()]
