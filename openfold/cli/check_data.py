"""Audit a data set before a job is queued."""

from __future__ import annotations

import argparse
from pathlib import Path

from openfold.cli.data_options import add_data_tool_arguments, sources_from
from openfold.cli.options import config_from
from openfold.errors import InputError
from openfold.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_data_tool_arguments(parser, "audit")
    group.add_argument("--quick", action="store_true", help="open no alignment or template")
    group.add_argument("--output", type=Path, metavar="PATH", help="write every finding as JSON")


def run(args: argparse.Namespace) -> int:
    from openfold.data import audit
    from openfold.data.catalog.build import build_catalog
    from openfold.data.catalog.catalog import some_of
    from openfold.data.store import ChainStore
    from openfold.data.survey import survey

    config = config_from(args, train=True)
    catalogs, audits = {}, {}
    for source in sources_from(args).given():
        catalog = catalogs[source.kind] = build_catalog(source, config, args.workers)
        store = ChainStore(source, catalog, config)
        reports = None if args.quick else survey(store, args.workers)
        audits[source.kind] = audit.audit_set(catalog, reports)
        print(*audit.describe_set(audits[source.kind]), "", sep="\n", flush=True)

    overlap = {}
    if validation := catalogs.pop("validation", None):
        overlap = audit.shared_sequences(validation, list(catalogs.values()))
        title = "Validation chains whose sequence is also trained on"
        lines = audit.listing(title, [f"{name}: {some_of(same)}" for name, same in overlap.items()])
        print("\n".join(lines).strip() or f"{title}: 0")
    if args.output:
        record = {"format": audit.AUDIT_FORMAT, "sets": audits, "validation_overlap": overlap}
        write_json(args.output, record)
    if empty := [kind for kind, found in audits.items() if not found["chains"]]:
        raise InputError(
            f"No chain of the {empty[0]} set can be loaded; the causes are listed above."
        )
    return 0
