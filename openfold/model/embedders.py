"""Embedding the inputs and the previous pass (Algorithms 3, 4 and 32)."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from openfold.geometry.vectors import squared_distances
from openfold.model.primitives import LayerNorm, Linear, one_hot
from openfold.model.stack import accept_upstream_options
from openfold.ops.precision import compute_dtype, to_compute

Residues = Int[Tensor, "*batch res"]


def distance_bins(
    positions: Float[Tensor, "*batch res 3"], min_bin: float, max_bin: float, no_bins: int
) -> Float[Tensor, "*batch res res bins"]:
    """One-hot distances. The last bin is open, and a distance under `min_bin` is in none."""
    lower_edges = torch.linspace(min_bin, max_bin, no_bins, device=positions.device) ** 2
    index = torch.bucketize(squared_distances(positions, positions), lower_edges) - 1
    return one_hot(index, no_bins, compute_dtype(positions))


def _differences(index: Residues, limit: int) -> Int[Tensor, "*batch res res"]:
    return (index[..., :, None] - index[..., None, :]).clamp(-limit, limit).long() + limit


def same_id(ids: Residues) -> Tensor:
    return ids[..., :, None] == ids[..., None, :]


class InputEmbedder(nn.Module):
    def __init__(
        self,
        tf_dim: int,
        msa_dim: int,
        c_z: int,
        c_m: int,
        relpos_k: int,
        use_chain_relative: bool = False,
        max_relative_chain: int = 2,
    ) -> None:
        super().__init__()
        self.relpos_k = relpos_k
        self.use_chain_relative = use_chain_relative
        self.max_relative_chain = max_relative_chain
        self.linear_tf_z_i = Linear(tf_dim, c_z)
        self.linear_tf_z_j = Linear(tf_dim, c_z)
        self.linear_tf_m = Linear(tf_dim, c_m)
        self.linear_msa_m = Linear(msa_dim, c_m)
        # A complex adds "other chain", "same entity", and the copy's offset or "other entity".
        chain_channels = 2 * max_relative_chain + 4 if use_chain_relative else 0
        self.linear_relpos = Linear(2 * relpos_k + 1 + chain_channels, c_z)

    def _relative_positions(
        self, index: Residues, chains: tuple[Residues, ...] | None, dtype: torch.dtype
    ) -> Tensor:
        offsets, bins = _differences(index, self.relpos_k), 2 * self.relpos_k + 1
        if not self.use_chain_relative:
            return one_hot(offsets, bins, dtype)
        if chains is None:
            raise ValueError("The multimer model needs asym_id, entity_id and sym_id.")
        asym_id, entity_id, sym_id = chains
        same_entity = same_id(entity_id)
        copies = _differences(sym_id, self.max_relative_chain)
        copy_bins = 2 * self.max_relative_chain + 1
        parts = [
            one_hot(offsets.where(same_id(asym_id), bins), bins + 1, dtype),
            same_entity[..., None].to(dtype),
            one_hot(copies.where(same_entity, copy_bins), copy_bins + 1, dtype),
        ]
        return torch.cat(parts, -1)

    def forward(
        self,
        tf: Float[Tensor, "*batch res tf_dim"],
        ri: Residues,
        msa: Float[Tensor, "*batch seq res msa_dim"],
        chains: tuple[Residues, ...] | None = None,
    ) -> tuple[Float[Tensor, "*batch seq res c_m"], Float[Tensor, "*batch res res c_z"]]:
        """`chains` is a complex's (asym_id, entity_id, sym_id)."""
        z = self.linear_relpos(self._relative_positions(ri, chains, compute_dtype(tf)))
        z = z + self.linear_tf_z_i(tf)[..., :, None, :]
        z += self.linear_tf_z_j(tf)[..., None, :, :]
        return self.linear_msa_m(msa) + self.linear_tf_m(tf)[..., None, :, :], z


class RecyclingEmbedder(nn.Module):
    def __init__(
        self, c_m: int, c_z: int, min_bin: float, max_bin: float, no_bins: int, **upstream: Any
    ) -> None:
        super().__init__()
        accept_upstream_options(self, upstream)
        self.bins = (min_bin, max_bin, no_bins)
        self.linear = Linear(no_bins, c_z)
        self.layer_norm_m = LayerNorm(c_m)
        self.layer_norm_z = LayerNorm(c_z)

    def forward(
        self,
        m: Float[Tensor, "*batch res c_m"],
        z: Float[Tensor, "*batch res res c_z"],
        x: Float[Tensor, "*batch res 3"],
    ) -> tuple[Tensor, Tensor]:
        """The updates of the first MSA row and of the pairs, from those and the Cβ positions."""
        z_update = self.layer_norm_z(to_compute(z)) + self.linear(distance_bins(x, *self.bins))
        return self.layer_norm_m(to_compute(m)), z_update


class ExtraMSAEmbedder(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.linear = Linear(c_in, c_out)

    def forward(self, x: Float[Tensor, "*batch seq res c_in"]) -> Tensor:
        return self.linear(x)
