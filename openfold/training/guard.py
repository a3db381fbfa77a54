"""The end of a step: the ranks pool what they saw and reach one verdict.

It takes one collective and one transfer to the host. Losses, the gradient's norm, signals and
the clock all travel together, so no rank can decide anything alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from openfold.training.objective import SampleValues
from openfold.training.ranks.group import Ranks
from openfold.training.ranks.hardware import peak_memory_bytes
from openfold.training.tally import Totals, as_totals, sum_samples


@dataclass(frozen=True)
class RankStatus:
    """What one rank knows on the host."""

    signal: int
    checkpoint_due: bool
    skipped_chains: int
    data_wait_seconds: float
    lacks_data: bool = False  # for the next step
    forward_seconds: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """The same on every rank."""

    totals: Totals
    loss_is_finite: bool
    grad_norm: float  # unscaled, before clipping
    signal: int
    checkpoint_due: bool
    skipped_chains: int
    data_wait_seconds: float  # of the rank that waited longest
    peak_memory_bytes: int  # of the rank that used most
    lacks_data: bool = False  # some rank does, for the next step
    own_seconds: tuple[float, ...] = ()  # by rank: data and forward, which wait for no other

    @property
    def is_clean(self) -> bool:
        return self.loss_is_finite and math.isfinite(self.grad_norm)

    def clip_factor(self, clip_norm: float | None) -> float:
        return 1.0 if clip_norm is None else min(1.0, clip_norm / (self.grad_norm + 1e-6))


def reach_verdict(
    ranks: Ranks,
    micro_batches: Sequence[SampleValues],
    squared_norm: Tensor,
    loss_scale: float,
    status: RankStatus,
) -> Verdict:
    """`squared_norm` is this rank's share of the scaled gradient's."""
    values = {name: torch.cat([each[name] for each in micro_batches]) for name in micro_batches[0]}
    on_host = [*vars(status).values(), peak_memory_bytes(ranks.device)]
    by_rank = torch.zeros(len(on_host), ranks.world_size, dtype=torch.float64)
    by_rank[:, ranks.rank] = torch.tensor(on_host, dtype=torch.float64)
    parts = [squared_norm, sum_samples(values), by_rank]
    message = torch.cat([part.to(ranks.device, non_blocking=True).flatten() for part in parts])

    norm, sums, statuses = ranks.sum_(message).cpu().split([part.numel() for part in parts])

    totals = as_totals(values, sums.tolist())
    signals, due, skipped, waits, lacking, forwards, peaks = statuses.view(by_rank.shape).tolist()
    return Verdict(
        totals=totals,
        loss_is_finite=totals["loss"][1] == len(values["loss"]) * ranks.world_size,
        grad_norm=math.sqrt(norm.item()) / loss_scale,
        signal=int(max(signals)),
        checkpoint_due=any(due),
        skipped_chains=int(sum(skipped)),
        data_wait_seconds=max(waits),
        peak_memory_bytes=int(max(peaks)),
        lacks_data=any(lacking),
        own_seconds=tuple(map(sum, zip(waits, forwards, strict=True))),
    )
