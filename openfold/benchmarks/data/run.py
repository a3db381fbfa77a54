"""Generates the inputs, and takes each measurement in a process of its own."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from openfold.benchmarks.data import inputs
from openfold.benchmarks.lifetime import killed_with_parent
from openfold.errors import InputError
from openfold.training.ranks.signals import handling

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def run_data_benchmark(scale: float = 1.0) -> dict[str, dict[str, Any]]:
    """The figures by topic. A `scale` below 1 shrinks the large inputs and the repeats.

    At full scale this takes 3 GB and 190,000 files in the temporary folder (`TMPDIR`).
    """
    if sys.platform != "linux":
        raise InputError("The data benchmark reads memory use from /proc, so it needs Linux.")

    def scaled(size: float, least: int) -> int:
        return max(least, round(size * scale))

    with (
        handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number)),  # to clean up
        tempfile.TemporaryDirectory(prefix="openfold-benchmark-") as folder,
    ):
        root = Path(folder)
        typical, query = root / "typical", inputs.random_query(200)
        alignments = inputs.write_entry(typical, query)
        inputs.write_a3m(alignments / "bfd_hits.a3m", query, 1500)
        inputs.write_stockholm(alignments / "mgnify_hits.sto", query, 1501)
        inputs.write_templates(typical / "templates", alignments / "pdb70_hits.hhr", query, 20)
        figures = {
            "cached_sample": _probe("cached_sample", typical, scaled(100, 5)),
            "uncached_reading": _probe("reading", typical, scaled(7, 1)),
            "workers": _probe("worker_scaling", typical, scaled(600, 16)),
        }
        for name, size in (("deep_a3m", 0), ("huge_a3m", scaled(2e9, 0))):
            long_query = inputs.random_query(300)
            path = inputs.write_entry(root / name, long_query) / "bfd_hits.a3m"
            inputs.write_a3m(path, long_query, scaled(100_000, 100), at_least_bytes=size)
            figures[name] = _probe("deep_msa", root / name, 1)
            path.unlink()
        inputs.write_large_set(root / "large", typical, query, scaled(634_000, 10))
        figures["large_index"] = _probe("large_index", root / "large", scaled(300, 4))
        figures["training_tiny"] = _training_wait(typical, root / "run", scaled(40, 1))
    return figures


def _python(*arguments: object, environment: dict[str, str]) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        preexec_fn=killed_with_parent(),
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def _probe(name: str, root: Path, repeats: int) -> dict[str, Any]:
    module = "openfold.benchmarks.data.probes"
    return json.loads(
        _python(module, name, root, repeats, environment=_ONE_THREAD).splitlines()[-1]
    )


def _training_wait(data: Path, run: Path, steps: int) -> dict[str, Any]:
    """The trainer's own figure, at its default threads and workers, in three equal stretches."""
    folders = data / "mmcif", data / "alignments", data / "templates", run
    options = "--config_preset", "tiny", "--max_steps", 3 * steps, "--log_every_n_steps", steps
    cache = {"OPENFOLD_CACHE_DIR": str(run.parent / "run_cache")}
    _python("openfold", "train", *folders, "2021-01-01", *options, environment=cache)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    shares = [row["train/data_wait_share"] for row in rows if "train/data_wait_share" in row]
    return {
        "steps": 3 * steps,
        "data_wait_share_first_third": shares[0],  # starts the workers and fills the cache
        "data_wait_share_after": statistics.mean(shares[1:]),
    }
