"""The parts of the full check, their verdicts, and the report."""

import logging
import os
import statistics
import tempfile
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from openfold.benchmarks import doctor, worker
from openfold.benchmarks.case import Case
from openfold.benchmarks.checkup.processes import Findings, Part, run_parts
from openfold.benchmarks.checkup.speed import measure_speed
from openfold.files import PathLike, write_json
from openfold.memory.capacity import format_bytes
from openfold.memory.report import format_table
from openfold.ops.policy import COMPUTE_DTYPES
from openfold.training import example_data, plan_run, train
from openfold.training.planning import example
from openfold.training.ranks.hardware import best_precision, device_type

FORMAT_VERSION = 1
STEPS = 50
# Residues and MSA rows. On a GPU they are those of `initial_training`.
SIZES = {"cuda": (256, 128), "cpu": (64, 32)}
_LOSS_TOLERANCE, _PLAN_TOLERANCE = 0.05, 0.1
_SHARE_FOR_TRAINING = 0.65  # of the time. It is there that Triton compiles its kernels.


def _train(device: str, precision: str, steps: int, folder: Path) -> Findings:
    logging.disable(logging.WARNING)  # the verdict counts the skipped steps
    source = replace(example_data().train, cache_dir=folder / "cache")
    settings = {"globals.precision": precision, "data.data_module.data_loaders.num_workers": 0}
    options: dict[str, Any] = {"max_steps": steps, "seed": 0, "log_every_n_steps": 1}
    # Without the example's recipe, whose high rate soon makes rounding grow into another curve.
    plan = plan_run(
        source, folder / precision, preset=example.PRESET, settings=example.SETTINGS | settings,
        accelerator=device, devices=1, **options,
    )  # fmt: skip
    rows = train(plan).metrics
    return {"losses": {row["step"]: row["train/loss"] for row in rows if "train/loss" in row}}


def _check_kernels(device: str, precision: str) -> Findings:
    faults = doctor.faults_in(torch.zeros((), device=device).device, precision)
    first = next((f"{name}: {fault}" for name, fault in faults.items() if fault), None)
    return {"checked": list(faults)} | ({"fault": first} if first else {})


def _check_plan(case: Case) -> Findings:
    planned, real = worker.planned_and_real(case)
    found: Findings = {"planned_bytes": planned, "peak_bytes": real}
    found["summary"] = f"{format_bytes(planned)} planned, {format_bytes(real)} taken"
    if abs(planned / real - 1) > _PLAN_TOLERANCE:
        found["fault"] = f"the plan is off by {planned / real - 1:+.0%}: {found['summary']}"
    return found


def judge_training(found: Findings, exact: Findings, steps: int) -> Findings:
    """The mean loss of the last fifth of the steps, against fp32's in the same steps."""
    if "fault" in found:
        return found
    losses, truth = found["losses"], exact.get("losses", {})
    late = [step for step in losses if step > 0.8 * steps and step in truth]
    if len(losses) < 0.75 * steps:
        return found | {"fault": f"{steps - len(losses)} of {steps} steps were not finite"}
    if not late:
        return found | {"fault": "there is no fp32 run to compare it with"}
    mean, expected = (statistics.fmean(each[step] for step in late) for each in (losses, truth))
    summary = f"loss {mean:.2f} at the end, {mean / expected - 1:+.1%} from fp32's"
    summary += f"; {steps - len(losses)} steps skipped"
    is_close = abs(mean / expected - 1) <= _LOSS_TOLERANCE
    return found | {"summary" if is_close else "fault": summary}


def _show(found: dict[str, Findings]) -> None:
    for name, each in found.items():
        state = f"FAILED: {each['fault']}" if "fault" in each else "ok"
        details = "" if "fault" in each else each.get("summary", ", ".join(each.get("checked", ())))
        print(f"  {name:<28}{state}  {details}".rstrip(), flush=True)


def _as_flags(settings: dict[str, Any]) -> str:
    return " ".join(f"--set globals.{key}={str(value).lower()}" for key, value in settings.items())


def _show_speed(speed: Findings, case: Case) -> None:
    print(f"\nForward and backward at {case.rows} x {case.residues} in precision {case.precision}")
    table = [["op", "settings", "ms", "error"]]
    for row in speed["rows"]:
        way = " ".join(x if isinstance(x, str) else k for k, x in row["settings"].items() if x)
        if "fault" in row:
            table.append([row["op"], way, "FAILED", ""])
        else:
            table.append([row["op"], way, f"{row['seconds'] * 1e3:.2f}", f"{row['error']:.1e}"])
    print(*format_table(table), sep="\n")
    for row in speed["rows"]:
        if "fault" in row:
            print(f"FAILED: {row['op']} with {_as_flags(row['settings'])}: {row['fault']}")
    print(f"\nFastest here, where the memory allows: {_as_flags(speed['fastest'])}")


def examine_fully(json_path: PathLike, minutes: float) -> bool:
    """Print the findings and write them to a file. Say whether all is sound."""
    began, device = time.monotonic(), device_type("auto")
    cores, precision = torch.get_num_threads(), best_precision(device)
    case = Case("step", *SIZES[device], 2, precision, device, cores)
    report = {"format_version": FORMAT_VERSION, **doctor.machine(), "case": asdict(case)}
    write_json(json_path, report)  # so that a path that cannot be written is refused at once
    print(doctor.versions())
    print(f"Checking {device}; this takes up to {minutes:g} minutes.\n", flush=True)

    with tempfile.TemporaryDirectory(prefix="openfold_doctor_") as folder:
        parts: dict[str, Part] = {}
        for each in COMPUTE_DTYPES:
            parts[f"training in {each}"] = partial(_train, device, each, STEPS, Path(folder))
        parts |= {f"kernels in {p}": partial(_check_kernels, device, p) for p in COMPUTE_DTYPES}
        deadline = began + 60 * minutes * _SHARE_FOR_TRAINING
        found = run_parts(parts, min(cores, len(parts)), max(1, cores // len(parts)), deadline)
    exact = found["training in 32"]
    found |= {k: judge_training(x, exact, STEPS) for k, x in found.items() if "training" in k}
    _show(found)

    # One after the other, or they would take each other's time and memory.
    alone = {
        "speed": partial(measure_speed, case),
        "memory plan, in tiles": partial(_check_plan, case),
        "memory plan, all kept": partial(_check_plan, replace(case, keep_intermediates=True)),
    }
    measured = run_parts(alone, 1, cores, began + 60 * minutes)
    speed = measured["speed"]
    _show({name: each for name, each in measured.items() if "rows" not in each})
    if "rows" in speed:
        _show_speed(speed, case)

    found |= measured
    is_sound = not any("fault" in each for each in (*found.values(), *speed.get("rows", ())))
    seconds = round(time.monotonic() - began)
    write_json(json_path, report | {"sound": is_sound, "seconds": seconds, "parts": found})
    print(f"\n{'All is sound' if is_sound else 'Something FAILED'}, after {seconds} s.")
    print(f"Attach {os.fspath(json_path)} to a report.")
    return is_sound
