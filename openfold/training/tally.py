"""Means over samples, summed in double precision whatever the dtype of the values."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

Totals = dict[str, tuple[float, float]]  # name -> (sum, number of samples)


def sum_samples(
    values: Mapping[str, Float[Tensor, " batch"]], weights: Float[Tensor, " batch"] | None = None
) -> Float[Tensor, "name 2"]:
    """The sum and the count of each name's finite values, without leaving the device."""
    table = torch.stack([value.detach() for value in values.values()]).double()
    counted = table.isfinite().double()
    if weights is not None:
        counted = counted * weights
    sums = (table.nan_to_num(0.0, 0.0, 0.0) * counted).sum(-1)
    return torch.stack([sums, counted.sum(-1)], dim=-1)


def as_totals(names: Iterable[str], flat: Sequence[float]) -> Totals:
    """Name the numbers of a flattened `sum_samples` result."""
    return dict(zip(names, zip(flat[::2], flat[1::2], strict=True), strict=True))


class Tally:
    """Running sums and counts by name."""

    def __init__(self, totals: Totals | None = None) -> None:
        self.totals: Totals = dict(totals or {})

    def add(self, totals: Totals) -> None:
        for name, (total, count) in totals.items():
            old_total, old_count = self.totals.get(name, (0.0, 0.0))
            self.totals[name] = (old_total + total, old_count + count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals.items() if count}

    def take_means(self) -> dict[str, float]:
        """The means so far; the tally starts again."""
        means, self.totals = self.means(), {}
        return means
