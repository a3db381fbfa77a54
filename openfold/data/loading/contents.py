"""What a data set holds, in a few words that change when it does."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from openfold.data.catalog.catalog import Catalog
from openfold.data.catalog.layouts import Structures
from openfold.data.loading.chain_set import ChainSet
from openfold.data.readers.blob import Blob
from openfold.errors import InputError

PARTS = ("chains", "sampling_weights", "files", "templates")
# A full set has terabytes. Only so many chains are looked at, and they share so many bytes.
_MOST_CHAINS = 500
_MOST_BYTES = 128 << 20


def describe_contents(chains: ChainSet, with_templates: bool) -> dict[str, str]:
    """By each of `PARTS`. Paths and times play no part, so a copy of a set is the same set."""
    catalog, template_dir = chains.catalog, chains.source.template_dir
    listing = (name + b" " + catalog.sequence(n).encode() for n, name in enumerate(catalog.names))
    described = {
        "chains": f"{len(catalog):,} (checksum {_checksum(listing)})",
        "sampling_weights": f"checksum {_checksum([chains.weights.tobytes()])}",
        "files": f"checksum {_checksum(_pieces(catalog))}",
    }
    if with_templates and template_dir is not None:
        is_shared = template_dir == chains.source.structure_dir
        templates = catalog.structures if is_shared else Structures(template_dir, what="template")
        count, digest = len(templates.table.sorted), templates.digest()[:8]
        described["templates"] = f"{count:,} (checksum {digest})"
    return described


def _checksum(parts: Iterable[bytes]) -> str:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"{value:08x}"


def _pieces(catalog: Catalog) -> Iterator[bytes]:
    chosen = range(0, len(catalog), -(-len(catalog) // _MOST_CHAINS))
    for index in chosen:
        with suppress(InputError, OSError):  # the loader reports it, if the chain is drawn
            structure = catalog.structures.find(catalog.entry_name(catalog.entries[index]))
            alignments = catalog.alignments.files(os.fsdecode(catalog.alignment_names[index]))
            blobs = [blob for blob in (structure, *alignments) if blob]
            yield from sorted(_piece(b, _MOST_BYTES // len(chosen) // len(blobs)) for b in blobs)


def _piece(blob: Blob, most_bytes: int) -> bytes:
    """A file's size and its middle, where a structure has its coordinates."""
    offset, size = blob.span or (0, os.path.getsize(blob.path))
    with open(blob.path, "rb") as stream:
        stream.seek(offset + max(0, size - most_bytes) // 2)
        return b"%d " % size + stream.read(min(size, most_bytes))
