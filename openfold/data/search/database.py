"""A FASTA database read in blocks, so that its size does not matter."""

import io
import logging
import re
import string
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import cast

from pyhmmer.easel import Alphabet, DigitalSequenceBlock, SequenceFile

from openfold.data.readers.blob import Blob
from openfold.errors import InputError

logger = logging.getLogger(__name__)

AMINO = Alphabet.amino()
BLOCK_BYTES = 16 << 20
MAX_TARGET_LENGTH = 100_000  # HMMER refuses longer targets.
_LEGAL_BYTES = (string.ascii_letters + string.whitespace + "*").encode()
_NUCLEIC_ACID = b" mol:na"  # How pdb_seqres.txt marks DNA and RNA.


def protein_blocks(path: Path) -> Iterator[DigitalSequenceBlock]:
    """Yield the protein records of a plain or gzipped FASTA file."""
    records = kept = 0
    for text in _whole_records(path):
        records += text.count(b"\n>") + 1
        block = _parse(text)
        kept += len(block)
        if block:
            yield block
    if not kept:
        raise InputError(f"{path} holds no protein sequences.")
    if kept < records:
        logger.info("%s: left out %d records that are not proteins", path, records - kept)


def _whole_records(path: Path) -> Iterator[bytes]:
    blob = Blob.of(path)
    if not blob.head().startswith(b">"):
        raise blob.error("not a FASTA database: it does not start with '>'")
    text = bytearray()
    for chunk in blob.chunks():
        text += chunk if text else chunk.lstrip()
        while (end := text.find(b"\n>", BLOCK_BYTES)) > 0:
            yield bytes(text[: end + 1])
            del text[: end + 1]
        if len(text) > BLOCK_BYTES + 100 * MAX_TARGET_LENGTH:
            raise blob.error("not a protein database: one record is millions of letters long")
    yield bytes(text)


def _parse(text: bytes) -> DigitalSequenceBlock:
    """Let HMMER parse the block, and look at single records only when some must go."""
    if _NUCLEIC_ACID not in text and text.isascii():
        try:
            block = _digitize(text)
            if len(block.largest()) <= MAX_TARGET_LENGTH:
                return block
        except ValueError:
            pass
    text = text.decode("ascii", errors="ignore").encode()
    records: list[bytes] = re.split(rb"(?m)^(?=>)", text)
    return _digitize(b"".join([record for record in records if _is_protein(record)]))


def _is_protein(record: bytes) -> bool:
    header, _, sequence = record.partition(b"\n")
    return (
        bool(header[1:].strip())
        and _NUCLEIC_ACID not in header
        and not sequence.translate(None, _LEGAL_BYTES)
        and 0 < len(b"".join(sequence.split())) <= MAX_TARGET_LENGTH
    )


def _digitize(text: bytes) -> DigitalSequenceBlock:
    if not text:
        return DigitalSequenceBlock(AMINO)
    records = SequenceFile(io.BytesIO(text), format="fasta", digital=True, alphabet=AMINO)
    with closing(records):
        return cast(DigitalSequenceBlock, records.read_block())
