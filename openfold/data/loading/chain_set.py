"""A set of structures as the loaders see it: chains for a monomer model, entries for multimer."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from openfold.data.catalog.build import build_catalog
from openfold.data.records import ChainData
from openfold.data.sources import DataSource
from openfold.data.store import ChainStore
from openfold.errors import InputError


class ChainSet:
    """Items with their `lengths` and sampling `weights` (supplement 1.2.5)."""

    def __init__(self, source: DataSource, config: ConfigDict):
        self.source = source
        self.catalog = catalog = build_catalog(source, config)
        self.store = ChainStore(source, catalog, config)
        self.name: Callable[[int], str]
        self._multimer = config.globals.is_multimer
        folders = [folder for folder in (source.structure_dir, source.alignment_dir) if folder]
        if config.data.common.use_templates and source.template_dir is not None:
            folders.append(source.template_dir)
        self._folders = [folder for folder in folders if not _why_unusable(folder)]
        per_cluster = 1 / catalog.cluster_sizes
        if self._multimer:
            # Each chain of a complex is one chance to draw it.
            firsts = catalog.entry_starts[:-1]
            self.name = catalog.entry_name
            self.lengths = np.add.reduceat(catalog.lengths, firsts)
            self.weights = np.add.reduceat(per_cluster, firsts)
        else:
            self.name = catalog.name
            self.lengths = catalog.lengths
            self.weights = per_cluster * np.clip(catalog.lengths, 256, 512) / 512

    def __len__(self) -> int:
        return len(self.lengths)

    def load(self, item: int) -> list[ChainData]:
        return self.store.load_entry(item) if self._multimer else [self.store.load(item)]

    def check_folders(self) -> None:
        """A folder that went away would pass for bad chains, or for hits without a structure."""
        for folder in self._folders:
            if cause := _why_unusable(folder):
                raise InputError(
                    f"{folder}, a folder of the {self.source.kind} set, can no longer be read: "
                    f"{cause}."
                )


def _why_unusable(folder: Path) -> str | None:
    try:
        with os.scandir(folder) as entries:
            return None if next(entries, None) else "it is empty"  # as a lost mount is
    except OSError as error:
        return error.strerror
