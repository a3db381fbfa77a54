"""What works on this machine, and what to install for the rest."""

import importlib.metadata
import platform
import shutil
from collections.abc import Iterator
from typing import Any

import torch

from openfold import __version__
from openfold.config import model_config
from openfold.execution.report import fusable_layers
from openfold.memory.capacity import device_budget, format_bytes
from openfold.model.model import AlphaFold
from openfold.ops import registry, steps
from openfold.ops.checking import Place
from openfold.ops.policy import COMPUTE_DTYPES
from openfold.training.ranks.hardware import best_precision

_PACKAGES = {
    "deepspeed": "sharded training",
    "triton": "fused kernels on GPUs",
    "cuequivariance-torch": "NVIDIA's triangle kernels",
    "openmm": "relaxation",
    "pdbfixer": "relaxation",
    "tensorboard": "--tensorboard",
    "wandb": "--wandb",
    "pyhmmer": "jackhmmer and hmmsearch",
}
_PROGRAMS = {"hhblits": "hhsuite", "hhsearch": "hhsuite", "mmseqs": "mmseqs2"}


def _devices() -> dict[str, torch.device]:
    """One device of each kind, by name."""
    devices = {f"CPU with {torch.backends.cpu.get_cpu_capability()}": torch.device("cpu")}
    for index in range(torch.cuda.device_count()):
        devices.setdefault(torch.cuda.get_device_name(index), torch.device("cuda", index))
    return devices


def _first_fault(backend: str, place: Place) -> str | None:
    ops = (op for op, backends in registry.BACKENDS.items() if backend in backends)
    faults = [registry.find_fault(op, backend, place) for op in ops]
    if backend == "triton":
        faults += [steps.find_fault(step, place) for step in steps.Steps._fields]
    return next(filter(None, faults), None)


def _fusions(model: AlphaFold, place: Place) -> tuple[str, bool]:
    """Their state, and whether one fails here. An edited layer is no fault of the machine."""
    routes = [route for _, route in fusable_layers(model, place).values()]
    reasons = list(dict.fromkeys(route.reason for route in routes if route.reason))
    faults = [reason for reason in reasons if reason.startswith(str(place))]
    if faults:
        return f"FAILED: {faults[0]}", True
    return "ok" + "".join(f"; some are off, as {reason}" for reason in reasons[:1]), False


def _one_block_model() -> AlphaFold:
    config = model_config("initial_training")
    config.globals.backend, config.model.evoformer_stack.no_blocks = "auto", 1
    with torch.device("meta"):
        return AlphaFold(config)


def faults_in(device: torch.device, precision: str) -> dict[str, str | None]:
    """For each back end that can run on a device, and for the fusions, what is wrong."""
    place = Place(device, COMPUTE_DTYPES[precision])
    faults = {name: _first_fault(name, place) for name in registry.backends_on("attention", device)}
    state, fails = _fusions(_one_block_model(), place)
    return faults | {"fusions": state.removeprefix("FAILED: ") if fails else None}


def _check_device(name: str, device: torch.device) -> bool:
    """Print the state of each back end and of the fusions in each precision."""
    default, failed = best_precision(device.type), set()
    budget = format_bytes(device_budget(device))
    print(f"\n{device}: {name}; memory budget {budget}; default precision {default}")
    for backend, kind in reversed(registry.BACKENDS["attention"].items()):
        missing = kind.lacks(device)
        if missing or kind.device_type not in (None, device.type):
            print(f"  {backend:<14}not used: {missing or 'it needs a CUDA device'}")
            continue
        for precision, dtype in COMPUTE_DTYPES.items():
            fault = _first_fault(backend, Place(device, dtype))
            state = f"FAILED: {fault}" if fault else "ok"
            print(f"  {backend:<9}{precision:<5}{state}", flush=True)
            failed |= {precision} if fault else set()
    model = _one_block_model()
    for precision, dtype in COMPUTE_DTYPES.items():
        state, fails = _fusions(model, Place(device, dtype))
        print(f"  {'fusions':<9}{precision:<5}{state}", flush=True)
        failed |= {precision} if fails else set()
    return not failed & {"32", default}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package_lines() -> Iterator[str]:
    for name, purpose in _PACKAGES.items():
        yield f"  {name:<22}{_version(name) or f'missing: pip install {name}'} (for {purpose})"


def _program_lines() -> Iterator[str]:
    for name, package in _PROGRAMS.items():
        yield f"  {name:<22}{shutil.which(name) or f'missing: install {package}'}"


def versions() -> str:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    torch_version = f"torch {torch.__version__} ({cuda})"
    return f"OpenFold {__version__}, Python {platform.python_version()}, {torch_version}"


def machine() -> dict[str, Any]:
    packages = {name: _version(name) for name in _PACKAGES}
    return {"versions": versions(), "devices": list(_devices()), "packages": packages}


def examine() -> bool:
    """Print the findings, and say whether every device is sound."""
    print(versions())
    if torch.version.cuda and not torch.cuda.is_available():
        print("torch sees no GPU: check the driver (nvidia-smi) and CUDA_VISIBLE_DEVICES.")
    sound = [_check_device(name, device) for name, device in _devices().items()]
    print("\nPackages", *_package_lines(), "\nSearch programs", *_program_lines(), sep="\n")
    return all(sound)
