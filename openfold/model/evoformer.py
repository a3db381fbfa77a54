"""The Evoformer (Algorithm 6) and the extra-MSA stack (Algorithm 18)."""

import inspect
from typing import Any, cast

from jaxtyping import Float, Shaped
from torch import Tensor, nn

from openfold.execution.declarations import fusable
from openfold.model.msa import (
    Msa,
    MSAColumnAttention,
    MSAColumnGlobalAttention,
    MsaMask,
    MSARowAttentionWithPairBias,
)
from openfold.model.outer_product_mean import OuterProductMean
from openfold.model.pair_stack import Pair, PairBlock, PairMask
from openfold.model.pair_transition import PairTransition
from openfold.model.primitives import Linear, ResidualBlock
from openfold.model.stack import Stack
from openfold.ops.precision import compute_precision


class EvoformerBlock(ResidualBlock):
    """The loop of Algorithm 6. The multimer model takes the outer product first."""

    def __init__(
        self,
        column_attention: type[nn.Module] | None,
        *,
        c_m: int,
        c_z: int,
        c_hidden_msa_att: int,
        c_hidden_opm: int,
        c_hidden_mul: int,
        c_hidden_pair_att: int,
        no_heads_msa: int,
        no_heads_pair: int,
        transition_n: int,
        msa_dropout: float,
        pair_dropout: float,
        opm_first: bool = False,
        fuse_projection_weights: bool = False,
    ) -> None:
        super().__init__()
        self.opm_first = opm_first
        self.msa_is_read = True
        self.msa_dropout = msa_dropout
        self.msa_att_row = MSARowAttentionWithPairBias(c_m, c_z, c_hidden_msa_att, no_heads_msa)
        self.msa_att_col = (
            column_attention(c_m, c_hidden_msa_att, no_heads_msa) if column_attention else None
        )
        self.msa_transition = PairTransition(c_m, transition_n)
        self.outer_product_mean = OuterProductMean(c_m, c_z, c_hidden_opm)
        self.pair_stack = PairBlock(
            c_z,
            c_hidden_mul,
            c_hidden_pair_att,
            no_heads_pair,
            transition_n,
            pair_dropout,
            fuse_projection_weights,
        )

    @fusable("evoformer block")
    def forward(self, m: Msa, z: Pair, msa_mask: MsaMask, pair_mask: PairMask) -> tuple[Msa, Pair]:
        if self.opm_first:
            z = z + self.outer_product_mean(m, msa_mask, pair_mask)
        if self.msa_is_read:
            m = m + self.dropout_rowwise(self.msa_att_row(m, z, msa_mask), self.msa_dropout)
            if self.msa_att_col is not None:
                m = m + self.msa_att_col(m, msa_mask)
            m = m + self.msa_transition(m)
        if not self.opm_first:
            z = z + self.outer_product_mean(m, msa_mask, pair_mask)
        (z,) = self.pair_stack(z, pair_mask)
        return m, z


class _MsaStack(Stack):
    def __init__(
        self, column_attention: type[nn.Module] | None, no_blocks: int, settings: dict[str, Any]
    ) -> None:
        taken = inspect.signature(EvoformerBlock).parameters
        block = {name: settings.pop(name) for name in taken if name in settings}
        super().__init__(
            (EvoformerBlock(column_attention, **block) for _ in range(no_blocks)), settings
        )

    def update(
        self,
        m: Tensor,
        z: Tensor,
        msa_mask: Tensor | None,
        pair_mask: Tensor | None,
    ) -> tuple[Tensor, ...]:
        msa_mask = m.new_ones(m.shape[:-1]) if msa_mask is None else msa_mask
        pair_mask = z.new_ones(z.shape[:-1]) if pair_mask is None else pair_mask
        return self.run((m, z), (msa_mask, pair_mask))


class EvoformerStack(_MsaStack):
    """Built from `config.model.evoformer_stack`; `EvoformerBlock` lists the other arguments."""

    def __init__(
        self, *, c_m: int, c_s: int, no_blocks: int, no_column_attention: bool = False, **block: Any
    ) -> None:
        column_attention = None if no_column_attention else MSAColumnAttention
        super().__init__(column_attention, no_blocks, {"c_m": c_m, **block})
        self.linear = Linear(c_m, c_s)

    def forward(
        self,
        m: Float[Tensor, "*batch seq res c_m"],
        z: Float[Tensor, "*batch res res c_z"],
        msa_mask: Shaped[Tensor, "*batch seq res"] | None = None,
        pair_mask: Shaped[Tensor, "*batch res res"] | None = None,
    ) -> tuple[Tensor, Tensor, Float[Tensor, "*batch res c_s"]]:
        m, z = self.update(m, z, msa_mask, pair_mask)
        with compute_precision(self.policy, m.device):
            return m, z, self.linear(m[..., 0, :, :])


class ExtraMSAStack(_MsaStack):
    """Built from `config.model.extra_msa.extra_msa_stack`."""

    def __init__(self, *, no_blocks: int, **block: Any) -> None:
        super().__init__(MSAColumnGlobalAttention, no_blocks, block)
        # Where the outer product comes first, nothing reads the last block's new MSA. Its layers
        # exist in the released weights, but never run and have no gradient on any rank.
        last = cast(EvoformerBlock, self.blocks[-1])
        last.msa_is_read = not last.opm_first

    def forward(
        self,
        m: Float[Tensor, "*batch seq res c_e"],
        z: Float[Tensor, "*batch res res c_z"],
        msa_mask: Shaped[Tensor, "*batch seq res"] | None = None,
        pair_mask: Shaped[Tensor, "*batch res res"] | None = None,
    ) -> Float[Tensor, "*batch res res c_z"]:
        return self.update(m, z, msa_mask, pair_mask)[1]
