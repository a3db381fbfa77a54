"""DeepMind's `.npz` parameters to and from a state dict, as `deepmind_table` lays them out."""

import itertools
import os
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from openfold.errors import InputError
from openfold.weights import names
from openfold.weights.assign import LoadReport, assign_weights_
from openfold.weights.deepmind_table import BLOCK, ROOT, Entry, Layout, table
from openfold.weights.names import StateDict

POINTWISE_QUERY = f"{ROOT}evoformer/template_embedding/attention//query_w"


def _import_array(array: np.ndarray, entry: Entry) -> Tensor:
    match entry.layout:
        case Layout.VECTOR | Layout.GROUPED_VECTOR:
            array = array.reshape(-1)
        case Layout.SCALAR_INPUT:
            array = array.reshape(-1, 1)
        case Layout.MATRIX | Layout.GROUPED_OUTPUT:
            array = array.reshape(array.shape[0], -1).T
        case Layout.GROUPED_INPUT:
            array = array.reshape(-1, array.shape[-1]).T
    if entry.swap_halves:
        array = np.roll(array, len(array) // 2, axis=0)
    return torch.from_numpy(np.array(array, dtype=np.float32, order="C"))


def _export_array(tensor: Tensor, entry: Entry, groups: int) -> np.ndarray:
    array = tensor.detach().float().cpu().numpy()
    if entry.swap_halves:
        array = np.roll(array, len(array) // 2, axis=0)
    shape = {
        Layout.VECTOR: (-1,),
        Layout.SCALAR_INPUT: (-1,),
        Layout.MATRIX: array.T.shape,
        Layout.GROUPED_VECTOR: (groups, -1),
        Layout.GROUPED_OUTPUT: (array.shape[-1], groups, -1),
        Layout.GROUPED_INPUT: (groups, -1, array.shape[0]),
    }[entry.layout]
    return np.ascontiguousarray(array.T.reshape(shape))


def from_deepmind(arrays: Mapping[str, np.ndarray]) -> StateDict:
    """Our names and layout. An array that the table lacks keeps its name, to be reported."""
    multimer = any("~_relative_encoding" in key for key in arrays)
    fused = any("/left_norm_input//" in key for key in arrays)
    entries = {entry.theirs: entry for entry in table(multimer, fused)}
    state = {}
    for key, array in arrays.items():
        entry = entries.get(key)
        if entry is None:
            state[key] = torch.empty(0)
        elif BLOCK in entry.ours:
            for number, block in enumerate(array):
                state[entry.ours.format(number)] = _import_array(block, entry)
        else:
            state[entry.ours] = _import_array(array, entry)
    return state


def to_deepmind(state: Mapping[str, Tensor], pointwise_heads: int = 4) -> dict[str, np.ndarray]:
    """DeepMind's names and layout. `pointwise_heads` is the one width that no shape reveals."""
    arrays = {}
    left = dict(state)
    for entry in table(names.is_multimer(state), names.is_fused(state)):
        if entry.ours.format(0) not in state:
            continue
        groups = len(state[entry.groups_from.format(0)]) if entry.groups_from else pointwise_heads
        if BLOCK in entry.ours:
            blocks = itertools.takewhile(
                state.__contains__, map(entry.ours.format, itertools.count())
            )
            arrays[entry.theirs] = np.stack(
                [_export_array(left.pop(name), entry, groups) for name in blocks]
            )
        else:
            arrays[entry.theirs] = _export_array(left.pop(entry.ours), entry, groups)
    if left:
        raise InputError(f"DeepMind's layout has no place for {names.summarize(left)}")
    return arrays


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def import_jax_weights_(
    model: nn.Module, npz_path: str | os.PathLike[str], version: str | None = None
) -> LoadReport:
    """Load one of DeepMind's parameter files into `model`.

    `version` is there for callers written for OpenFold; the file itself tells its variant.
    """
    return assign_weights_(model, from_deepmind(read_npz(npz_path)), str(npz_path))
