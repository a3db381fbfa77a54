"""What a run starts from, and the settings that follow from that."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from openfold.allowed import AUTO
from openfold.config import Settings, assign, model_config, settle_auto
from openfold.errors import InputError
from openfold.files import PathLike
from openfold.settings import baseline
from openfold.settings.keys import flatten
from openfold.settings.overrides import apply_overrides
from openfold.settings.storage import stored_settings
from openfold.training.planning import example
from openfold.training.ranks.cluster import is_requeued
from openfold.training.storage.checkpoints import Checkpoint, newest_checkpoint, read_checkpoint
from openfold.training.storage.origin import INIT_WEIGHTS, ORIGIN
from openfold.training.storage.run_folder import RunFolder
from openfold.weights.architecture import architecture_of
from openfold.weights.identity import tensors_sha256
from openfold.weights.loading import LoadedWeights, read_weights, settings_for

log = logging.getLogger(__name__)

DEFAULT_PRESET = "initial_training"
PRECISION, CHECKPOINTING = "globals.precision", "globals.blocks_per_ckpt"


@dataclass(frozen=True)
class Start:
    """What a run starts from. A checkpoint goes before weights; with neither, it is new."""

    checkpoint: Checkpoint | None = None
    weights: LoadedWeights | None = None
    partial_weights: bool = False
    trust_pickle: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Each rank reads the files itself, which beats sending it gigabytes."""
        checkpoint = self.checkpoint and (self.checkpoint.path, self.checkpoint.known_to_be_newest)
        weights = self.weights.source if self.weights and not checkpoint else None
        return _read_again, (checkpoint, weights, self.partial_weights, self.trust_pickle)


def _read_again(checkpoint: Any, weights: str | None, partial: bool, trust_pickle: bool) -> Start:
    if checkpoint:
        path, is_newest = checkpoint
        checkpoint = Checkpoint(path, read_checkpoint(path, verify=False).state, is_newest)
    loaded = read_weights(weights, trust_pickle) if weights else None
    return Start(checkpoint, loaded, partial, trust_pickle)


def find_start(
    folder: RunFolder,
    resume: PathLike | None,
    weights: PathLike | None,
    partial_weights: bool,
    trust_pickle: bool,
) -> Start:
    checkpoint = None
    if resume == "auto" or is_requeued():
        checkpoint = newest_checkpoint(folder.checkpoints)
        if checkpoint is None:
            log.info("There is no checkpoint in %s yet.", folder.checkpoints)
    if checkpoint is None and resume and resume != "auto":
        checkpoint = read_checkpoint(Path(resume).expanduser())
    if checkpoint and weights and not Path(weights).expanduser().exists():
        log.warning("%s is not there, but the run goes on from its checkpoint.", weights)
        weights = None
    loaded = read_weights(weights, trust_pickle) if weights else None
    if checkpoint and loaded:
        _check_same_weights(checkpoint, loaded)
    return Start(checkpoint, loaded, partial_weights, trust_pickle)


def _check_same_weights(checkpoint: Checkpoint, weights: LoadedWeights) -> None:
    """A new experiment that was given an old folder must not pass the old run off as its own."""
    origin = checkpoint.state.get(ORIGIN, {})
    if INIT_WEIGHTS not in origin:
        return
    then = origin[INIT_WEIGHTS]
    if then and then["tensors_sha256"] == tensors_sha256(weights.state_dict):
        return
    began = f"from other weights ({then['file']}, as it was then)" if then else "from scratch"
    fact = f"The run of {checkpoint.path} started {began}, and not from {weights.source}."
    if not is_requeued():
        raise InputError(
            f"{fact} Give another output folder to start from these, or leave them out to "
            "continue that run."
        )
    log.warning("%s The requeued job goes on from its checkpoint.", fact)


class Base(NamedTuple):
    """The config that a run's own settings go on top of. It may still hold "auto"."""

    config: ConfigDict
    baseline: Settings  # its preset, as config.py had it when the run began
    default_precision: str | None = None  # what "auto" is, in place of the hardware's best


def base_for(start: Start, preset: str | None, is_example: bool = False) -> Base:
    """A resumed run's stored settings; else the preset that is named; else that of the weights."""
    checkpoint, weights = start.checkpoint, start.weights
    if checkpoint and preset in (None, checkpoint.config.preset):
        return _resumed(checkpoint, preset is not None, is_example)
    if preset is None and weights and not weights.config.preset.startswith("model_"):
        config = settings_for(weights, train=True, partial=start.partial_weights)
        if is_example:
            apply_overrides(config, example.settings())
    else:
        if preset is None and weights:
            config = _for_finetuning(weights)
        else:
            name = preset or (example.PRESET if is_example else DEFAULT_PRESET)
            config = model_config(name, train=True)
        if is_example:
            apply_overrides(config, example.settings())
        if weights:
            config = settings_for(weights, config, train=True, partial=start.partial_weights)
    today = baseline.preset_today(config.preset) or baseline.preset_today(DEFAULT_PRESET)
    for key in (PRECISION, CHECKPOINTING):
        assign(config, key, today[key])
    stored_precision = checkpoint.config.globals.precision if checkpoint else None
    return Base(config, today, stored_precision)


def _for_finetuning(weights: LoadedWeights) -> ConfigDict:
    """DeepMind's presets are for prediction: up to 20 recycles, and MSAs of 5,120 rows."""
    own = weights.config
    name = "multimer_finetuning" if own.globals.is_multimer else DEFAULT_PRESET
    config, chosen = model_config(name, train=True), {k: own[k] for k in weights.edits.chosen}
    if own.model.heads.tm.enabled:
        chosen |= {"model.heads.tm.enabled": True, "loss.tm.weight": own.loss.tm.weight}
    return apply_overrides(config, chosen)


def _resumed(checkpoint: Checkpoint, names_preset: bool, is_example: bool) -> Base:
    """Naming the preset again drops what the run had set on top, unless that is repeated too."""
    config, state = checkpoint.config, checkpoint.state
    stored, in_file = flatten(config), stored_settings(state["config"])
    saved = {key: value for key, value in stored.items() if key in in_file}
    then = baseline.preset_when_saved(saved, state.get(baseline.PRESET_VALUES))
    if names_preset:
        for key in then.keys() - architecture_of(config).keys():
            assign(config, key, then[key])
        for key in architecture_of(config):  # a key may be linked to one of the network's
            assign(config, key, stored[key])
        if is_example:
            apply_overrides(config, example.settings(stored["optimizer.name"]))
    if then[PRECISION] == AUTO:  # it comes back as the default, below a DeepSpeed config's
        assign(config, PRECISION, AUTO)
    if then[CHECKPOINTING] == AUTO and config[CHECKPOINTING] == 1:
        assign(config, CHECKPOINTING, AUTO)
    today = baseline.preset_today(config.preset)
    added = {key: today[key] for key in today.keys() - then.keys()}
    return Base(config, added | then, stored[PRECISION])


def say_what_a_resume_ignores(config: ConfigDict, then: Settings) -> None:
    settings = flatten(settle_auto(config))
    edits = baseline.edits_since(then)
    if ignored := {k: (settings[k], v) for k, v in edits.items() if v not in (settings[k], AUTO)}:
        log.warning(
            "A resumed run keeps its settings, so these edits of config.py are ignored. To take "
            "one, pass it with --set:%s",
            baseline.listed(ignored, "{}, not {}"),
        )
