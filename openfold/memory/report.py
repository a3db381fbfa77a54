"""The memory plan as data, and as the text that `openfold plan` prints."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from ml_collections import ConfigDict

from openfold.memory.budget import training_shape
from openfold.memory.capacity import device_budget, format_bytes, usable_gpu_memory
from openfold.memory.layout import Footprint, Layout
from openfold.memory.plan import SIZE_STEP, Planner
from openfold.ops.policy import ExecutionPolicy
from openfold.settings.crop import crop_in_effect

FORMAT_VERSION = 1
ABSENT_GPU_BYTES = 80 * 10**9
NOT_MODELLED = [
    "the CUDA context, library workspaces and the allocator's fragmentation",
    "memory that a kernel takes and frees within one call",
    "the few operations that CUDA's autocast keeps in fp32 and the CPU's does not",
    "what --compile fuses away, CUDA graphs' pool and cuEquivariance's kernels",
    "host memory of data workers, the feature cache and an offloaded optimizer",
    "the uncropped truth of a complex, and validation on whole chains",
]
_PARTS = ("parameters", "gradients", "optimizer", "ema", "buckets", "activations")
_FIRST_GUESS = 1024
Report = dict[str, Any]


def _entry(footprint: Footprint, budget: int) -> Report:
    parts = {f"{name}_bytes": size for name, size in asdict(footprint).items()}
    return parts | {"peak_bytes": footprint.total, "fits": footprint.total <= budget}


def _heading(planner: Planner, budget: int) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "preset": planner.config.preset,
        "precision": planner.policy.precision,
        "device": planner.device_type,
        "budget_bytes": budget,
        "not_modelled": NOT_MODELLED,
    }


def training_report(planner: Planner, budget: int, as_configured: bool = False) -> Report:
    """Every level of checkpointing and, if `as_configured`, the one that the config describes."""
    shape, policies = training_shape(planner), planner.levels()
    leanest = [p for p in policies.values() if not p.offload_activations][-1]
    if as_configured:
        policies["as configured"] = planner.policy
    parts = {name: planner.footprint(policy, shape) for name, policy in policies.items()}
    halfway = (parts["none"].activations + parts["all"].activations) // 2
    parts = {"none": parts["none"], "half": replace(parts["all"], activations=halfway)} | parts
    levels = {name: _entry(footprint, budget) for name, footprint in parts.items()}
    for name, policy in policies.items():
        if policy.offload_activations:
            levels[name]["host_bytes"] = planner.trace(policy, shape).offloaded
    return _heading(planner, budget) | {
        "shape": asdict(shape),
        "cropped": crop_in_effect(planner.config, "train") is not None,
        "layout": asdict(planner.layout),
        "peak_bytes": planner.footprint(leanest, shape).total,
        "levels": levels,
        "largest_crop": {
            "with_checkpointing": planner.largest_crop(leanest, shape, budget),
            "without_checkpointing": planner.largest_crop(policies["none"], shape, budget),
        },
    }


def prediction_report(planner: Planner, budget: int, lengths: Sequence[int]) -> Report:
    """Each length in the largest tiles that fit, or the smallest. With none, the longest."""

    def entry(length: int, choices: list[ExecutionPolicy]) -> Report:
        shape = planner.shape(length)
        policy = next((p for p in choices if planner.fits(p, shape, budget)), choices[-1])
        return _entry(planner.footprint(policy, shape), budget)

    choices = planner.tile_sizes(planner.policy)
    search = {}
    if not lengths:
        longest = planner.largest_crop(choices[-1], planner.shape(_FIRST_GUESS), budget)
        search, lengths = {"longest": longest}, [longest or SIZE_STEP]
    entries = {str(length): entry(length, choices) for length in lengths}
    return _heading(planner, budget) | {
        "peak_bytes": max(found["peak_bytes"] for found in entries.values()),
        "lengths": entries,
        "sample_shards": planner.layout.sample_shards,
        **search,
    }


def plan_memory(
    config: ConfigDict,
    device_type: str,
    layout: Layout,
    budget: int | None = None,
    *,
    as_configured: bool = False,
    longest: int | None = None,
    predict: Sequence[int] = (),
    longest_prediction: bool = False,
) -> Report:
    """The plan of training or, with `predict`, of predicting chains of those lengths."""
    if budget is None and device_type == "cuda" and not torch.cuda.is_available():
        budget = usable_gpu_memory(ABSENT_GPU_BYTES)
    budget = budget or device_budget(torch.device(device_type), layout.local_ranks)
    if predict or longest_prediction:
        planner = Planner(config, device_type, Layout.of_shards(layout.sample_shards), "predict")
        return prediction_report(planner, budget, predict)
    planner = Planner(config, device_type, layout, longest=longest)
    return training_report(planner, budget, as_configured)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def _table(title: str, entries: Report, parts: Sequence[str]) -> list[str]:
    rows = [[title, *parts, "peak", "fits"]]
    for name, entry in entries.items():
        sizes = [format_bytes(entry[f"{part}_bytes"]) for part in (*parts, "peak")]
        rows.append([name, *sizes, "yes" if entry["fits"] else "no"])
    return format_table(rows)


def _training_lines(report: Report) -> list[str]:
    shape, layout, crops = report["shape"], report["layout"], report["largest_crop"]
    zero = f", ZeRO stage {layout['zero_stage']}" if layout["zero_stage"] else ""
    length = f"crop {shape['residues']}"
    if not report.get("cropped", True):
        length = f"no crop, a chain of {shape['residues']} residues (--longest)"
    holders = f"{layout['world_size']} rank(s)"
    if (shards := layout.get("sample_shards", 1)) > 1:
        holders = f"{layout['world_size'] // shards} group(s) of {shards} ranks"
    lines = [
        f"Batch of {shape['batch_size']} on each of {holders}{zero}: "
        f"{length}, {shape['clusters']} clusters, {shape['extra_rows']} extra rows, "
        f"{shape['templates']} templates.",
        "",
        *_table("checkpointing", report["levels"], _PARTS),
        "",
    ]
    for name, level in report["levels"].items():
        if "host_bytes" in level:
            lines.append(f"'{name}' also takes {format_bytes(level['host_bytes'])} on the host.")
    return [
        *lines,
        f"Largest crop that fits: {crops['with_checkpointing'] or 'none'} with checkpointing, "
        f"{crops['without_checkpointing'] or 'none'} without.",
    ]


def format_report(report: Report, more: Sequence[str] = ()) -> str:
    """`more` are lines to go after the figures."""
    device = "a GPU" if report["device"] == "cuda" else "a CPU (--accelerator gpu plans for a GPU)"
    lines = [
        f"{report['preset']} in precision {report['precision']} on {device}, with a budget of "
        f"{format_bytes(report['budget_bytes'])}."
    ]
    if "levels" in report:
        lines += _training_lines(report)
    else:
        lines += ["", *_table("residues", report["lengths"], ("parameters", "activations"))]
        if (shards := report.get("sample_shards", 1)) > 1:
            lines.append(f"The figures are for each of the {shards} ranks that hold a target.")
        if "longest" in report:
            lines.append(f"Longest prediction that fits: {report['longest'] or 'none'}.")
    return "\n".join([*lines, *more, "", "Not modelled:", *(f"- {item}" for item in NOT_MODELLED)])
