"""A FASTA database read in blocks, so that its size does not matter."""

import io
import logging
import re
import string
from collections.abc import Iterator
from pathlib import Path

from pyhmmer.easel import Alphabet, DigitalSequenceBlock, SequenceFile

from openfold.errors import InputError
from openfold.files import READ_ERRORS, open_binary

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
    try:
        with open_binary(path) as stream:
            text = stream.read(BLOCK_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
            if not text.startswith(b">"):
                raise InputError(f"{path} is not a FASTA database: it does not start with '>'.")
            while more := stream.read(BLOCK_BYTES):
                end = text.rfind(b"\n>") + 1
                if end:
                    yield text[:end]
                elif len(text) > 10 * MAX_TARGET_LENGTH + BLOCK_BYTES:
                    raise InputError(f"{path} is not a protein database: a record is too long.")
                text = text[end:] + more
            yield text
    except READ_ERRORS as error:
        raise InputError(f"Cannot read the database {path}: {error}") from error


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
    return _digitize(b"".join(filter(_is_protein, re.split(rb"(?m)^(?=>)", text))))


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
    with SequenceFile(io.BytesIO(text), format="fasta", digital=True, alphabet=AMINO) as records:
        return records.read_block()
