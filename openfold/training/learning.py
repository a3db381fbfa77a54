"""Whether a run can learn: which chains teach the confidence heads, and what gets a gradient."""

import logging
from collections.abc import Mapping

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import nn

from openfold.data.loading.chain_set import ChainSet
from openfold.data.sources import Kind
from openfold.errors import InputError
from openfold.features import select_pass
from openfold.losses.total import AlphaFoldLoss
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.model import AlphaFold
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.weights.names import summarize

log = logging.getLogger(__name__)

_CONFIDENCE_LOSSES = ("plddt_loss", "experimentally_resolved", "tm")
_PROBE = Shape(residues=4, clusters=2, extra_rows=2, templates=1, passes=1)


def check_learning(
    model: nn.Module, config: ConfigDict, sets: Mapping[Kind, ChainSet], is_scripted: bool
) -> None:
    """Refuse a run in which no loss that has a weight and labels reaches a trained parameter.

    A script's losses and callbacks may need real batches or change the losses' weights, so such a
    run is left to `GradientWatch`.
    """
    unlabelled = _losses_without_labels(config, sets)
    if is_scripted or type(model) is not AlphaFold:
        return
    weighted = [k for k, x in config.loss.items() if isinstance(x, ConfigDict) and x.get("weight")]
    taught = [name for name in weighted if name not in unlabelled]
    trained = [name for name, x in model.named_parameters() if x.requires_grad]
    nothing_frozen = len(trained) == len(list(model.parameters()))
    if taught and (nothing_frozen or _reach_a_trained_parameter(model, taught)):
        return
    causes = [f"loss.{name} {unlabelled[name]}." for name in weighted if name in unlabelled]
    if taught:
        causes.append(
            f"The losses that are left ({', '.join(taught)}) do not depend on what is trained "
            f"({summarize(trained)}). Check --freeze, finetune.lora_targets and the loss weights."
        )
    lines = causes or ["Every loss has a weight of 0."]
    raise InputError("\n  ".join(["No trained parameter can get a gradient:", *lines]))


def _losses_without_labels(config: ConfigDict, sets: Mapping[Kind, ChainSet]) -> dict[str, str]:
    """Each with the reason. Also says how many chains the limits on resolution leave out."""
    unlabelled = {}
    if config.data.train.masked_msa_replace_fraction == 0:
        unlabelled["masked_msa"] = "has no labels: data.train.masked_msa_replace_fraction is 0"
    resolutions = sets["train"].catalog.resolutions
    distilled = config.data.train.distillation_prob if "distillation" in sets else 0
    # A predicted structure counts as having no resolution.
    drawn = np.append(resolutions if distilled < 1 else [], [0] * (distilled > 0))
    by_limits: dict[tuple[float, float], list[str]] = {}
    for name in _CONFIDENCE_LOSSES:
        if (loss := config.loss[name]).weight:
            by_limits.setdefault((loss.min_resolution, loss.max_resolution), []).append(name)
    for limits, names in by_limits.items():
        low, high = np.array(limits, np.float32)  # as the losses compare them
        if not ((drawn >= low) & (drawn <= high)).any():
            why = f"has no labels: no chain has a resolution of {low:g} to {high:g} Å"
            unlabelled |= dict.fromkeys(names, why)
        _say_chains_left_out(resolutions, low, high, names)
    return unlabelled


def _say_chains_left_out(
    resolutions: np.ndarray, low: float, high: float, losses: list[str]
) -> None:
    left_out = resolutions[(resolutions < low) | (resolutions > high)]
    if not len(left_out):
        return
    limits = ["min_resolution=0"] * bool(left_out.min() < low)
    limits += [f"max_resolution={np.ceil(left_out.max()):g}"] * bool(left_out.max() > high)
    log.log(
        logging.WARNING if 2 * len(left_out) > len(resolutions) else logging.INFO,
        "%s of %s training chain(s) do not train the confidence heads, which learn from "
        "resolutions of %g to %g Å; %s of them have no resolution record. To include them: %s",
        *(f"{len(left_out):,}", f"{len(resolutions):,}", low, high, f"{(left_out == 0).sum():,}"),
        " ".join(f"--set loss.{name}.{limit}" for name in losses for limit in limits),
    )


def _reach_a_trained_parameter(model: AlphaFold, losses: list[str]) -> bool:
    """Autograd is asked, on a few residues, since an edit of the network may rewire anything."""
    config, policy, was_training = model.config, model.policy, model.training
    device = next(model.parameters()).device
    set_policy(model.eval(), ExecutionPolicy(backend="reference"))
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            batch = synthetic_batch(config, _PROBE, labels=True, device=device)
            terms = AlphaFoldLoss(config.loss).per_sample(model(batch), select_pass(batch, -1))
    except Exception:  # an edited network need not take made-up input; the real steps will tell
        return True
    finally:
        set_policy(model.train(was_training), policy)
    return any(terms[name].requires_grad for name in losses if name in terms)


class GradientWatch(StepCallback):
    """Ends a job whose gradient has been exactly 0 at every step, whatever the cause."""

    def __init__(self) -> None:
        self._steps_without: int | None = 0  # None once there has been a gradient

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        if self._steps_without is None or not result.verdict.is_clean:
            return
        if result.verdict.grad_norm > 0:
            self._steps_without = None
            return
        steps = self._steps_without = self._steps_without + 1
        was_whole_run = (
            steps == module.progress.updates and module.progress.step >= module.last_step
        )
        if was_whole_run or steps >= module.config.guard.max_steps_without_gradient:
            module.failure = module.failure or InputError(
                f"No trained parameter got a gradient in {steps} step(s), so nothing was learnt. "
                f"Trained: {summarize(list(module.strategy.parameters))}. Check that the data has "
                "what they read (templates, alignments, a resolution), that their losses have a "
                "weight, and that no frozen layer after them is untrained. If few chains can "
                "teach them, raise --max_steps and guard.max_steps_without_gradient."
            )
