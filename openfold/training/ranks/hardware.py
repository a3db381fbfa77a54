"""What the machine offers: the device of a rank, the best precision, the memory in use."""

import logging
import os
import resource
import sys

import torch

from openfold.errors import InputError
from openfold.training.ranks.cluster import Placement

log = logging.getLogger(__name__)

# With --gpus-per-task or --gpu-bind, SLURM shows each task its own GPU alone.
_BINDING = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURMD_TRES_BIND"}


def device_type(accelerator: str) -> str:
    """The kind of device, cpu or cuda, that a value of --accelerator means."""
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu" if accelerator == "cpu" else "cuda"


def best_precision(kind: str) -> str:
    """bf16 where the hardware computes in it; fp16 on older GPUs with tensor cores; else 32."""
    if kind == "cpu":
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return "bf16" if native else "32"
    if not torch.cuda.is_available():  # a plan for a GPU that is somewhere else
        return "bf16"
    major, _ = torch.cuda.get_device_capability()
    return "bf16" if major >= 8 else "16" if major == 7 else "32"


def claim_device(kind: str, placement: Placement) -> torch.device:
    """This rank's device, made the current one, with its share of the node's threads."""
    if placement.devices > 1 and "OMP_NUM_THREADS" not in os.environ:
        bound = placement.launcher in ("slurm", "mpi")  # these give each rank its own cores
        torch.set_num_threads(
            max(1, torch.get_num_threads() // (1 if bound else placement.devices))
        )
    if kind == "cpu":
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    own_gpu = visible == 1 and placement.launcher == "slurm" and bool(_BINDING & set(os.environ))
    if own_gpu and placement.devices > 1:
        log.warning(
            "SLURM shows each task only its own GPU (--gpus-per-task or --gpu-bind), so NCCL may "
            "fail to connect a node's GPUs, or go the slow way. Use --gpus-per-node=%d instead.",
            placement.devices,
        )
    if visible < placement.devices and not own_gpu:
        raise InputError(
            f"{placement.devices} rank(s) on this node need as many GPUs, but PyTorch "
            f"{torch.__version__} sees {visible}. Lower --devices, or pass --accelerator cpu."
        )
    device = torch.device("cuda", 0 if own_gpu else placement.local_rank)
    torch.cuda.set_device(device)
    return device


def peak_memory_bytes(device: torch.device) -> int:
    """The most that tensors have taken on a GPU, or that this process has taken of the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
