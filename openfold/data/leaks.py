"""How near each validation chain is to the chains that train."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from openfold.data.audit import listing
from openfold.data.catalog.catalog import Catalog
from openfold.data.homology.exhaustive import Targets
from openfold.data.homology.measure import standard_letters
from openfold.data.identity import MAX_IDENTITY, is_homology

Neighbours = dict[str, Any]


def nearest_chains(
    validation: Catalog, others: Sequence[Catalog], workers: int
) -> dict[str, Neighbours]:
    """By validation chain, its `nearest` trained chain and its nearest `homologue` above 30%.

    The two differ where a short chain matches by chance, which must not hide the homologue.
    """
    trained: dict[str, str] = {}
    for catalog in others:
        for index in range(len(catalog)):
            trained.setdefault(standard_letters(catalog.sequence(index)), catalog.name(index))
    sequences, targets = list(trained), Targets(list(trained))
    texts = [standard_letters(validation.sequence(index)) for index in range(len(validation))]
    queries = list(dict.fromkeys(texts))

    def neighbours(index: int) -> Neighbours:
        query = queries[index]
        hits = targets.nearest_and_above(query, MAX_IDENTITY)
        ranked = sorted(hits, key=lambda n: (-hits[n].identity, -hits[n].score, n))
        homologues = (
            n
            for n in ranked
            if hits[n].identity > MAX_IDENTITY
            and is_homology(query, sequences[n], hits[n], targets.residues)
        )

        def described(n: int) -> dict[str, Any]:
            identity, length = round(hits[n].identity, 4), hits[n].shorter
            return {"chain": trained[sequences[n]], "identity": identity, "length": length}

        return {
            "nearest": described(ranked[0]),
            "homologue": next(map(described, homologues), None),
        }

    found = dict(zip(queries, targets.for_each(neighbours, queries, workers), strict=True))
    return {validation.name(index): found[text] for index, text in enumerate(texts)}


def describe_nearest(found: dict[str, Neighbours]) -> list[str]:
    """The worst leak first."""

    def concern(name: str) -> tuple[float, float]:
        homologue, nearest = found[name]["homologue"], found[name]["nearest"]
        return homologue["identity"] if homologue else 0, nearest["identity"]

    rows = [f"{name}: {_row(**found[name])}" for name in sorted(found, key=concern, reverse=True)]
    above = sum(row["nearest"]["identity"] > MAX_IDENTITY for row in found.values())
    leaks = sum(row["homologue"] is not None for row in found.values())
    verdict = f"Validation chains with a training chain above {MAX_IDENTITY:.0%} identity: "
    verdict += f"{above:,} of {len(found):,}"
    if above > leaks:
        verdict += f" ({above - leaks:,} of them as chance explains in short chains)"
    advice = ["Their scores will be too good. `openfold split` makes a set without them."]
    title = "Nearest training chain of each validation chain"
    return [*listing(title, rows), "", verdict, *advice * bool(leaks)]


def _row(nearest: dict[str, Any], homologue: dict[str, Any] | None) -> str:
    def text(match: dict[str, Any]) -> str:
        return f"{match['chain']}, {match['identity']:.1%} of {match['length']} residues"

    if nearest == homologue or nearest["identity"] <= MAX_IDENTITY:
        return text(nearest)
    return f"{text(nearest)}, which chance explains" + (
        f"; homologue {text(homologue)}" if homologue else ""
    )
