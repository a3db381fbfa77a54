"""`openfold split`: from a folder of structures to the lists that training takes."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from dataclasses import asdict
from datetime import date
from pathlib import Path

from openfold.config import default_config
from openfold.data.catalog.build import build_catalog
from openfold.data.catalog.catalog import Catalog, describe_drops, some_of, unread_notes
from openfold.data.catalog.clusters import BY_CHAIN
from openfold.data.catalog.layouts import filed_id, unpack_names
from openfold.data.readers.names import as_line, escape_name, file_stem
from openfold.data.search.programs import find_program
from openfold.data.sources import DataSource
from openfold.data.splitting.choice import Entry, Rule, Split, split_entries
from openfold.errors import InputError
from openfold.files import atomic_write, write_json

SPLIT_FORMAT = 1
TRAIN_LIST, VAL_LIST, CLUSTER_FILE, RECORD = "train.txt", "val.txt", "clusters.txt", "split.json"
MMSEQS_FROM = 100_000


def split_set(
    source: DataSource,
    rule: Rule,
    folder: Path,
    workers: int = 1,
    *,
    mmseqs: str = "auto",
    overwrite: bool = False,
) -> Split:
    """Writes the files and prints what they hold. `mmseqs` is a program, `auto` or `none`."""
    _check_folder(folder, overwrite)
    program = None if mmseqs in ("auto", "none") else find_program(mmseqs, "--mmseqs", "mmseqs2")
    catalog = build_catalog(source, default_config(), workers)
    entries = _entries(catalog)
    distinct = len({sequence for entry in entries for sequence in entry.sequences})
    if mmseqs == "auto" and distinct >= MMSEQS_FROM:
        program = shutil.which("mmseqs")
    print(f"{len(entries):,} structure(s), {len(catalog):,} chain(s), {distinct:,} sequence(s)")
    for line in describe_drops(catalog.drops, catalog.errors, unread_notes(catalog.structures)):
        print(line)
    print(f"Clustering {'with MMseqs2' if program else 'in process'}", flush=True)

    split = split_entries(entries, rule, workers, program)
    names = [_file_name(catalog, entry) for entry in range(len(entries))]
    _check_folder(folder, overwrite)
    _write(folder, catalog, split, names)
    record = {
        "format_version": SPLIT_FORMAT,
        "structures": os.path.abspath(source.structure_dir),
        "rule": asdict(rule) | {"val_after": rule.val_after and str(rule.val_after)},
        "mmseqs": program,
        "chance_matches": [names[entry] for entry in split.chance_matches],
        "unused": [names[entry] for entry in split.unused],
        "dropped": catalog.drops,
    }
    write_json(folder / RECORD, record)
    print(*_describe(split, rule, entries, names), sep="\n")
    return split


def _check_folder(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; the lists need a folder.")
    names = (TRAIN_LIST, VAL_LIST, CLUSTER_FILE, RECORD)
    if not overwrite and (present := [name for name in names if os.path.lexists(folder / name)]):
        raise InputError(
            f"{folder} has {', '.join(present)} already, which a run may depend on. Name another "
            "folder, or add --overwrite."
        )


def _entries(catalog: Catalog) -> list[Entry]:
    return [
        Entry(
            [catalog.sequence(index) for index in catalog.chains_of(entry)],
            date.fromisoformat(released) if released else None,
        )
        for entry, released in enumerate(unpack_names(catalog.release_dates))
    ]


def _file_name(catalog: Catalog, entry: int) -> str:
    """In a list, a file's name means that file alone, whereas an id may also be a chain's."""
    entry_id = catalog.entry_name(entry)
    blob = catalog.structures.find(entry_id)
    if blob and filed_id(file_stem(blob.name) or "", catalog.structures.table.rows) == entry_id:
        return blob.name
    return f"{entry_id}.pdb"


def _write(folder: Path, catalog: Catalog, split: Split, names: list[str]) -> None:
    members = defaultdict(list)
    for entry, clusters in enumerate(split.clusters):
        for index, cluster in zip(catalog.chains_of(entry), clusters, strict=True):
            members[cluster].append(escape_name(catalog.name(index)))
    contents = {
        CLUSTER_FILE: [BY_CHAIN, *map(" ".join, sorted(members.values(), key=len, reverse=True))],
        TRAIN_LIST: [as_line(names[entry]) for entry in split.train],
        VAL_LIST: [as_line(names[entry]) for entry in split.validation],
    }
    # An interruption must not leave one split's training list beside another's validation list.
    for name in (RECORD, VAL_LIST):
        (folder / name).unlink(missing_ok=True)
    for name, lines in contents.items():
        with atomic_write(folder / name) as stream:
            stream.writelines(f"{line}\n" for line in lines)


def _describe(split: Split, rule: Rule, entries: list[Entry], names: list[str]) -> list[str]:
    def size(chosen: list[int]) -> str:
        clusters = [cluster for entry in chosen for cluster in split.clusters[entry]]
        counts = f"{len(chosen):,} structure(s), {len(clusters):,} chain(s)"
        return f"{counts} in {len(set(clusters)):,} cluster(s)"

    def some(chosen: list[int]) -> str:
        return some_of([as_line(names[entry]) for entry in chosen])

    lines = ["", f"Training:   {size(split.train)}", f"Validation: {size(split.validation)}"]
    limit = f"{rule.max_identity * 100:g}% identity"
    if len(split.validation) != split.wanted and (rule.val_size or not rule.val_after):
        lines.append(f"  {split.wanted:,} were wanted; the candidates allow no closer number.")
    if split.chance_matches:
        lines += [
            f"Left out:   {len(split.chance_matches):,} that pass {limit} to validation by chance: "
            + some(split.chance_matches),
            "  Short chains do. --allow_chance_matches trains on them.",
        ]
    if split.unused:
        lines.append(
            f"Left out:   {len(split.unused):,} too new for training, and too like it or beyond "
            f"--val_size: {some(split.unused)}"
        )
    if rule.val_after and (undated := sum(entries[n].released is None for n in split.train)):
        lines.append(f"{undated:,} structure(s) without a release date are in training.")
    if rule.date_only:
        return [*lines, "Identity was not limited; `openfold check-data` lists the homologues."]
    kind = "homologue in training" if rule.allow_chance_matches else "training chain"
    return [*lines, f"No validation chain has a {kind} above {limit}."]
