"""What a structure file states about itself: method, resolution, release date, sequences."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import date, datetime

import gemmi

_RESOLUTION_ITEMS = (
    "_refine.ls_d_res_high",
    "_em_3d_reconstruction.resolution",
    "_reflns.d_resolution_high",
)
_DATE_ITEMS = ("_pdbx_audit_revision_history.revision_date", "_database_PDB_rev.date")
_REVISION = re.compile(rb"^REVDAT.{7}(\d\d-[A-Z]{3}-\d\d)", re.MULTILINE)


@dataclass(frozen=True)
class Header:
    """`sequences` holds the archive's one-letter codes, by entity."""

    resolution: float
    release_date: date | None
    methods: tuple[str, ...]
    sequences: dict[str, str] = field(default_factory=dict)


def mmcif_header(block: gemmi.cif.Block) -> Header:
    numbers = (gemmi.cif.as_number(value) for value in _values(block, *_RESOLUTION_ITEMS))
    dates = (date.fromisoformat(value[:10]) for value in _values(block, *_DATE_ITEMS))
    codes = block.find("_entity_poly.", ["entity_id", "pdbx_seq_one_letter_code_can"])
    return Header(
        resolution=next((number for number in numbers if number > 0), 0.0),
        release_date=min(dates, default=None),
        methods=tuple(_values(block, "_exptl.method")),
        sequences={row.str(0): "".join(row.str(1).split()).upper() for row in codes},
    )


def pdb_header(structure: gemmi.Structure, content: bytes) -> Header:
    head = content[: max(content.find(b"\nATOM"), 0)]
    dates = (datetime.strptime(day.decode(), "%d-%b-%y").date() for day in _REVISION.findall(head))
    methods = dict(structure.info).get("_exptl.method", "").split(";")
    return Header(
        resolution=structure.resolution,
        release_date=min(dates, default=None),
        methods=tuple(method.strip() for method in methods if method.strip()),
    )


def _values(block: gemmi.cif.Block, *items: str) -> list[str]:
    values = (value for item in items for value in block.find_values(item))
    return [gemmi.cif.as_string(value) for value in values if not gemmi.cif.is_null(value)]
