"""Upstream's small helpers for tensors and nests of them."""

from collections.abc import Callable, Sequence
from typing import Any

import tree
from torch import Tensor

from openfold.geometry import vectors


def tensor_tree_map(fn: Callable[[Tensor], Any], nest: Any) -> Any:
    """Apply `fn` to the tensors in nested dicts, lists and tuples. Other leaves are kept."""
    return tree.map_structure(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def permute_final_dims(tensor: Tensor, inds: Sequence[int]) -> Tensor:
    """Permute the last `len(inds)` axes, numbered from 0 among themselves."""
    first = tensor.ndim - len(inds)
    return tensor.permute(*range(first), *(first + i for i in inds))


def flatten_final_dims(t: Tensor, no_dims: int) -> Tensor:
    return t.flatten(-no_dims)


def masked_mean(
    mask: Tensor, value: Tensor, dim: int | tuple[int, ...], eps: float = 1e-4
) -> Tensor:
    return vectors.masked_mean(mask, value, dim, eps)
