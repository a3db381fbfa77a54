"""Auditing every set of a run, and the overlap between them."""

from pathlib import Path

from ml_collections import ConfigDict

from openfold.data import audit, leaks
from openfold.data.catalog.build import build_catalog
from openfold.data.catalog.catalog import some_of
from openfold.data.sources import DataSources
from openfold.data.store import ChainStore
from openfold.data.survey import survey
from openfold.errors import InputError
from openfold.files import write_json


def check_data(
    sources: DataSources, config: ConfigDict, workers: int, *, quick: bool, output: Path | None
) -> None:
    """Prints the findings as they come. `quick` opens no alignment or template."""
    catalogs, audits = {}, {}
    for source in sources.given():
        catalog = catalogs[source.kind] = build_catalog(source, config, workers)
        store = ChainStore(source, catalog, config)
        reports = None if quick else survey(store, workers)
        audits[source.kind] = audit.audit_set(catalog, reports)
        print(*audit.describe_set(audits[source.kind]), "", sep="\n", flush=True)

    overlap, nearest = {}, {}
    if validation := catalogs.pop("validation", None):
        overlap = audit.shared_sequences(validation, list(catalogs.values()))
        title = "Validation chains whose sequence is also trained on"
        lines = audit.listing(title, [f"{name}: {some_of(same)}" for name, same in overlap.items()])
        nearest = leaks.nearest_chains(validation, list(catalogs.values()), workers)
        print("\n".join([*lines, *leaks.describe_nearest(nearest)]).strip())
    if output:
        record = {"format": audit.AUDIT_FORMAT, "sets": audits, "validation_overlap": overlap}
        write_json(output, record | {"validation_nearest": nearest})
    if empty := [kind for kind, found in audits.items() if not found["chains"]]:
        raise InputError(
            f"No chain of the {empty[0]} set can be loaded; the causes are listed above."
        )
