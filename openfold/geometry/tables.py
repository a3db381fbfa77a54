"""Constant arrays that are copied to each device once."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Table:
    """A constant array, as float32 or int64. `table[aatype]` looks up rows on aatype's device."""

    def __init__(self, values: ArrayLike) -> None:
        array = np.asarray(values)
        self._array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        self._copies: dict[torch.device, Tensor] = {}

    def beside(self, tensor: Tensor) -> Tensor:
        """The whole table on `tensor`'s device. It is shared: do not write to it."""
        # Fake and traced tensors can neither meet a real copy nor outlive their mode.
        if type(tensor) is not Tensor or torch.compiler.is_compiling():
            return torch.tensor(self._array, device=tensor.device)
        copy = self._copies.get(tensor.device)
        if copy is None:
            # A copy first made during validation must later be usable by autograd.
            with torch.inference_mode(False):
                copy = torch.tensor(self._array, device=tensor.device)
            if type(copy) is Tensor:
                self._copies[tensor.device] = copy
        return copy

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.beside(index)[index.long()]
