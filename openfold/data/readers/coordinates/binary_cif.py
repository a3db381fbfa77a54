"""BinaryCIF: mmCIF's tables in MessagePack, each column under a stack of encodings."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import gemmi
import msgspec
import numpy as np

# A run length can claim any number of rows. The archive's files hold under five values a byte.
MAX_VALUES_PER_BYTE = 100
_NUMBER_TYPES = {1: "i1", 2: "<i2", 3: "<i4", 4: "u1", 5: "<u2", 6: "<u4", 32: "<f4", 33: "<f8"}
_INAPPLICABLE, _UNKNOWN = 1, 2


class _Encoded(msgspec.Struct):
    data: bytes
    encoding: list[dict[str, Any]]


class _Column(msgspec.Struct):
    name: str
    data: _Encoded
    mask: _Encoded | None = None


class _Category(msgspec.Struct, rename="camel"):
    name: str
    row_count: int
    columns: list[_Column]


class _Block(msgspec.Struct):
    header: str
    categories: list[_Category]


class _File(msgspec.Struct, rename="camel"):
    data_blocks: list[_Block]


def is_binary_cif(start: bytes) -> bool:
    """A MessagePack mapping that soon names its blocks."""
    return not start[:1].isascii() and b"\xaadataBlocks" in start


def read_binary_cif(content: bytes) -> gemmi.cif.Document:
    """Raises ValueError for content that is not BinaryCIF."""
    try:
        blocks = msgspec.msgpack.decode(content, type=_File).data_blocks
        tables = [category for block in blocks for category in block.categories]
        values = sum(abs(table.row_count) * len(table.columns) for table in tables)
        if values > MAX_VALUES_PER_BYTE * len(content):
            raise ValueError(f"over the limit of {MAX_VALUES_PER_BYTE} values for each byte")
        document = gemmi.cif.Document()
        for stored in blocks:
            block = document.add_new_block(stored.header)
            for table in stored.categories:
                if table.row_count and table.columns:
                    columns = {c.name: _values(c, table.row_count) for c in table.columns}
                    block.set_mmcif_category(f"_{table.name.lstrip('_')}.", columns)
    except (msgspec.DecodeError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"expected BinaryCIF; {error}") from error
    return document


def _values(column: _Column, rows: int) -> list[str | bool | None]:
    """gemmi writes False as `.` and None as `?`."""
    decoded = _decode(column.data.data, column.data.encoding, rows)
    values = decoded if decoded.dtype == object else decoded.astype(str).astype(object)
    if values.shape != (rows,):
        raise ValueError(f"{column.name} has {values.size} rows instead of {rows}")
    if column.mask:
        mask = _decode(column.mask.data, column.mask.encoding, rows)
        values[mask == _INAPPLICABLE], values[mask == _UNKNOWN] = False, None
    return values.tolist()


def _decode(data: Any, encodings: list[dict[str, Any]], most: int) -> np.ndarray:
    for step in reversed(encodings):
        kind = step["kind"]
        if kind == "ByteArray":
            data = np.frombuffer(data, _NUMBER_TYPES[step["type"]])
        elif kind == "StringArray":
            text = str(step["stringData"])
            ends = _decode(step["offsets"], step["offsetEncoding"], len(text) + 2).tolist()
            # Index -1 stands for no string.
            strings = [*(text[start:end] for start, end in pairwise(ends)), None]
            data = np.array(strings, object)[_decode(data, step["dataEncoding"], most)]
        else:
            data = _decode_numbers(_as_numbers(data), step, most)
    if not isinstance(data, np.ndarray):
        raise ValueError("a column has no encoding")
    return data


def _as_numbers(data: Any) -> np.ndarray:
    if not isinstance(data, np.ndarray) or data.dtype.kind not in "iuf":
        raise ValueError("a column's encodings are out of order")
    return data


def _decode_numbers(data: np.ndarray, step: dict[str, Any], most: int) -> np.ndarray:
    match step["kind"]:
        case "FixedPoint":
            return data * 1.0 / (float(step["factor"]) or np.nan)
        case "IntervalQuantization":
            low, high = float(step["min"]), float(step["max"])
            return low + data * ((high - low) / (int(step["numSteps"]) - 1))
        case "Delta":
            return np.cumsum(data, dtype=np.int64) + int(step["origin"])
        case "RunLength":
            counts = data[1::2].astype(np.int64)
            if counts.sum(dtype=float) > 2 * most:
                raise ValueError("a run is longer than its column")
            return np.repeat(data[::2], counts)
        case "IntegerPacking":  # A value at the type's limit carries over into the next.
            limits = np.iinfo(data.dtype)
            is_last = (data != limits.max) & ((data != limits.min) | (limits.min == 0))
            return np.diff(np.cumsum(data, dtype=np.int64)[is_last], prepend=0)
    raise ValueError(f"unknown encoding {step['kind']!r}")
