"""Where a data set's files are."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from datetime import date
from pathlib import Path
from typing import Any, Literal

Kind = Literal["train", "validation", "distillation"]


def default_cache_dir() -> Path:
    """Outside the data folders, which are often shared and read-only."""
    if named := os.environ.get("OPENFOLD_CACHE_DIR"):
        return Path(named) / "features"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "openfold/features"


def _accept_text(record: Any) -> None:
    """Let callers give paths and dates as strings."""
    for item in fields(record):
        value = getattr(record, item.name)
        if isinstance(value, str) and item.name != "kind":
            convert = date.fromisoformat if item.name.endswith("_date") else Path
            object.__setattr__(record, item.name, convert(value))


@dataclass(frozen=True)
class TemplateSource:
    """The structures that template hits name. Without a folder there are no templates.

    With `use_custom_template` every structure in the folder is aligned to the query, whatever its
    date, and hit files are not read.
    """

    template_dir: Path | None = None
    max_template_date: date | None = None
    obsolete_path: Path | None = None
    release_dates_path: Path | None = None
    use_custom_template: bool = False

    def __post_init__(self) -> None:
        _accept_text(self)


@dataclass(frozen=True)
class DataSource:
    """One set of structures with their alignments.

    Without `alignment_dir` each chain is its own MSA, and without `cache_dir` nothing is cached.
    `filter_path` lists what to keep, and `held_out_path` the entries to leave out.
    """

    kind: Kind
    structure_dir: Path
    alignment_dir: Path | None
    template_dir: Path | None = None
    max_template_date: date | None = None
    obsolete_path: Path | None = None
    release_dates_path: Path | None = None
    chain_cache_path: Path | None = None
    mmcif_cache_path: Path | None = None
    alignment_index_path: Path | None = None
    structure_index_path: Path | None = None
    filter_path: Path | None = None
    cluster_path: Path | None = None
    duplicates_path: Path | None = None
    cache_dir: Path | None = None
    held_out_path: Path | None = None

    def __post_init__(self) -> None:
        _accept_text(self)

    @property
    def templates(self) -> TemplateSource:
        return TemplateSource(
            self.template_dir, self.max_template_date, self.obsolete_path, self.release_dates_path
        )


@dataclass(frozen=True)
class DataSources:
    """The sets that a command line names."""

    train: DataSource
    validation: DataSource | None = None
    distillation: DataSource | None = None

    def given(self) -> list[DataSource]:
        return [source for source in (self.train, self.validation, self.distillation) if source]
