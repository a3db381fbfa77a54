"""Upstream's path to dRMSD, which is per sample, and GDT, which is a mean over the batch."""

from torch import Tensor

from openfold.metrics.deviation import GDT_HA_CUTOFFS, GDT_TS_CUTOFFS, drmsd, gdt

__all__ = ["drmsd", "gdt_ha", "gdt_ts"]


def gdt_ts(p1: Tensor, p2: Tensor, mask: Tensor) -> Tensor:
    return gdt(p1, p2, mask, GDT_TS_CUTOFFS).mean()


def gdt_ha(p1: Tensor, p2: Tensor, mask: Tensor) -> Tensor:
    return gdt(p1, p2, mask, GDT_HA_CUTOFFS).mean()
