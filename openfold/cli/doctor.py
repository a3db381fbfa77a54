"""`openfold doctor`: what works on this machine, and what to install for the rest."""

import argparse
import importlib.metadata
import platform
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from openfold import __version__

if TYPE_CHECKING:
    import torch

_PACKAGES = {
    "deepspeed": "sharded training",
    "triton": "fused attention on GPUs",
    "openmm": "relaxation",
    "pdbfixer": "relaxation",
    "tensorboard": "--tensorboard",
    "wandb": "--wandb",
    "pyhmmer": "jackhmmer and hmmsearch",
}
_PROGRAMS = {"hhblits": "hhsuite", "hhsearch": "hhsuite", "mmseqs": "mmseqs2"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each back end's outputs and gradients are compared with the reference on each kind of "
        "device. The status is 1 if one that is installed fails in the device's default precision "
        "or in fp32."
    )


def _devices() -> dict[str, "torch.device"]:
    """One device of each kind, by name."""
    import torch

    devices = {f"CPU with {torch.backends.cpu.get_cpu_capability()}": torch.device("cpu")}
    for index in range(torch.cuda.device_count()):
        devices.setdefault(torch.cuda.get_device_name(index), torch.device("cuda", index))
    return devices


def _check_device(name: str, device: "torch.device") -> bool:
    """Print each back end's state in each precision, and say whether the device is sound."""
    from openfold.memory.capacity import device_budget, format_bytes
    from openfold.ops.policy import COMPUTE_DTYPES
    from openfold.ops.selfcheck import candidates, find_fault, missing_piece
    from openfold.training.hardware import best_precision

    default, sound = best_precision(device.type), True
    budget = format_bytes(device_budget(device))
    print(f"\n{device}: {name}; memory budget {budget}; default precision {default}")
    for backend in ("portable", "triton"):
        missing = missing_piece(backend, device)
        if missing or backend not in candidates(device.type):
            print(f"  {backend:<14}not used: {missing or 'it needs a CUDA device'}")
            continue
        for precision, dtype in COMPUTE_DTYPES.items():
            fault = find_fault(backend, device, dtype)
            print(
                f"  {backend:<9}{precision:<5}{f'FAILED: {fault}' if fault else 'ok'}", flush=True
            )
            sound &= not (fault and precision in ("32", default))
    return sound


def _package_lines() -> Iterator[str]:
    for name, purpose in _PACKAGES.items():
        try:
            state = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            state = f"missing: pip install {name}"
        yield f"  {name:<14}{state} (for {purpose})"


def _program_lines() -> Iterator[str]:
    for name, package in _PROGRAMS.items():
        yield f"  {name:<14}{shutil.which(name) or f'missing: install {package}'}"


def run(args: argparse.Namespace) -> int:
    import torch

    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    versions = f"Python {platform.python_version()}, torch {torch.__version__} ({cuda})"
    print(f"OpenFold {__version__}, {versions}")
    if torch.version.cuda and not torch.cuda.is_available():
        print("torch sees no GPU: check the driver (nvidia-smi) and CUDA_VISIBLE_DEVICES.")
    sound = [_check_device(name, device) for name, device in _devices().items()]
    print("\nPackages", *_package_lines(), "\nSearch programs", *_program_lines(), sep="\n")
    return 0 if all(sound) else 1
