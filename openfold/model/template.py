"""Embedding templates into the pair representation and into MSA rows (Algorithms 2, 16 and 17)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from jaxtyping import Float, Shaped
from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.execution.compiling import compilable
from openfold.execution.declarations import independent
from openfold.model import template_features as features
from openfold.model.attention import AttentionProjections
from openfold.model.embedders import same_id
from openfold.model.pair_stack import Pair, PairBlock, PairMask
from openfold.model.primitives import LayerNorm, Linear, one_hot
from openfold.model.stack import Stack
from openfold.model.template_features import TEMPLATE_LETTERS, PairGeometry, TemplateAtoms
from openfold.ops.policy import PolicyModule
from openfold.ops.precision import mask_to_bias
from openfold.ops.tiling import tiling_for

TemplatePairs = Float[Tensor, "batch template res res c_t"]


class TemplatePairStack(Stack):
    def __init__(
        self,
        c_t: int,
        c_hidden_tri_att: int,
        c_hidden_tri_mul: int,
        no_blocks: int,
        no_heads: int,
        pair_transition_n: int,
        dropout_rate: float,
        tri_mul_first: bool = False,
        fuse_projection_weights: bool = False,
        **upstream: Any,
    ) -> None:
        sizes = (c_t, c_hidden_tri_mul, c_hidden_tri_att, no_heads, pair_transition_n)
        options = (dropout_rate, fuse_projection_weights, tri_mul_first)
        super().__init__((PairBlock(*sizes, *options) for _ in range(no_blocks)), upstream)
        self.layer_norm = LayerNorm(c_t)

    def forward(self, t: TemplatePairs, mask: PairMask) -> TemplatePairs:
        return self.layer_norm(self.run((t,), (mask[:, None].expand(t.shape[:-1]),))[0])


class PointwiseAttention(AttentionProjections):
    @independent("rows")
    def forward(
        self,
        z: Float[Tensor, "batch rows res c_z"],
        t: Float[Tensor, "batch template rows res c_t"],
        mask: Shaped[Tensor, "batch template"],
    ) -> Float[Tensor, "batch rows res c_z"]:
        by_head = (self.no_heads, -1)
        q = self.linear_q(z).unflatten(-1, by_head) * self.scale
        k, v = self.linear_k(t).unflatten(-1, by_head), self.linear_v(t).unflatten(-1, by_head)
        # With so few keys, products and sums beat a batched matmul.
        logits = (q[:, None] * k).sum(-1) + mask_to_bias(mask, q.dtype)[:, :, None, None, None]
        weights = logits.softmax(1).to(v.dtype)
        return self.linear_o((weights[..., None] * v).sum(1).flatten(-2))


class TemplatePointwiseAttention(PolicyModule):
    """Algorithm 17: each residue pair attends over the templates."""

    def __init__(self, c_t: int, c_z: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.mha = PointwiseAttention(c_z, c_t, c_hidden, no_heads, gating=False)

    def forward(
        self,
        t: TemplatePairs,
        z: Float[Tensor, "batch res res c_z"],
        template_mask: Float[Tensor, "batch template"],
    ) -> Float[Tensor, "batch res res c_z"]:
        update = self.mha(z, t, template_mask)
        return update * template_mask.amax(1).to(update.dtype)[:, None, None, None]


class MonomerPairEmbedder(nn.Module):
    def __init__(self, bins: int, c_t: int) -> None:
        super().__init__()
        self.linear = Linear(bins + 2 * TEMPLATE_LETTERS + 5, c_t, init="relu")

    def forward(self, geometry: PairGeometry, aatype: Tensor) -> TemplatePairs:
        letters = one_hot(aatype, TEMPLATE_LETTERS, geometry.distances.dtype)
        by_column = letters[..., None, :, :].expand(*geometry.distances.shape[:-1], -1)
        parts = [*geometry[:2], by_column, by_column.transpose(-2, -3), *geometry[2:]]
        return self.linear(torch.cat(parts, -1).mul_(geometry.backbone_mask))


class MultimerPairEmbedder(nn.Module):
    def __init__(self, bins: int, c_z: int, c_t: int) -> None:
        super().__init__()
        self.dgram_linear = Linear(bins, c_t, init="relu")
        self.aatype_linear_1 = Linear(TEMPLATE_LETTERS, c_t, init="relu")
        self.aatype_linear_2 = Linear(TEMPLATE_LETTERS, c_t, init="relu")
        self.query_embedding_layer_norm = LayerNorm(c_z)
        self.query_embedding_linear = Linear(c_z, c_t, init="relu")
        self.pseudo_beta_mask_linear = Linear(1, c_t, init="relu")
        self.x_linear = Linear(1, c_t, init="relu")
        self.y_linear = Linear(1, c_t, init="relu")
        self.z_linear = Linear(1, c_t, init="relu")
        self.backbone_mask_linear = Linear(1, c_t, init="relu")

    def forward(
        self, geometry: PairGeometry, aatype: Tensor, z: Pair, same_chain: PairMask
    ) -> TemplatePairs:
        same_chain = same_chain[:, None, :, :, None]
        beta, backbone = geometry.beta_mask * same_chain, geometry.backbone_mask * same_chain
        x, y, z_axis = (geometry.directions * backbone).split(1, -1)
        t = self.dgram_linear(geometry.distances * beta) + self.pseudo_beta_mask_linear(beta)
        t += self.x_linear(x)
        t += self.y_linear(y)
        t += self.z_linear(z_axis)
        t += self.backbone_mask_linear(backbone)
        letters = one_hot(aatype, TEMPLATE_LETTERS)
        t += self.aatype_linear_1(letters)[..., None, :, :]
        t += self.aatype_linear_2(letters)[..., :, None, :]
        t += self.query_embedding_linear(self.query_embedding_layer_norm(z))[:, None]
        return t


class RowEmbedder(nn.Module):
    """Two layers from a template's torsions to an MSA row. The variants name them differently."""

    def __init__(self, c_in: int, c_m: int, names: tuple[str, str]) -> None:
        super().__init__()
        self.add_module(names[0], Linear(c_in, c_m, init="relu"))
        self.add_module(names[1], Linear(c_m, c_m, init="relu"))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.children()
        return second(first(x).relu())


