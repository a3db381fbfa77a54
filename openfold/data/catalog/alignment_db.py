"""Packing alignment folders into a few large files, in OpenFold's format."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from openfold.data.catalog.layouts import Alignments
from openfold.data.readers.blob import Blob
from openfold.errors import InputError
from openfold.files import atomic_write, write_json

INDEX_NAME = "alignment_db.index"


def write_alignment_db(
    alignments: Alignments, owners: dict[str, str], folder: Path, shards: int
) -> list[str]:
    """Pack, for each name, its owner's files. Equal folders share their bytes.

    Returns the error of each name that was left out.
    """
    index: dict[str, Any] = {}
    by_owner: dict[str, Any] = {}
    by_content: dict[bytes, Any] = {}
    errors = []
    with ExitStack() as stack:
        names = [f"alignment_db_{n}.db" for n in range(min(shards, len(set(owners.values()))))]
        streams = {name: stack.enter_context(atomic_write(folder / name, "wb")) for name in names}
        for name, owner in tqdm(owners.items(), "Packing alignments", delay=2, leave=False):
            try:
                if owner not in by_owner:
                    by_owner[owner] = _pack(alignments.files(owner), streams, by_content)
                index[name] = by_owner[owner]
            except InputError as error:
                errors.append(str(error))
    write_json(folder / INDEX_NAME, index, indent=None)
    return errors


def _pack(blobs: list[Blob], streams: dict[str, IO[bytes]], by_content: dict[bytes, Any]) -> Any:
    """Append to the smallest shard, and take the bytes back if they are broken or not new."""
    shard, stream = min(streams.items(), key=lambda item: item[1].tell())
    kept_until, digest, files = stream.tell(), hashlib.sha256(), []
    try:
        for blob in sorted(blobs, key=lambda blob: blob.name):
            offset, name = stream.tell(), blob.name.removesuffix(".gz")
            for chunk in blob.chunks():
                stream.write(chunk)
                digest.update(chunk)
            files.append([name, offset, stream.tell() - offset])
            digest.update(f"\0{name}\0".encode(errors="replace"))
        if digest.digest() not in by_content:
            by_content[digest.digest()] = {"db": shard, "files": files}
            kept_until = stream.tell()
        return by_content[digest.digest()]
    finally:
        stream.truncate(stream.seek(kept_until))
