"""Whatever a file of settings or a `--set` holds, the end is a config or an `InputError`.

OPENFOLD_FUZZ_INPUTS is the number of inputs for each parser.
"""

import json
import logging
import math
import os
import random
from functools import cache

import pytest

from openfold.config import declarations, preset_config
from openfold.errors import InputError, nearest
from openfold.settings.idle import say_what_cannot_act
from openfold.settings.keys import flatten
from openfold.settings.legacy import RENAMED
from openfold.settings.overrides import apply_overrides, checked_values, gather_overrides
from openfold.settings.presets import preset_for
from openfold.settings.rules import declared_rules
from openfold.settings.storage import config_from_dict, config_to_dict
from openfold.training.optimizers.schedule import Schedule
from openfold.training.planning.deepspeed_config import read_deepspeed_config

INPUTS = int(os.environ.get("OPENFOLD_FUZZ_INPUTS", 300))
SETTINGS = flatten(preset_config("tiny"))
RULES = declared_rules()
KEYS = [*SETTINGS, *RENAMED]
ODD_KEYS = ["", ".", "data", "data.", "preset", "format_version", "run", "a.inf", "a.seqemb_mode"]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 16, 0.5, -0.0, 1e-320, 1e30, 1e308, 2**63, 10**400),
    *(math.nan, math.inf, "", "auto", "tiny", "bf16", "log", "cpu", "\0", "\ud800", "²", "%s{}"),
    *([], [[]], [1, 2], ["a"], [None], {}, {"a": {}}, {"enabled": True}),
]
SCRAPS = [
    *(bytes([x]) for x in b'{}[]",:=.-e\\\0\n\xff'),
    b"\xef\xbb\xbf",
    b"\x1f\x8b",
    b"[" * 2000,
]
SCRAPS += [b"9" * 400, b"9" * 5000, b"null"]
WARMUP = {"warmup_num_steps": 4, "warmup_type": "linear", "last_batch_iteration": -1}
RATES, LENGTH = {"warmup_min_lr": 1e-5, "warmup_max_lr": 0.01}, {"total_num_steps": 9}
DEEPSPEED = [
    ("bf16", {"enabled": True}),
    ("bfloat16", {"enabled": False}),
    ("fp16", {"enabled": True, "loss_scale": 0, "initial_scale_power": 8, "hysteresis": 2}),
    ("amp", {"enabled": False}),
    ("torch_autocast", {"enabled": True, "dtype": "bfloat16"}),
    ("optimizer", {"type": "Adam", "params": {"lr": 0.01, "betas": [0, 0.9], "amsgrad": False}}),
    ("scheduler", {"type": "WarmupLR", "params": WARMUP | RATES}),
    ("scheduler", {"type": "WarmupDecayLR", "params": WARMUP | RATES | LENGTH}),
    ("scheduler", {"type": "WarmupCosineLR", "params": WARMUP | LENGTH | {"cos_min_ratio": 0}}),
    ("zero_optimization", {"stage": 2, "cpu_offload": True, "reduce_bucket_size": 5e8}),
    ("zero_optimization", {"stage": 1, "offload_optimizer": {"device": "cpu"}}),
    ("gradient_clipping", 0.1),
    ("train_batch_size", 8),
    ("train_micro_batch_size_per_gpu", 2),
    ("gradient_accumulation_steps", 4),
    ("flops_profiler", {"enabled": False}),
]


def with_odd_values(value, draw):
    if draw.random() < 0.12:
        return draw.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {k: with_odd_values(x, draw) for k, x in value.items() if draw.random() < 0.9}
    return [with_odd_values(x, draw) for x in value] if isinstance(value, list) else value


def damaged(text, draw):
    content = bytearray(text.encode(errors="replace"))
    for _ in range(draw.choice([0, 0, 0, 1, 3])):
        start = draw.randrange(len(content) + 1)
        content[start : start + draw.randrange(4)] = draw.choice(SCRAPS)
    return bytes(content)


def as_object(pairs):
    """Unlike a dict, it can hold a key twice."""
    return "{" + ", ".join(f"{json.dumps(k)}: {json.dumps(x)}" for k, x in pairs) + "}"


def some_settings(draw):
    for _ in range(draw.randint(1, 3)):
        key = draw.choice(KEYS if draw.random() < 0.9 else ODD_KEYS)
        value = SETTINGS.get(key) if draw.random() < 0.4 else draw.choice(ODD_VALUES)
        while "." in key and draw.random() < 0.3:
            key, _, name = key.rpartition(".")
            value = {name: value}
        yield key, value


def use(settings):
    checked_values(settings, RULES)  # as every command does first
    config = apply_overrides(preset_config(preset_for(None, settings) or "tiny"), settings)
    say_what_cannot_act(config, settings)
    schedule = Schedule.from_config(config.optimizer, last_step=10)
    assert all(0 <= schedule.rate(updates) < math.inf for updates in (0, 5, 10**6))
    return config


def config_file(draw, path):
    path.write_bytes(damaged(as_object(some_settings(draw)), draw))
    return use(gather_overrides(path, []))


def assignments(draw, path):
    spell = draw.choice([json.dumps, str])
    texts = [damaged(f"{key}={spell(value)}", draw) for key, value in some_settings(draw)]
    return use(gather_overrides(None, list(map(os.fsdecode, texts))))


def deepspeed_file(draw, path):
    pairs = [(key, with_odd_values(x, draw)) for key, x in draw.sample(DEEPSPEED, 3)]
    path.write_bytes(damaged(as_object(pairs), draw))
    file = read_deepspeed_config(path)
    assert file.for_engine(1, 1, 100)["zero_optimization"]["reduce_bucket_size"] <= 100
    return use(file.settings)


@pytest.mark.parametrize("parse", [config_file, assignments, deepspeed_file])
def test_any_input_ends_in_a_config_or_an_input_error(parse, tmp_path, caplog, monkeypatch):
    # Declaring the keys anew, and comparing a misspelt one with them all, would take most time.
    monkeypatch.setattr("openfold.config.declarations", cache(declarations))
    monkeypatch.setattr("openfold.settings.keys.nearest", lambda x, keys: nearest(x, keys[:3]))
    caplog.set_level(logging.ERROR, "openfold")
    accepted = 0
    for seed in range(INPUTS):
        try:
            config = parse(random.Random(seed), tmp_path / "input.json")
        except InputError:
            continue
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
        accepted += 1
        if accepted % 10 == 0:  # what a run accepts, it can store and open again
            config_from_dict(json.loads(json.dumps(config_to_dict(config))))
    assert 0.05 * INPUTS < accepted < 0.95 * INPUTS
