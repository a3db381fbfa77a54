"""How the network runs: back end, precision, tile size and recomputation."""

from dataclasses import dataclass

import torch
from ml_collections import ConfigDict
from torch import nn

from openfold.allowed import AUTO
from openfold.settings.legacy import say_once

COMPUTE_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
LEAN_TILE_BYTES = 16 << 20
_SWITCHES = (
    "cuda_graphs",
    "use_cuequivariance_attention",
    "use_cuequivariance_multiplicative_update",
)


@dataclass(frozen=True)
class ExecutionPolicy:
    """Choices that change time and memory. Apart from precision and dropout, not the result."""

    backend: str = "auto"
    precision: str = "32"
    dropout: bool = True
    # Rows in a tile. None derives them from `tile_bytes`.
    chunk_size: int | None = None
    # Size of a tile's widest intermediate. None follows the hardware (`ops.tiling.tile_bytes`).
    tile_bytes: int | None = None
    blocks_per_ckpt: int | None = None
    checkpointed_share: float = 1.0
    offload_activations: bool = False
    compile: bool = False
    autotune: bool = False
    # On a CPU, run a batch's samples at their own sizes. False keeps the padding, as a GPU does.
    skip_padding: bool = True
    # For the memory plan: on fake tensors, stop after two tiles. The rest repeat the second's peak.
    first_tiles_only: bool = False
    # Fused sublayers run whole and keep all but the attention's logits for backward.
    keep_intermediates: bool = False
    cuda_graphs: bool = False
    use_cuequivariance_attention: bool = False
    use_cuequivariance_multiplicative_update: bool = False

    @property
    def compute_dtype(self) -> torch.dtype:
        return COMPUTE_DTYPES[self.precision]

    @classmethod
    def from_config(cls, settings: ConfigDict) -> "ExecutionPolicy":
        """Build the policy from `config.globals`."""
        if settings.offload_inference:
            say_once("globals.offload_inference selects small tiles; nothing needs offloading.")
        return cls(
            backend=_backend_from(settings),
            precision="32" if settings.precision == AUTO else settings.precision,
            dropout=settings.dropout,
            chunk_size=settings.chunk_size,
            tile_bytes=LEAN_TILE_BYTES if settings.offload_inference else None,
            blocks_per_ckpt=1 if settings.blocks_per_ckpt == AUTO else settings.blocks_per_ckpt,
            checkpointed_share=settings.checkpointed_share,
            offload_activations=settings.offload_activations,
            compile=settings.compile,
            autotune=settings.autotune,
            keep_intermediates=settings.get("keep_intermediates") is True,
            **{name: settings.get(name, False) for name in _SWITCHES},
        )


def _backend_from(settings: ConfigDict) -> str:
    nearest_backend = {
        "use_lma": "portable",
        "use_flash": "auto",
        "use_deepspeed_evo_attention": "auto",
    }
    for switch, backend in nearest_backend.items():
        if settings[switch]:
            if settings.backend != "auto":
                backend = settings.backend
            meaning = " (Triton on a GPU, else portable)" if backend == "auto" else ""
            say_once(f"globals.{switch} maps to the {backend!r} back end{meaning}.")
            return backend
    return settings.backend


class PolicyModule(nn.Module):
    """A module that follows an execution policy."""

    policy: ExecutionPolicy = ExecutionPolicy()


def policy_of(model: nn.Module) -> ExecutionPolicy:
    """That of its outermost module that has one."""
    owners = (module for module in model.modules() if isinstance(module, PolicyModule))
    return next(owners, PolicyModule).policy


def set_policy(model: nn.Module, policy: ExecutionPolicy) -> None:
    for module in model.modules():
        if isinstance(module, PolicyModule):
            module.policy = policy
