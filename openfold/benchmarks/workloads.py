"""The work that is measured. Each builder makes the network and inputs, and returns one run."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from openfold.benchmarks.case import PEER, PEER_INSTALL, Case
from openfold.config import model_config
from openfold.errors import InputError
from openfold.features import Batch, pad_and_stack
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.evoformer import EvoformerStack
from openfold.model.model import AlphaFold
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.ops.precision import compute_precision
from openfold.settings.overrides import apply_overrides
from openfold.training.objective import Objective
from openfold.training.optimizers.adam import FusedAdam, squared_norm
from openfold.training.optimizers.ema import WeightAverage

Run = Callable[[], None]
Network = TypeVar("Network", bound=nn.Module)
SHORT_CHAINS = (40, 48, 56, 64)
EXTRA_ROWS_PER_CLUSTER = 4


def config_for(case: Case) -> ConfigDict:
    """A block stores its activations. The others checkpoint, as `train=True` sets it."""
    settings = {
        "globals.precision": case.precision,
        "globals.backend": case.backend,
        "globals.dropout": case.dropout,
        "globals.compile": case.compile,
        "globals.keep_intermediates": case.keep_intermediates,
    }
    if case.work in ("batched", "singly"):
        return apply_overrides(model_config("tiny"), settings)
    settings |= {
        "model.evoformer_stack.no_blocks": case.blocks,
        "data.train.crop_size": case.residues,
        "data.train.max_msa_clusters": case.rows,
        "data.train.max_extra_msa": EXTRA_ROWS_PER_CLUSTER * case.rows,
        "data.common.max_recycling_iters": 0,
    }
    train = case.work in ("stack", "step") and case.backend != "reference"
    return apply_overrides(model_config("finetuning_ptm", train=train), settings)


def policy_for(case: Case, config: ConfigDict) -> ExecutionPolicy:
    return replace(ExecutionPolicy.from_config(config.globals), tile_bytes=case.tile_bytes)


def build(case: Case, update: bool = True) -> Run:
    """Without `update`, a step ends after its backward pass."""
    config = config_for(case)
    if case.work in ("block", "stack", "inference"):
        return _evoformer_run(case, config)
    with torch.device(case.device):
        model = randomize_(AlphaFold(config))
    _set_up(model, case, policy_for(case, config))
    step = training_step(model, config, update)
    if case.work == "step":
        return partial(step, _batch(config, case.residues, case.device))
    batches = [_batch(config, length, case.device) for length in SHORT_CHAINS]
    if case.work == "batched":
        batches = [pad_and_stack([{k: v[0] for k, v in b.items()} for b in batches])]

    def run() -> None:
        for batch in batches:
            step(batch)

    return run


def _set_up(network: nn.Module, case: Case, policy: ExecutionPolicy) -> None:
    set_policy(network, policy)
    for part in network.modules() if case.edited else ():
        if isinstance(part, nn.LayerNorm):  # every sublayer has one
            part.eps *= 2


def _batch(config: ConfigDict, residues: int, device: str) -> Batch:
    shape = Shape.largest(config, "train", residues)
    return synthetic_batch(config, shape, labels=True, device=device)


def training_step(model: AlphaFold, config: ConfigDict, update: bool) -> Callable[[Batch], None]:
    """What the trainer does with a batch: losses, metrics, clipping, Adam and the average."""
    objective = Objective(model, config)
    if not update:
        return lambda batch: objective(batch)[0].backward()
    average = WeightAverage(model, config.ema.decay)
    optimizer, limit = FusedAdam(model.parameters(), config.optimizer), config.optimizer.clip_norm
    optimizer.reset_state(0)
    optimizer.set_rate(1e-6)  # random labels must not drive the numbers out of range

    def step(batch: Batch) -> None:
        objective(batch)[0].backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        torch._foreach_mul_(gradients, limit / max(limit, squared_norm(gradients).item() ** 0.5))
        del gradients
        optimizer.step()
        optimizer.zero_grad()
        average.update()

    return step


@torch.no_grad()
def randomize_(model: Network) -> Network:
    """Random matrices, since those that start at zero would leave most gradients zero."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.5 / parameter.shape[-1] ** 0.5)
    return model


def real_mask(*sizes: int) -> Tensor:
    """A tenth of each of two axes is masked, as in a padded batch, and always the same tenth."""
    rows, residues = (
        (torch.randperm(size, generator=torch.Generator().manual_seed(0)) >= size // 10).float()
        for size in sizes
    )
    return rows.outer(residues)[None]


def _evoformer_run(case: Case, config: ConfigDict) -> Run:
    settings, policy = config.model.evoformer_stack, policy_for(case, config)
    device, train = torch.device(case.device), case.work != "inference"
    options: dict[str, object] = {}
    with device:
        if case.implementation == PEER:
            stack = peer_stack(case, settings, policy)
            options = {"chunk_size": case.chunk_size, "inplace_safe": not train}
        else:
            stack = EvoformerStack(**settings)
            _set_up(stack, case, policy)
        randomize_(stack).train(train)
        m = torch.randn(1, case.rows, case.residues, settings.c_m, dtype=policy.compute_dtype)
        z = torch.randn(1, case.residues, case.residues, settings.c_z, dtype=m.dtype)
    masks = {
        "msa_mask": real_mask(*m.shape[1:3]).to(m),
        "pair_mask": real_mask(*z.shape[1:3]).to(m),
    }
    upstream = [torch.randn_like(x) for x in (m, z)] if train else []

    def forward(*state: Tensor) -> tuple[Tensor, ...]:
        with compute_precision(policy, device):
            return stack(*state, **masks, **options)[:2]

    def learn() -> None:
        outputs = forward(m.detach().requires_grad_(), z.detach().requires_grad_())
        torch.autograd.backward(outputs, upstream)
        stack.zero_grad()

    @torch.no_grad()
    def predict() -> None:
        # Ours copies its inputs before it works in place, so the peer gets copies too.
        forward(*(x.clone() if case.implementation == PEER else x for x in (m, z)))

    return learn if train else predict


def peer_stack(case: Case, settings: ConfigDict, policy: ExecutionPolicy) -> nn.Module:
    if case.peer_folder:
        sys.path.append(case.peer_folder)
    try:
        from openfold3.core.model.latent.evoformer import EvoformerStack as PeerStack
    except ImportError as error:
        raise InputError(
            f"The peer cannot be imported ({error}). Install it into a folder with "
            f"'{PEER_INSTALL}', and pass --peer DIR."
        ) from None
    dropout = {} if case.dropout else {"msa_dropout": 0.0, "pair_dropout": 0.0}
    return PeerStack(
        **(settings.to_dict() | dropout),
        transition_type="relu",
        blocks_per_ckpt=policy.blocks_per_ckpt,
        use_reentrant=False,
        inf=1e4 if case.precision == "16" else 1e9,
        eps=1e-8,
    )
