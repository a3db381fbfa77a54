"""Clusters of sequences: a chain joins every homologue above an identity (single linkage)."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from openfold.data.homology.exhaustive import Targets
from openfold.data.homology.measure import Likeness, compare, standard_letters
from openfold.data.homology.mmseqs import clustered_pairs
from openfold.data.homology.seeds import likely_pairs
from openfold.data.parallel import parallel_map

MAX_IDENTITY = 0.3

Clusters = Int64[np.ndarray, " items"]

_SITE = r"(?:.{0,12}?(?:LVPRGSH?|ENLYFQ[GS]?|LEVLFQGP|DDDDK|IEGRH?))?"
_TAGS = re.compile(rf"^.{{0,25}}?H{{5,}}{_SITE}|(?:ENLYFQ.{{0,8}}|(?:KL)?A*LE)?H{{5,}}.{{0,10}}$")
_MOST_EXHAUSTIVE_RESIDUES = 200_000
_ROUNDS = 4
_PAIRS_PER_WORKER = 500


def cluster_sequences(
    sequences: Sequence[str],
    max_identity: float = MAX_IDENTITY,
    *,
    workers: int = 1,
    mmseqs: str | None = None,
) -> Clusters:
    """A cluster number for each sequence, from 0 in order of appearance.

    A match that chance or a His tag explains links nothing. Up to 200,000 residues every pair is
    aligned. Beyond that only those are that share a word, or that the program `mmseqs` proposes, so
    a remote link can be missed.
    """
    places: dict[str, int] = {}
    rows = [places.setdefault(_without_tags(text), len(places)) for text in sequences]
    if not (distinct := list(places)):
        return np.zeros(0, np.int64)
    proposed = likely_pairs(distinct)
    if mmseqs:
        proposed = np.vstack([proposed, clustered_pairs(mmseqs, distinct, max_identity, workers)])
    clusters = _link_proposed(distinct, proposed, max_identity, workers)
    if sum(map(len, distinct)) <= _MOST_EXHAUSTIVE_RESIDUES:
        clusters = _link_the_rest(distinct, clusters, max_identity, workers)
    return clusters[rows]


def is_homology(first: str, second: str, likeness: Likeness, searched_residues: int) -> bool:
    """Whether the likeness of two sequences is owed neither to chance nor to their His tags."""
    if not likeness.is_significant(searched_residues):
        return False
    bare = _without_tags(first), _without_tags(second)
    return bare == (first, second) or compare(*bare).is_significant(searched_residues)


def join_clusters(clusters: Clusters, pairs: Sequence[Sequence[int]] | np.ndarray) -> Clusters:
    """The clusters once the two items of each pair share one."""
    ends = clusters[np.array(pairs, np.int64).reshape(-1, 2).T]
    links = coo_array((np.ones(len(pairs), bool), tuple(ends)), shape=(clusters.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][clusters].astype(np.int64)


def _without_tags(sequence: str) -> str:
    """Without a His tag at either end, and the linker and cleavage site that come with it."""
    sequence = standard_letters(sequence)
    return (_TAGS.sub("", sequence) or sequence) if "HHHHH" in sequence else sequence


def _link_proposed(
    sequences: list[str], waiting: np.ndarray, max_identity: float, workers: int
) -> Clusters:
    """Aligns no more of the pairs than could each join two clusters."""
    residues = sum(map(len, sequences))

    def is_link(pair: list[int]) -> bool:
        likeness = compare(sequences[pair[0]], sequences[pair[1]])
        return likeness.identity > max_identity and likeness.is_significant(residues)

    clusters = np.arange(len(sequences))
    for _ in range(_ROUNDS):
        waiting = waiting[clusters[waiting[:, 0]] != clusters[waiting[:, 1]]]
        chosen = _spanning_forest(np.sort(clusters[waiting], axis=1), len(sequences))
        pairs = waiting[chosen]
        busy = min(workers, 1 + len(pairs) // _PAIRS_PER_WORKER)
        holds = list(parallel_map(is_link, pairs.tolist(), busy, "Clustering"))
        clusters = join_clusters(clusters, pairs[np.array(holds, bool)])
        waiting = np.delete(waiting, chosen, axis=0)
    return clusters


def _spanning_forest(edges: np.ndarray, nodes: int) -> np.ndarray:
    """The fewest edges that connect what all of them do, preferring the first."""
    firsts = np.unique(edges[:, 0] * nodes + edges[:, 1], return_index=True)[1]
    graph = coo_array((firsts + 1.0, tuple(edges[firsts].T.astype(np.int32))), shape=(nodes, nodes))
    return minimum_spanning_tree(graph).data.astype(np.int64) - 1


def _link_the_rest(
    sequences: list[str], clusters: Clusters, max_identity: float, workers: int
) -> Clusters:
    targets = Targets(sequences)

    def links_of(query: int) -> list[tuple[int, int]]:
        hits = targets.above(sequences[query], max_identity, clusters > clusters[query])
        return [(query, n) for n, hit in hits.items() if hit.is_significant(targets.residues)]

    found = targets.for_each(links_of, sequences, workers)
    return join_clusters(clusters, [link for links in found for link in links])
