"""OpenFold's mmCIF interface, for code that imports it. The package itself uses `readers`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32

from openfold.data.readers.blob import Blob
from openfold.data.readers.structure import read_structure
from openfold.data.records import Structure
from openfold.errors import InputError


@dataclass(frozen=True)
class MmcifObject:
    """`header` has `structure_method`, `resolution` and, if the file has one, `release_date`."""

    file_id: str
    header: dict[str, Any]
    structure: Structure
    chain_to_seqres: dict[str, str]


@dataclass(frozen=True)
class ParsingResult:
    """`mmcif_object` is None if nothing could be read; `errors` is keyed by (file id, chain)."""

    mmcif_object: MmcifObject | None
    errors: dict[tuple[str, str], Any]


def parse(*, file_id: str, mmcif_string: str, catch_all_errors: bool = True) -> ParsingResult:
    try:
        structure = read_structure(Blob.of_text(mmcif_string, file_id))
    except InputError as error:
        if not catch_all_errors:
            raise
        return ParsingResult(None, {(file_id, ""): error})
    if not structure.chains:
        return ParsingResult(None, {(file_id, ""): "No protein chains found in this file."})
    header: dict[str, Any] = {
        "structure_method": ",".join(structure.methods).lower(),
        "resolution": structure.resolution,
    }
    if structure.release_date:
        header["release_date"] = structure.release_date.isoformat()
    sequences = {chain_id: chain.sequence for chain_id, chain in structure.chains.items()}
    return ParsingResult(MmcifObject(file_id, header, structure, sequences), {})


def get_atom_coords(
    mmcif_object: MmcifObject, chain_id: str
) -> tuple[Float32[np.ndarray, "res 37 3"], Float32[np.ndarray, "res 37"]]:
    chain = mmcif_object.structure.chains[chain_id]
    return chain.positions.copy(), chain.mask.astype(np.float32)
