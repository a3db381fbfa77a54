"""A skipped step is named in the log and saved, with all that replay.py needs to repeat it."""

import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path

from openfold.errors import InputError
from openfold.settings.storage import config_to_dict
from openfold.training.module import AlphaFoldModule, StepCallback, StepResult
from openfold.training.storage.checkpoints import write_tensors

log = logging.getLogger(__name__)

STATE_FILE = "state.pt"
_MOST_NAMES = 16


class SkippedSteps(StepCallback):
    def __init__(self, root: Path) -> None:
        self._root = root

    def after_step(self, module: AlphaFoldModule, result: StepResult) -> None:
        if result.verdict.is_clean:
            return
        folder = self._root / f"step_{module.progress.step:08d}"
        keep = module.config.guard.saved_batches
        findings, seeds = [], {}
        own = () if module.ranks.shards.rank else result.data.micro_batches  # once for each group
        for index, batch in enumerate(own):
            found = _findings(module, result, index)
            findings += found
            if found and keep:
                name = f"rank{module.ranks.rank}_batch{index}.safetensors"
                seeds[name] = result.dropout_seeds[index]
                _try_saving(batch.save, folder / name)
        shares = module.ranks.collect((findings, seeds))
        if not module.ranks.is_first:
            return
        saved = f" Saved for `openfold replay {folder}`." if keep else ""
        cause = _cause(module, result, [text for share, _ in shares for text in share])
        log.warning("Step %d is skipped: %s.%s", module.progress.step, cause, saved)
        if keep:
            state = {
                "config": config_to_dict(module.config),
                "weights": module.model.state_dict(),  # unchanged, since the update was skipped
                "loss_scale": result.loss_scale / len(result.data.micro_batches),
                "extra_losses": list(module.strategy.extra_losses),
                "dropout_seeds": {
                    name: seed for _, share in shares for name, seed in share.items()
                },
            }
            _try_saving(lambda path: write_tensors(state, path), folder / STATE_FILE)
            others = sorted(set(self._root.glob("step_*")) - {folder}, reverse=True)
            for old in others[keep - 1 :]:
                shutil.rmtree(old, ignore_errors=True)


def _findings(module: AlphaFoldModule, result: StepResult, index: int) -> list[str]:
    """The chains of a micro-batch that are to blame: all, if only the pooled gradient is bad."""
    values = {name: value.tolist() for name, value in result.values[index].items()}
    findings = []
    for sample, chain in enumerate(result.data.micro_batches[index].names):
        loss = values["loss"][sample]
        if result.verdict.loss_is_finite:
            findings.append(f"{chain} (loss {loss:.4g})")
        elif not math.isfinite(loss):
            terms = [
                name
                for name in values
                if name in (*module.config.loss, *module.strategy.extra_losses)
            ]
            bad = [name for name in terms if not math.isfinite(values[name][sample])]
            where = f"on rank {module.ranks.rank}"
            findings.append(f"{chain} {where} (loss {loss}, from {', '.join(bad) or 'the sum'})")
    return findings


def _cause(module: AlphaFoldModule, result: StepResult, findings: list[str]) -> str:
    more = len(findings) - _MOST_NAMES
    chains = ", ".join(findings[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
    if not result.verdict.loss_is_finite:
        return f"the loss is not finite for {chains}"
    if module.config.globals.precision == "16":
        scales = f"loss scale {result.loss_scale:g}, next {module.scaler.scale:g}"
        return f"the fp16 gradient overflowed ({scales}) for {chains}"
    return f"the gradient is not finite for {chains}"


def _try_saving(save: Callable[[Path], None], path: Path) -> None:
    try:
        save(path)
    except (OSError, InputError) as error:
        log.warning("The skipped step could not be saved to %s: %s", path, error)
