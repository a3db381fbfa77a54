"""OpenProteinSet's alignments and the structures that go with them, whole or by chain."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from openfold.data.download import layout
from openfold.data.download.items import Item, Request, Unpacking
from openfold.data.download.listing import Listed, list_bucket
from openfold.data.download.transfer import RemoteFile
from openfold.data.download.unpack import unpack_structures
from openfold.data.readers.hits import read_hhr
from openfold.data.readers.lists import each_name
from openfold.data.readers.names import standard_name
from openfold.errors import InputError
from openfold.files import read_bytes

logger = logging.getLogger(__name__)

SOURCE = "openproteinset"
TEMPLATES_PER_CHAIN = 20  # Training draws its templates from this many of the best hits.
MAX_LIST_BYTES = 16 << 20  # Every chain of the PDB takes under half of this.
_PDB_NAME = re.compile(r"([0-9][A-Za-z0-9]{3})(?:_([A-Za-z0-9]{1,8}))?")


def pdb_name(text: str) -> str | None:
    """`1ABC_a` as `1abc_a`, and `1ABC` as `1abc`; None if it is neither a chain nor an entry."""
    match = _PDB_NAME.fullmatch(text)
    return match and match[1].lower() + text[4:]


def pdb_names(texts: Iterable[str], path: Path) -> list[str]:
    """The distinct chains and entries among the names of a list, however they are spelt."""
    names = set()
    for text in texts:
        if (name := pdb_name(standard_name(text))) is None:
            raise InputError(f"{path}: {text[:40]!r} is not a PDB chain (1abc_A) or entry (1abc).")
        names.add(name)
    return sorted(names)


def read_chain_list(path: Path) -> list[str]:
    read_bytes(path, MAX_LIST_BYTES)  # Lists in general have a higher limit.
    if not (names := pdb_names(each_name(path), path)):
        raise InputError(f"{path}: lists no names")
    return names


def structures(request: Request) -> list[Item]:
    table = request.file("wwpdb", "data/status/obsolete.dat", layout.OBSOLETE)
    obsolete = Item((table,), is_extra=True)
    if request.chains:
        entries = sorted({name[:4] for name in request.chains})
        return [obsolete, *(Item((structure_file(request, entry),)) for entry in entries)]
    name = layout.STRUCTURE_ARCHIVE
    archive = request.file(SOURCE, name, f"{layout.WORK}/{name}")
    unpacking = Unpacking(unpack_structures, request.root / layout.STRUCTURES, 238 / 43)
    return [obsolete, Item((archive,), unpacking)]


def structure_file(request: Request, entry: str, folder: str = layout.STRUCTURES) -> RemoteFile:
    """The snapshot comes first: its sequences are the ones that were aligned."""
    path = f"data/structures/divided/mmCIF/{entry[1:3]}/{entry}.cif.gz"
    urls = request.mirrors.urls("pdb_snapshot", path) + request.mirrors.urls("wwpdb", path)
    return RemoteFile(urls, request.root / folder / f"{entry}.cif.gz")


def alignments(request: Request) -> list[Item]:
    if not request.chains:
        files = (file for file in _list_all(request, "pdb/") if len(file.parts) > 2)
        return [
            Item((request.file(SOURCE, layout.DUPLICATES, layout.DUPLICATES),)),
            *(_item(request, file, f"{layout.ALIGNMENTS}/{file.parts[1]}") for file in files),
        ]
    chains = _expand_entries(request, request.chains)
    items, missing = chain_alignments(request, chains, layout.ALIGNMENTS)
    if missing:
        raise InputError(
            f"OpenProteinSet has no alignments for {', '.join(missing)}. It holds the PDB's "
            "protein chains up to December 2021, by author chain id, which is case-sensitive."
        )
    return items


def chain_alignments(
    request: Request, chains: Sequence[str], folder: str
) -> tuple[list[Item], list[str]]:
    """The alignment files of these chains, and the chains that have none."""

    def own_files(name: str) -> list[Listed]:
        return list_bucket(request.client, request.mirrors.bases[SOURCE], f"pdb/{name}/")

    def files_of_a_twin(name: str) -> list[Listed]:
        others = (twin for twin in twins.get(name, ()) if twin != name)
        return next(filter(None, map(own_files, others)), [])

    files = dict(zip(chains, request.in_parallel(own_files, chains), strict=True))
    if rest := [name for name in chains if not files[name]]:
        twins = request.twins
        files.update(zip(rest, request.in_parallel(files_of_a_twin, rest), strict=True))
    items = []
    for name in chains:
        for file in files[name]:
            (original,) = _item(request, file, f"{layout.ALIGNMENTS}/{file.parts[1]}").files
            local_copy = original.path if original.is_complete else None
            items.append(replace(_item(request, file, f"{folder}/{name}"), local_copy=local_copy))
    return items, [name for name in chains if not files[name]]


def templates(request: Request) -> list[Item]:
    """The structures of each fetched chain's best hits, when the whole PDB is not fetched."""
    if not request.chains:
        return []
    entries: set[str] = set()
    for folder in (layout.ALIGNMENTS, layout.CAMEO_ALIGNMENTS):
        for path in (request.root / folder).glob("*/*.hhr"):
            try:
                hits = read_hhr(path)[:TEMPLATES_PER_CHAIN]
            except InputError as error:
                logger.warning("No templates are fetched for %s: %s", path, error)
                continue
            entries.update(filter(None, (pdb_name(hit.name[:4]) for hit in hits)))
    return [Item((structure_file(request, entry),), optional=True) for entry in sorted(entries)]


def distillation(request: Request) -> list[Item]:
    items = []
    for file in _list_all(request, "uniclust30/"):
        name = file.parts[1]
        if file.key.endswith(".pdb"):
            items.append(_item(request, file, layout.DISTILLATION_STRUCTURES, f"{name}.pdb"))
        elif len(file.parts) > 2:
            items.append(_item(request, file, f"{layout.DISTILLATION_ALIGNMENTS}/{name}"))
    return items


def whole_folder(name: str, request: Request) -> list[Item]:
    """One of the bucket's folders, under the same name."""
    files = _list_all(request, f"{name}/")
    return [_item(request, file, "/".join(file.parts[:-1])) for file in files]


def _expand_entries(request: Request, names: Iterable[str]) -> list[str]:
    chains = {name for name in names if "_" in name}
    if entries := set(names) - chains:
        known = {name for name in request.twins if name[:4] in entries and pdb_name(name)}
        # An entry with no known chain stays in the list, to be reported as missing.
        chains |= known | (entries - {name[:4] for name in known})
    return sorted(chains)


def _list_all(request: Request, prefix: str) -> list[Listed]:
    bases = request.mirrors.bases[SOURCE]
    logger.info("Listing %s/%s", bases[0], prefix)
    return list_bucket(request.client, bases, prefix, allow_empty=False)


def _item(request: Request, file: Listed, folder: str, name: str | None = None) -> Item:
    path = request.root / folder / (name or file.parts[-1])
    return Item((RemoteFile(request.mirrors.urls(SOURCE, file.key), path, file.size, file.md5),))
