"""Loading every chain of a set once, which both audits it and fills its feature cache."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from openfold.data.parallel import parallel_map
from openfold.data.readers.lists import split_name
from openfold.data.store import ChainStore
from openfold.data.templates.placement import Cause
from openfold.errors import InputError

# A report is kept for every chain, and a chain can have hundreds of hits.
_MAX_ABSENT_PER_CHAIN = 20


@dataclass(frozen=True, slots=True)
class ChainReport:
    """`absent_templates` are the best hits' entries that are missing or unreadable."""

    name: str
    error: str | None = None
    msa_rows: int = 0
    templates: int = 0
    notes: tuple[str, ...] = ()
    rejected_hits: dict[str, int] = field(default_factory=dict)
    absent_templates: tuple[str, ...] = ()
    cache_refusal: str | None = None


def survey(store: ChainStore, workers: int, needs_cache: bool = False) -> list[ChainReport]:
    """A report for each chain of the catalog, in its order."""

    def report_entry(entry: int) -> list[ChainReport]:
        return [_report(store, index) for index in store.catalog.chains_of(entry)]

    reports: list[ChainReport] = []
    entries = range(store.catalog.num_entries)
    for group in parallel_map(
        report_entry, entries, workers, f"Loading {store.source.kind} entries"
    ):
        reports += group
        if needs_cache and (refusal := group[-1].cache_refusal):
            raise InputError(
                f"{store.source.cache_dir}: cannot fill the feature cache ({refusal}). Name "
                "another folder with --feature_cache_dir, and give training the same flag."
            )
    return reports


def _report(store: ChainStore, index: int) -> ChainReport:
    try:
        chain = store.read(index)
    except InputError as error:
        return ChainReport(store.catalog.name(index), str(error))
    rejected = chain.templates.rejected
    absent = (
        split_name(hit)[0] for hit, why in rejected if why in (Cause.MISSING, Cause.UNREADABLE)
    )
    return ChainReport(
        chain.name,
        msa_rows=len(chain.msa),
        templates=len(chain.templates),
        notes=chain.notes,
        rejected_hits=dict(Counter(cause for _, cause in rejected)),
        absent_templates=tuple(dict.fromkeys(absent))[:_MAX_ABSENT_PER_CHAIN],
        cache_refusal=store.cache.packs.refusal,
    )
