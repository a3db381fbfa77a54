"""A set of structures as the loaders see it: chains for a monomer model, entries for multimer."""

from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from openfold.data.catalog.build import build_catalog
from openfold.data.records import ChainData
from openfold.data.sources import DataSource
from openfold.data.store import ChainStore


class ChainSet:
    """Items with their `lengths` and sampling `weights` (supplement 1.2.5)."""

    def __init__(self, source: DataSource, config: ConfigDict):
        self.source = source
        self.catalog = catalog = build_catalog(source, config)
        self.store = ChainStore(source, catalog, config)
        self.name: Callable[[int], str]
        self._multimer = config.globals.is_multimer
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
