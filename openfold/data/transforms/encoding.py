"""The model's input features (supplement, Table 1), on any device and without a host sync."""

import math

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from openfold.data.transforms.msa import TOKENS

MSA_CHANNELS = 2 * TOKENS + 3
_RESIDUE_TYPES = 21
# Clusters are summed in fixed point: unlike a float scatter on a GPU, that repeats exactly.
_ONE = 1 << 36


def one_hot(tokens: Integer[Tensor, "*shape"], classes: int) -> Float[Tensor, "*shape classes"]:
    return (tokens[..., None] == torch.arange(classes, device=tokens.device)).float()


def has_deletion(deletions: Tensor) -> Tensor:
    return deletions.float().clamp(max=1)


def deletion_value(deletions: Tensor) -> Tensor:
    return torch.atan(deletions.float() / 3) * (2 / math.pi)


def target_feat(
    aatype: Integer[Tensor, "*batch res"], multimer: bool
) -> Float[Tensor, "*batch res channels"]:
    """The monomer model's first channel flags a domain break, which a chain never has."""
    features = one_hot(aatype, _RESIDUE_TYPES)
    return features if multimer else torch.nn.functional.pad(features, (1, 0))


def summarize_clusters(
    centres: Integer[Tensor, "batch clusters res"],
    centre_deletions: Integer[Tensor, "batch clusters res"],
    members: Integer[Tensor, "batch members res"],
    member_deletions: Integer[Tensor, "batch members res"],
    clusters: Integer[Tensor, "batch members"],
    ties: Integer[Tensor, "batch members"],
    centre_divisor: Integer[Tensor, " batch"],
) -> tuple[Float[Tensor, "batch clusters res 23"], Float[Tensor, "batch clusters res"]]:
    """Each cluster's profile and mean deletion count, its centre included.

    A member counts `1 / ties`, or nothing where `ties` is 0. A centre counts
    `1 / centre_divisor`.
    """
    batch, count, width = centres.shape
    device = centres.device
    weight = (_ONE // ties.long().clamp(min=1) * (ties > 0))[..., None]
    cluster = clusters.long()[..., None]
    centre_weight = (_ONE // centre_divisor.long()).view(batch, 1, 1)
    size = centre_weight.repeat(1, count, 1).scatter_add_(1, cluster, weight)

    counts = torch.zeros((batch, count, width, TOKENS), dtype=torch.int64, device=device)
    counts.scatter_(-1, centres.long()[..., None], centre_weight.expand_as(centres)[..., None])
    cells = (cluster * (width * TOKENS) + torch.arange(width, device=device) * TOKENS).add_(members)
    counts.view(batch, -1).scatter_add_(1, cells.flatten(1), weight.expand_as(cells).flatten(1))

    deletions = centre_deletions * centre_weight
    deletions.scatter_add_(1, cluster.expand_as(members), member_deletions * weight)
    return counts.float().div_(size.float()[..., None]), deletions.float() / size.float()


def msa_feat(
    centres: Integer[Tensor, "*batch clusters res"],
    deletions: Integer[Tensor, "*batch clusters res"],
    profile: Float[Tensor, "*batch clusters res 23"],
    deletion_mean: Float[Tensor, "*batch clusters res"],
    out: Float[Tensor, "*batch clusters res 49"] | None = None,
) -> Float[Tensor, "*batch clusters res 49"]:
    parts = [
        one_hot(centres, TOKENS),
        has_deletion(deletions)[..., None],
        deletion_value(deletions)[..., None],
        profile,
        deletion_value(deletion_mean)[..., None],
    ]
    return torch.cat(parts, dim=-1, out=out)
