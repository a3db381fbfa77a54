"""Large JSON files, decoded straight into typed records."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from openfold.data.readers.blob import Blob
from openfold.errors import InputError
from openfold.files import MAX_TEXT_BYTES, read_json


def read_typed_json(path: Path, shape: Any, expected: str) -> Any:
    """`shape` is a type; `expected` describes it in the error for a file of another shape."""
    decode = msgspec.json.Decoder(shape, strict=False).decode
    try:
        try:
            return decode(Blob.of(path).read_binary(MAX_TEXT_BYTES))
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # The slower reader takes other encodings and NaN, and gives the line of an error.
            return decode(msgspec.json.encode(read_json(path)))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path}: expected {expected} ({error})") from error
