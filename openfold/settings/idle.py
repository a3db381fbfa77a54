"""Settings that cannot matter in a run. Each cause is answered in one line."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from openfold.config import Settings
from openfold.settings.baseline import preset_in_version_1, preset_today, version_1
from openfold.settings.keys import flatten
from openfold.settings.legacy import RENAMED, say_once
from openfold.settings.rules import linked_keys

_MODES = ("train", "eval", "predict")
_MOST_NAMED = 4
_DROPOUT_RATES = "model.*_dropout model.*.dropout_rate"
TEMPLATE_DATA = (
    "data.*.max_template* data.*.subsample_templates data.train.shuffle_top_k_prefiltered "
    "data.filters.min_template_age_days"
)


class Cause(NamedTuple):
    patterns: str  # of keys, with spaces between them
    why: str  # follows "has no effect"
    spared: str = ""  # patterns of the keys among them that do act, such as the switch itself

    def covers(self, key: str) -> bool:
        return _matches(key, self.patterns) and not _matches(key, self.spared)


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


PREDICTION = (
    Cause(
        "data.train.* data.eval.* data.supervised.* data.data_module.* data.filters.*distillation* "
        "loss.* optimizer.* ema.* loss_scaler.* guard.* finetune.* globals.cuda_graphs "
        f"globals.dropout {_DROPOUT_RATES}",
        "outside training",
        "data.eval.max_template_hits",  # `openfold evaluate` loads its targets as a validation set
    ),
)


def say_what_cannot_act(
    config: ConfigDict, given: Mapping[str, Any] | None, circumstances: Iterable[Cause] = ()
) -> None:
    """Answer the `given` settings, and the edits of config.py, that `config` leaves idle.

    `circumstances` are the causes that lie outside the config, such as a data set that is absent.
    """
    settings, today = flatten(config), preset_today(config.preset)
    keys = [RENAMED.get(key, key) for key in flatten(given or {})]
    if len(keys) > len(settings) / 2:  # a saved config has keys for every kind of run
        keys = [key for key in keys if settings.get(key) != today.get(key, settings.get(key))]
        circumstances = ()
    chosen = [key for key in keys if key in settings]
    edited = [key for key in _edited_keys(today) if settings.get(key) == today[key]]
    outside = list(circumstances)
    causes, links = [*outside, *_causes(settings)], linked_keys()
    answers: dict[str, list[str]] = {}
    for key in dict.fromkeys([*chosen, *edited]):
        # config.py serves every run, so an edit there may well be meant for another.
        among = causes if key in chosen else causes[len(outside) :]
        whys = [next((c.why for c in among if c.covers(k)), None) for k in links.get(key, [key])]
        if all(whys):
            answers.setdefault(str(whys[0]), []).append(key)
    for why, idle in answers.items():
        more = f" and {len(idle) - _MOST_NAMED} more" * (len(idle) > _MOST_NAMED)
        named = ", ".join(idle[:_MOST_NAMED]) + more
        subject = f"Setting {named} has" if len(idle) == 1 else f"Settings {named} have"
        say_once(f"{subject} no effect {why}.")


def _edited_keys(today: Settings) -> list[str]:
    if today.get("preset") not in version_1()["presets"]:
        return []
    shipped = preset_in_version_1(today["preset"])
    return [key for key, value in today.items() if shipped.get(key, value) != value]


def _causes(settings: Settings) -> Iterator[Cause]:
    yield from _variant_causes(settings)
    yield from _switch_causes(settings)
    yield from _data_causes(settings)
    yield from _optimizer_causes(settings)
    for key, weight in settings.items():
        if key.startswith("loss.") and key.endswith(".weight") and weight == 0:
            yield Cause(f"{key.removesuffix('weight')}*", f"on training while {key} is 0", key)


def _variant_causes(settings: Settings) -> Iterator[Cause]:
    if settings["globals.is_multimer"]:
        yield Cause(
            "loss.fape.backbone.*",
            "on a multimer model, which has loss.fape.intra_chain_backbone and interface_backbone",
        )
        yield Cause("model.template.template_pointwise_attention.*", "on a multimer model")
    else:
        yield Cause(
            "data.train.spatial_crop_prob data.train.interface_threshold data.filters.*multimer* "
            "data.common.max_pairing_rows model.input_embedder.max_relative_chain "
            "model.heads.tm.*ptm_weight loss.fape.intra_chain_backbone.* "
            "loss.fape.interface_backbone.* loss.chain_center_of_mass.*",
            "on a monomer model",
        )


# What each setting leaves idle while it is false, 0 or null.
_SWITCHES = {
    "model.template.enabled": (
        f"model.template.* globals.c_t data.common.*template* {TEMPLATE_DATA}"
    ),
    "model.extra_msa.enabled": "model.extra_msa.* globals.c_e data.*.max_extra_msa",
    "model.heads.tm.enabled": "model.heads.tm.* loss.tm.*",
    "globals.dropout": _DROPOUT_RATES,
    "finetune.lora_rank": "finetune.lora_*",
    "data.train.crop": "data.train.crop_size data.train.spatial_crop_prob data.train.interface_*",
    "data.train.crop_size": "data.train.spatial_crop_prob data.train.interface_threshold",
    "data.train.spatial_crop_prob": "data.train.interface_threshold",
    "data.supervised.clamp_prob": "loss.fape.*backbone.clamp_distance",
    "data.train.distillation_prob": "data.*distillation*",
    "data.common.max_recycling_iters": (
        "data.common.resample_msa_in_recycling data.*.uniform_recycling "
        "model.recycle_early_stop_tolerance"
    ),
    "loss_scaler.dynamic": "loss_scaler.*_window loss_scaler.hysteresis loss_scaler.min_loss_scale",
}


def _switch_causes(settings: Settings) -> Iterator[Cause]:
    for switch, patterns in _SWITCHES.items():
        if not (value := settings[switch]):
            word = "null" if value is None else "false" if value is False else "0"
            # Turning off what is off already, or a part of it, needs no answer.
            off = " ".join(key for key, x in settings.items() if x == 0)
            yield Cause(patterns, f"while {switch} is {word}", f"{switch} {off}")
    if settings["globals.precision"] != "16":
        yield Cause("loss_scaler.*", "unless the precision is 16")
    if settings["globals.backend"] == "reference":
        yield Cause(
            "globals.autotune globals.keep_intermediates",
            "with globals.backend=reference, which fuses nothing",
        )


def _data_causes(settings: Settings) -> Iterator[Cause]:
    if not any(settings[f"data.{mode}.block_delete_msa"] for mode in _MODES):
        yield Cause("data.block_delete_msa.*", "while data.train.block_delete_msa is false")
    if not any(settings[f"data.{mode}.masked_msa_replace_fraction"] for mode in _MODES):
        yield Cause("data.common.masked_msa.*", "while every masked_msa_replace_fraction is 0")
    for mode in _MODES:
        most, hits = f"data.{mode}.max_templates", f"data.{mode}.max_template_hits"
        if settings[most] > settings[hits]:
            yield Cause(
                most, f"on the number of templates beyond {hits}, which is {settings[hits]}"
            )


def _optimizer_causes(settings: Settings) -> Iterator[Cause]:
    shape, intervals = settings["optimizer.decay_shape"], "optimizer.*decay_*_n_steps"
    why = f"while optimizer.decay_shape is {shape!r}"
    if shape != "steps":
        yield Cause(f"{intervals} optimizer.decay_factor", why)
    elif settings["optimizer.decay_factor"] == 1:
        yield Cause(intervals, "while optimizer.decay_factor is 1")
    if shape in ("steps", "constant"):
        yield Cause("optimizer.total_steps optimizer.final_share", why)
    if shape != "wsd":
        yield Cause("optimizer.decay_share", why)
    if settings["optimizer.clip_norm"] is None:
        yield Cause("optimizer.clip_per_sample", "while optimizer.clip_norm is null")
    if settings["optimizer.name"] != "muon":
        yield Cause("optimizer.muon.*", "unless optimizer.name is 'muon'")
    if settings["optimizer.weight_decay"] == 0:
        yield Cause("optimizer.decay_norms_and_biases", "while optimizer.weight_decay is 0")
    if settings["optimizer.warmup_steps"] == 0:
        yield Cause(
            "optimizer.warmup_shape optimizer.initial_share", "while optimizer.warmup_steps is 0"
        )
