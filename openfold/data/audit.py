"""What `check_data.py` finds, as a JSON record and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from openfold.data.catalog.catalog import Catalog, Drop, set_title, some_of
from openfold.data.survey import ChainReport

AUDIT_FORMAT = 1
_LISTED = 50
_BY_CHOICE = (Drop.FILTER, Drop.HELD_OUT)
_BAR_WIDTH = 40
_BIN_EDGES = {
    "length": ("Length (residues)", (0, 32, 64, 128, 256, 384, 512, 1024)),
    "msa_rows": ("MSA depth (rows)", (1, 2, 10, 30, 100, 1000, 5000)),
    "resolution": ("Resolution (Å; 0 is none)", (0, 0.1, 1.5, 2, 2.5, 3, 4)),
}


def audit_set(catalog: Catalog, reports: list[ChainReport] | None) -> dict[str, Any]:
    """Without `reports`, only what the catalog knows."""
    chains = {
        catalog.name(i): {
            "length": int(catalog.lengths[i]),
            "resolution": round(float(catalog.resolutions[i]), 3),
            "cluster_size": int(catalog.cluster_sizes[i]),
        }
        for i in range(len(catalog))
    }
    dropped = {name: cause for cause, names in catalog.drops.items() for name in names}
    rejected: Counter[str] = Counter()
    mismatches = {}
    absent: set[str] = set()
    for report in reports or ():
        if report.error:
            dropped[report.name] = report.error
            del chains[report.name]
            continue
        chains[report.name] |= {"msa_rows": report.msa_rows, "templates": report.templates}
        if report.notes:
            mismatches[report.name] = "; ".join(report.notes)
        rejected.update(report.rejected_hits)
        absent.update(report.absent_templates)
    return {
        "kind": catalog.kind,
        "chains": chains,
        "dropped": dropped,
        "unreadable_structures": catalog.errors,
        "notes": catalog.notes,
        "mismatches": mismatches,
        "rejected_hits": dict(rejected.most_common()),
        "missing_templates": sorted(absent),
    }


def shared_sequences(validation: Catalog, others: Sequence[Catalog]) -> dict[str, list[str]]:
    """For each validation chain whose sequence is also trained on, the chains that have it."""
    twins: dict[str, list[str]] = {validation.sequence(i): [] for i in range(len(validation))}
    for catalog in others:
        for i in np.flatnonzero(np.isin(catalog.lengths, validation.lengths)).tolist():
            twins.get(catalog.sequence(i), []).append(catalog.name(i))
    found = {validation.name(i): twins[validation.sequence(i)] for i in range(len(validation))}
    return {name: names for name, names in found.items() if names}


def describe_set(audit: dict[str, Any]) -> list[str]:
    chains = list(audit["chains"].values())
    lines = [f"{set_title(audit['kind'])}: {len(chains):,} chain(s) are usable"]
    lines += [f"  {some_of(list(audit['chains']), _LISTED)}"] if chains else []
    lines += [f"  {note}" for note in audit["notes"]]
    causes = Counter(audit["dropped"].values())
    lines += [f"  left out {causes[cause]:,}, {cause}" for cause in _BY_CHOICE if causes[cause]]
    faults = [f"{k}: {v}" for k, v in audit["dropped"].items() if v not in _BY_CHOICE]
    lines += listing("Dropped chains", faults)
    lines += listing("Unreadable structures", audit["unreadable_structures"])
    lines += listing(
        "Used despite a mismatch", [f"{k}: {v}" for k, v in audit["mismatches"].items()]
    )
    if chains and "templates" in chains[0]:
        lines += ["", f"Chains with templates: {sum(c['templates'] > 0 for c in chains):,}"]
        lines += [f"  {n:,} hit(s) rejected: {why}" for why, n in audit["rejected_hits"].items()]
        if missing := audit["missing_templates"]:
            lines.append(f"  {len(missing):,} missing or unreadable: {some_of(missing, 10)}")
    for key, (title, edges) in _BIN_EDGES.items():
        if chains and key in chains[0]:
            lines += ["", title, *histogram([chain[key] for chain in chains], edges)]
    return lines


def listing(title: str, items: list[str]) -> list[str]:
    if not items:
        return []
    lines = ["", f"{title}: {len(items):,}", *(f"  {item}" for item in items[:_LISTED])]
    return lines + ["  ... (--output lists them all)"] * (len(items) > _LISTED)


def histogram(values: Sequence[float], edges: Sequence[float]) -> list[str]:
    counts = np.histogram(values, [*edges, np.inf])[0]
    labels = [f"{low} to <{high}" for low, high in pairwise(edges)] + [f"{edges[-1]} and over"]
    bars = np.ceil(counts * _BAR_WIDTH / max(counts.max(), 1)).astype(int)
    return [
        f"  {label:>14} {count:>8,} {'#' * bar}".rstrip()
        for label, count, bar in zip(labels, counts, bars, strict=True)
    ]