class TemplateEmbedder(PolicyModule):
    def __init__(self, config: ConfigDict, c_m: int, c_z: int, is_multimer: bool) -> None:
        super().__init__()
        self.config, self.is_multimer = config, is_multimer
        bins, c_t = config.distogram.no_bins, config.template_pair_stack.c_t
        self.template_pair_stack = TemplatePairStack(**config.template_pair_stack)
        self.template_pair_embedder: nn.Module
        if is_multimer:
            self.template_pair_embedder = MultimerPairEmbedder(bins, c_z, c_t)
            self.linear_t = Linear(c_t, c_z, init="relu")
            row_features, names = 34, ("template_single_embedder", "template_projector")
        else:
            self.template_pair_embedder = MonomerPairEmbedder(bins, c_t)
            attention = config.template_pointwise_attention
            self.template_pointwise_att = TemplatePointwiseAttention(
                c_t, c_z, attention.c_hidden, attention.no_heads
            )
            row_features, names = 57, ("linear_1", "linear_2")
        if config.embed_angles:
            self.template_single_embedder = RowEmbedder(row_features, c_m, names)

    def _per_template(
        self, embed: Callable[[TemplateAtoms], Tensor], atoms: TemplateAtoms, z: Pair
    ) -> TemplatePairs:
        """All templates at once, or one by one where a long prediction would spend its memory."""
        size = atoms.aatype.shape[1] * z.numel() * z.element_size()
        if torch.is_grad_enabled() or size <= tiling_for(self.policy, z.device).size:
            return embed(atoms)
        slots = zip(*(tensor.split(1, 1) for tensor in atoms), strict=True)
        return torch.cat([embed(TemplateAtoms(*slot)) for slot in slots], 1)

    @compilable
    def _embed_pairs(self, atoms: TemplateAtoms, *context: Tensor) -> TemplatePairs:
        geometry = features.pair_geometry(atoms, self.config)
        return self.template_pair_embedder(geometry, atoms.aatype, *context)

    def forward(
        self, batch: Mapping[str, Tensor], z: Pair, pair_mask: PairMask
    ) -> tuple[Pair, tuple[Tensor, Tensor] | None]:
        """Return the update of `z`, and the templates' MSA rows with their mask."""
        atoms = TemplateAtoms.from_batch(batch)
        context = (z, same_id(batch["asym_id"])) if self.is_multimer else ()

        def embed(some: TemplateAtoms) -> Tensor:
            return self.template_pair_stack(self._embed_pairs(some, *context), pair_mask)

        return self._merge(self._per_template(embed, atoms, z), z, atoms, batch)

    @compilable
    def _merge(
        self, t: TemplatePairs, z: Pair, atoms: TemplateAtoms, batch: Mapping[str, Tensor]
    ) -> tuple[Pair, tuple[Tensor, Tensor] | None]:
        if self.is_multimer:
            # The released weights count the blank slots too.
            update = self.linear_t(t.mean(1).relu())
        else:
            update = self.template_pointwise_att(t, z, batch["template_mask"])
        if not self.config.embed_angles:
            return update, None
        if self.is_multimer:
            rows, mask = features.multimer_row_features(atoms)
        else:
            rows, mask = features.monomer_row_features(atoms, batch)
        return update, (self.template_single_embedder(rows), mask)
