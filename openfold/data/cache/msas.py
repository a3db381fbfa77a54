"""A chain's MSAs, parsed once."""

from __future__ import annotations

import numpy as np

from openfold.data.cache.feature_cache import Entry, FeatureCache, cache_key
from openfold.data.readers.alignment_files import classify
from openfold.data.readers.blob import Blob
from openfold.data.readers.msa import ChainMsas, read_msas
from openfold.data.records import Msa


def load_msas(
    cache: FeatureCache, blobs: list[Blob], sequence: str, max_rows: int, max_pairing_rows: int
) -> ChainMsas:
    fingerprints = sorted(blob.fingerprint() for blob in blobs)
    fresh: list[ChainMsas] = []

    def build() -> Entry:
        fresh.append(msas := read_msas(classify(blobs), sequence, max_rows, max_pairing_rows))
        arrays = _to_arrays("msa", msas.msa) | _to_arrays("pairing", msas.pairing)
        return Entry({"notes": msas.notes, "copies": msas.copies}, arrays)

    entry = cache.shared(
        cache_key("msa", fingerprints, sequence, max_rows, max_pairing_rows), build
    )
    if fresh:
        return fresh[0]
    pairing = _from_arrays("pairing", entry.arrays) if "pairing_tokens" in entry.arrays else None
    notes, copies = tuple(entry.facts["notes"]), entry.facts.get("copies", 1)
    return ChainMsas(_from_arrays("msa", entry.arrays), pairing, notes, copies)


def _to_arrays(name: str, msa: Msa | None) -> dict[str, np.ndarray]:
    if msa is None:
        return {}
    cells = np.flatnonzero(msa.deletions != 0)
    arrays = {
        f"{name}_tokens": msa.tokens,
        f"{name}_cells": cells.astype(np.min_scalar_type(msa.tokens.size)),
        f"{name}_counts": msa.deletions.reshape(-1)[cells],
    }
    return arrays if msa.species is None else arrays | {f"{name}_species": msa.species}


def _from_arrays(name: str, arrays: dict[str, np.ndarray]) -> Msa:
    tokens = arrays[f"{name}_tokens"]
    deletions = np.zeros(tokens.size, np.uint8)
    deletions[arrays[f"{name}_cells"]] = arrays[f"{name}_counts"]
    return Msa(tokens, deletions.reshape(tokens.shape), arrays.get(f"{name}_species"))
