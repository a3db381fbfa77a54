"""Which true sequences are relatives, and so no independent evidence in a comparison."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from openfold.data.catalog.catalog import some_of
from openfold.data.catalog.clusters import Clusters
from openfold.data.catalog.layouts import Structures, filed_id
from openfold.data.catalog.scan import scan_structures
from openfold.data.identity import cluster_sequences, join_clusters
from openfold.inference.evaluation.scoring import CHAINS, Score
from openfold.reports.text import one_line

logger = logging.getLogger(__name__)


def clusters_by_identity(scores: Iterable[Score]) -> dict[str, int]:
    """The cluster of each true sequence."""
    sequences = sorted({sequence for score in scores for sequence in score.sequences})
    return dict(zip(sequences, cluster_sequences(sequences).tolist(), strict=True))


class ClusterFile:
    """A cluster file as training reads it, for the true structures in `structures`."""

    def __init__(self, path: Path, structures: Path, cache_dir: Path | None = None) -> None:
        self.path, self._cache_dir = path, cache_dir
        self._structures = Structures(structures)
        self._clusters = Clusters(path, set(self._structures.table.names()))

    def clusters_of(self, scores: Sequence[Score]) -> dict[str, int]:
        """The cluster of each true sequence. One that the file lacks joins its homologues."""
        chains = [score for score in scores if score.level == CHAINS]
        sequences = sorted({min(score.sequences) for score in chains})
        rows = {sequence: row for row, sequence in enumerate(sequences)}
        firsts: dict[int, int] = {}
        links = []
        for score, number in zip(chains, self._numbers(chains), strict=True):
            if number is not None:
                row = rows[min(score.sequences)]
                links.append((row, firsts.setdefault(number, row)))
        if unlisted := set(rows.values()) - {row for row, _ in links}:
            names = sorted({str(s.item) for s in chains if rows[min(s.sequences)] in unlisted})
            logger.warning(
                "%s lacks %d of the scored chains, which are clustered by sequence: %s",
                *(self.path, len(names), one_line(some_of(names))),
            )
            found = cluster_sequences(sequences)
            for cluster in set(found[list(unlisted)]):
                first, *others = np.flatnonzero(found == cluster).tolist()
                links += [(first, other) for other in others]
        return dict(zip(rows, join_clusters(np.arange(len(rows)), links).tolist(), strict=True))

    def _numbers(self, chains: Sequence[Score]) -> list[int | None]:
        is_filed = self._structures.table.rows
        ids = [filed_id(s.target, is_filed) or filed_id(str(s.item), is_filed) for s in chains]
        infos, _ = scan_structures(self._structures, sorted({*filter(None, ids)}), self._cache_dir)
        return [
            self._clusters.number_of(entry, score.chains, infos[entry])
            if entry and entry in infos
            else None
            for entry, score in zip(ids, chains, strict=True)
        ]
