"""Where a run came from: its starting weights, and the code, libraries and data of its jobs."""

import importlib.metadata
import logging
import platform
import subprocess
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import openfold
from openfold.files import write_json
from openfold.settings.baseline import listed
from openfold.training.storage.checkpoints import Checkpoint
from openfold.training.storage.writing import needed

log = logging.getLogger(__name__)

ORIGIN, RUN_ID = "origin", "run_id"
ORIGIN_FORMAT = 1
# None for a run from scratch. Missing if the run began under a release that did not record it.
INIT_WEIGHTS = "init_weights"
_LIBRARIES = (
    *("torch", "pytorch-lightning", "deepspeed", "triton", "cuequivariance-torch"),
    *("numpy", "scipy", "gemmi", "biopython", "safetensors"),
)


def describe_origin(
    checkpoint: Checkpoint | None, weights: Mapping[str, str] | None, data: Mapping[str, str]
) -> dict[str, Any]:
    """`jobs` gains an item whenever a resume comes with other code, libraries or data."""
    origin: dict[str, Any] = {RUN_ID: uuid.uuid4().hex, "jobs": []}
    origin |= checkpoint.state.get(ORIGIN, {}) if checkpoint else {INIT_WEIGHTS: weights}
    job = {"code": _own_code(), "libraries": _libraries(), "data": dict(data)}
    if jobs := origin["jobs"]:
        if all(jobs[-1].get(part) == value for part, value in job.items()):
            return origin
        before, now = (each["code"] | each["libraries"] for each in (jobs[-1], job))
        if changes := {k: (before.get(k), v) for k, v in now.items() if before.get(k) != v}:
            log.warning("The code or its libraries differ from the last job's:%s", listed(changes))
    return origin | {"jobs": [*jobs, {"from_step": checkpoint.step if checkpoint else 0} | job]}


def write_origin(run_dir: Path, origin: Mapping[str, Any]) -> None:
    with needed(path := run_dir / "origin.json"):
        write_json(path, {"openfold_format": ORIGIN_FORMAT, **origin})


@cache
def _own_code() -> dict[str, Any]:
    return {"version": openfold.__version__} | _checkout(Path(openfold.__file__).parent)


def _checkout(package: Path) -> dict[str, Any]:
    """Both are None without git, and for a copy that is installed inside someone's repository."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(package), *words]
        done = subprocess.run(command, check=True, capture_output=True, timeout=60)
        return done.stdout.decode(errors="replace").strip()

    try:
        git("ls-files", "--error-unmatch", "__init__.py")
        # A new file counts only inside the package: beside it lie runs and data.
        edits = git("status", "--porcelain", "--untracked-files=no")
        edits += git("ls-files", "--others", "--exclude-standard", "*.py")
        return {"commit": git("rev-parse", "HEAD"), "edited": bool(edits)}
    except (OSError, subprocess.SubprocessError):
        return {"commit": None, "edited": None}


@cache
def _libraries() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
