"""AlphaFold2 and AlphaFold-Multimer: the passes through the network (Algorithms 2, 30 and 31)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import tree
from jaxtyping import Bool, Float
from ml_collections import ConfigDict
from torch import Tensor

from openfold import features
from openfold.execution.compiling import begin_replay, compilable, replays_graphs
from openfold.execution.packing import sharing_weights
from openfold.execution.sharding.batches import gather_small, spread_features
from openfold.execution.sharding.group import Shardable
from openfold.execution.sharding.tensor import ROWS, spread, whole
from openfold.features import Batch
from openfold.geometry.atoms import atom14_masks, atom14_to_atom37, pseudo_beta
from openfold.geometry.vectors import distances, masked_mean, pair_mask
from openfold.model.embedders import ExtraMSAEmbedder, InputEmbedder, RecyclingEmbedder
from openfold.model.evoformer import EvoformerStack, ExtraMSAStack
from openfold.model.heads import AuxiliaryHeads
from openfold.model.primitives import one_hot
from openfold.model.structure_module import StructureModule
from openfold.model.template import TemplateEmbedder
from openfold.np import residue_constants as rc
from openfold.ops.policy import ExecutionPolicy, PolicyModule, set_policy
from openfold.ops.precision import compute_precision
from openfold.settings.checks import check_config
from openfold.settings.legacy import without_meaningless
from openfold.settings.rules import declared_rules

_MSA_LETTERS = 23  # with X, the gap and the mask token


class Trunk(NamedTuple):
    msa: Float[Tensor, "batch seq res c_m"]
    pair: Float[Tensor, "batch res res c_z"]
    single: Float[Tensor, "batch res c_s"]


class Recycled(NamedTuple):
    first_row: Float[Tensor, "batch res c_m"]
    pair: Float[Tensor, "batch res res c_z"]
    positions: Float[Tensor, "batch res 37 3"]


class AlphaFold(PolicyModule, Shardable):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        check_config(config)
        self.config = config
        settings = config.globals
        parts = without_meaningless(config.model, "model", declared_rules())
        self.is_multimer = settings.is_multimer
        self.input_embedder = InputEmbedder(**parts.input_embedder)
        self.recycling_embedder = RecyclingEmbedder(**parts.recycling_embedder)
        self.template_embedder = None
        if parts.template.enabled:
            widths = settings.c_m, settings.c_z
            self.template_embedder = TemplateEmbedder(parts.template, *widths, self.is_multimer)
        if parts.extra_msa.enabled:
            self.extra_msa_embedder = ExtraMSAEmbedder(**parts.extra_msa.extra_msa_embedder)
            self.extra_msa_stack = ExtraMSAStack(**parts.extra_msa.extra_msa_stack)
        self.evoformer = EvoformerStack(**parts.evoformer_stack)
        self.structure_module = StructureModule(**parts.structure_module)
        self.aux_heads = AuxiliaryHeads(parts.heads)
        set_policy(self, ExecutionPolicy.from_config(settings))

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        """Run a pass for each entry of the batch's last axis. Only the last one has gradients.

        The batch may be ours or upstream's; see `features.standardize`.
        """
        batch, batched = features.standardize(batch)
        features.validate(batch)
        if replays_graphs(self.policy, self):
            begin_replay(self)
        batch |= atom14_masks(batch["aatype"])
        with compute_precision(self.policy, batch["aatype"].device), sharing_weights(self.policy):
            outputs = self._recycle(batch)
            outputs["seq_mask"] = batch["seq_mask"]
            if self.is_multimer:
                outputs["asym_id"] = batch["asym_id"]
            outputs |= self.aux_heads(outputs)
        outputs = gather_small(outputs, self.shards)
        return outputs if batched else _without_batch_axis(outputs)

    def _recycle(self, batch: Batch) -> dict[str, Any]:
        passes = features.count_passes(batch)
        tolerance = self.config.model.recycle_early_stop_tolerance
        # The labels belong to the last pass, so only a prediction may stop before it.
        may_stop = tolerance >= 0 and not self.training and "true_msa" not in batch
        settled = torch.zeros_like(batch["aatype"][:, 0], dtype=torch.bool)
        recycles = torch.zeros_like(batch["aatype"][:, 0])
        previous, kept = self._nothing_recycled(batch), None
        for index in range(passes):
            last = index == passes - 1
            with torch.set_grad_enabled(last and torch.is_grad_enabled()):
                inputs = spread_features(features.select_pass(batch, index), self.shards)
                trunk = self._trunk(inputs, previous)
                if kept is not None:
                    trunk = Trunk(*tree.map_structure(_chooser(settled), kept, trunk))
                outputs = self._structure(trunk, batch)
            positions = outputs["final_atom_positions"]
            recycles = recycles.where(settled, index)
            if may_stop and index > 0:
                settled |= _movement(previous.positions, positions, batch["seq_mask"]) <= tolerance
                settled = self.shards.from_first(settled)
                # A sample that has settled keeps its result while its neighbours go on.
                last, kept = last or bool(settled.all()), trunk if settled.any() else None
            if last:
                break
            previous = Recycled(trunk.msa[:, 0].clone(), trunk.pair, positions)
            del trunk, outputs
        return outputs | {"num_recycles": recycles}

    def _nothing_recycled(self, batch: Batch) -> Recycled:
        mask, settings = batch["seq_mask"], self.config.globals
        zero = mask.new_zeros((), dtype=self.policy.compute_dtype)
        return Recycled(
            zero.expand(*mask.shape, settings.c_m),
            spread(zero.expand(*mask.shape, mask.shape[-1], settings.c_z), self.shards, ROWS),
            mask.new_zeros((*mask.shape, rc.atom_type_num, 3)),
        )

    @compilable
    def _embed(self, batch: Batch, previous: Recycled) -> tuple[Tensor, Tensor]:
        chains = None
        if self.is_multimer:
            chains = batch["asym_id"], batch["entity_id"], batch["sym_id"]
        m, z = self.input_embedder(
            batch["target_feat"], batch["residue_index"], batch["msa_feat"], chains
        )
        beta, _ = pseudo_beta(batch["aatype"], previous.positions)
        row_update, z_update = self.recycling_embedder(previous.first_row, previous.pair, beta)
        return torch.cat([m[:, :1] + row_update[:, None], m[:, 1:]], 1), z + z_update

    @compilable
    def _embed_extra_msa(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        return self.extra_msa_embedder(_extra_msa_features(batch, dtype))

    def _trunk(self, batch: Batch, previous: Recycled) -> Trunk:
        residues = batch["seq_mask"]
        msa_mask, pairs = batch["msa_mask"] * residues[:, None], pair_mask(residues)
        m, z = self._embed(batch, previous)
        clusters = m.shape[1]
        if self.template_embedder is not None:
            update, rows = self.template_embedder(batch, z, pairs)
            z = z + update
            if rows is not None:
                m, msa_mask = torch.cat([m, rows[0]], 1), torch.cat([msa_mask, rows[1]], 1)
            del update, rows
        if self.config.model.extra_msa.enabled:
            extra = self._embed_extra_msa(batch, m.dtype)
            z = self.extra_msa_stack(extra, z, batch["extra_msa_mask"] * residues[:, None], pairs)
            del extra
        m, z, s = self.evoformer(m, z, msa_mask=msa_mask, pair_mask=pairs)
        return Trunk(m[:, :clusters], z, whole(s))

    @compilable
    def _structure(self, trunk: Trunk, batch: Batch) -> dict[str, Any]:
        outputs: dict[str, Any] = {
            "msa": trunk.msa,
            "pair": trunk.pair.float(),
            "single": trunk.single.float(),
        }
        sm = self.structure_module(outputs, batch["aatype"], batch["seq_mask"])
        return outputs | {
            "sm": sm,
            "final_atom_positions": atom14_to_atom37(sm["positions"][-1], batch),
            "final_atom_mask": batch["atom37_atom_exists"] * batch["seq_mask"][..., None],
            "final_affine_tensor": sm["frames"][-1],
        }


def _extra_msa_features(batch: Batch, dtype: torch.dtype) -> Float[Tensor, "batch extra res 25"]:
    if "extra_deletion_value" in batch:
        deletions = [batch["extra_has_deletion"], batch["extra_deletion_value"]]
    else:
        counts = batch["extra_deletion_matrix"]
        deletions = [counts.clamp(0, 1), (counts / 3).atan() * (2 / math.pi)]
    letters = one_hot(batch["extra_msa"], _MSA_LETTERS, dtype)
    return torch.cat([letters, torch.stack(deletions, -1).to(dtype)], -1)


def _movement(before: Tensor, after: Tensor, mask: Tensor) -> Float[Tensor, " batch"]:
    """The RMS change of the Cα distances."""
    old, new = (atoms[..., rc.atom_order["CA"], :] for atoms in (before, after))
    change = distances(old, old) - distances(new, new)
    return masked_mean(pair_mask(mask), change.square(), (-1, -2)).sqrt()


def _chooser(first: Bool[Tensor, " batch"]) -> Any:
    return lambda a, b: torch.where(first.view(-1, *[1] * (a.ndim - 1)), a, b)


def _without_batch_axis(outputs: dict[str, Any]) -> dict[str, Any]:
    sm = {name: x[0] if name == "single" else x[:, 0] for name, x in outputs.pop("sm").items()}
    return {name: x[0] if x.ndim else x for name, x in outputs.items()} | {"sm": sm}
