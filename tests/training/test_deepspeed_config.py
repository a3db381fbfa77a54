"""DeepSpeed files as users wrote them, resolved together with the command line."""

import argparse
import json
import logging

import pytest

from openfold.cli.flags.step import setup_from
from openfold.cli.models import train
from openfold.errors import InputError
from openfold.training.optimizers.schedule import Schedule
from openfold.training.ranks.hardware import best_precision
from tests.support import REPOSITORY, require_module, shared_path

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


@pytest.fixture
def resolve(tmp_path):
    def run(document, flags=""):
        path = document
        if isinstance(document, dict | list):
            path = tmp_path / "ds.json"
            path.write_text(json.dumps(document))
        parser = argparse.ArgumentParser()
        train.add_arguments(parser)
        words = ["--accelerator", "cpu", "--deepspeed_config_path", str(path), *flags.split()]
        return setup_from(parser.parse_args(words))

    return run


def test_legacy_keys_are_translated_and_each_is_answered(resolve, caplog):
    caplog.set_level(logging.INFO, "openfold")
    setup = resolve(shared_path("deepspeed/legacy_bf16_offload.json"))
    optimizer = setup.config.optimizer
    assert (setup.config.globals.precision, setup.zero_stage) == ("bf16", 2)
    assert (optimizer.learning_rate, optimizer.warmup_steps, optimizer.clip_norm) == (
        5e-4,
        1000,
        0.1,
    )
    assert setup.offload_optimizer
    for key in ("bfloat16", "cpu_offload", "amp", "activation_checkpointing", "lr"):
        assert f" {key}" in caplog.text
    assert not {"amp", "bf16", "bfloat16", "optimizer"} & set(setup.deepspeed.for_engine(1, 1, 9))


@pytest.mark.parametrize(("flags", "accumulation"), [("", 32), ("--devices 2 --batch_size 4", 4)])
def test_accumulation_comes_from_the_global_batch(resolve, flags, accumulation):
    setup = resolve(shared_path("deepspeed/fp16_buckets.json"), flags)
    assert (setup.accumulation, setup.global_batch_size) == (accumulation, 32)
    assert (setup.config.globals.precision, setup.config.loss_scaler.min_loss_scale) == ("16", 1e-7)


@pytest.mark.parametrize(
    ("document", "key", "value"),
    [
        ({"fp16": {"enabled": True, "hysteresis": 5}}, "loss_scaler.hysteresis", 5),
        ({"fp16": {"loss_scale_window": 7}}, "loss_scaler.loss_scale_window", 7),
        ({"fp16": {"initial_scale_power": 4}}, "loss_scaler.initial_scale", 16),
        ({"fp16": {"loss_scale": 128}}, "loss_scaler.dynamic", False),
        ({"bf16": {"enabled": False}}, "globals.precision", "32"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "globals.precision", "bf16"),
        ({"gradient_clipping": 0}, "optimizer.clip_norm", None),
        ({"gradient_clipping": "auto"}, "optimizer.clip_norm", 0.1),
        ({"optimizer": {"type": "AdamW", "params": {"betas": [0.8, 0.9]}}}, "optimizer.beta2", 0.9),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}},
            "optimizer.warmup_steps",
            9,
        ),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": True, "weight_decay": 0.1}}},
            "optimizer.weight_decay",
            0.1,
        ),
        ({"train_micro_batch_size_per_gpu": 3}, "data.data_module.data_loaders.batch_size", 3),
    ],
)
def test_keys_become_settings(resolve, document, key, value):
    assert resolve(document).config[key] == value


@pytest.mark.slow
@pytest.mark.parametrize("warmup", [{}, {"warmup_type": "linear"}], ids=["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.002, "warmup_max_lr": 0.01}),
        ("WarmupDecayLR", {"warmup_max_lr": 0.01, "total_num_steps": 12}),
        ("WarmupDecayLR", {"warmup_min_lr": 0.002, "warmup_max_lr": 0.01, "total_num_steps": 12}),
        ("WarmupCosineLR", {"total_num_steps": 12}),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "total_num_steps": 12}),
    ],
)
def test_schedules_give_deepspeeds_own_rates(resolve, kind, params, warmup):
    schedules, torch = require_module("deepspeed.runtime.lr_schedules"), require_module("torch")
    params = params | warmup | {"warmup_num_steps": 4}
    adam = torch.optim.Adam([torch.zeros(1)], lr=0.01)
    reference, theirs = getattr(schedules, kind)(adam, **params), []
    for step in range(12):
        reference.step(step)
        theirs.append(adam.param_groups[0]["lr"])

    document = scheduler(kind, **params) | {"optimizer": {"type": "Adam", "params": {"lr": 0.01}}}
    ours = Schedule.from_config(resolve(document).config.optimizer)
    # Our warm-up is a step ahead, so that the first update has a rate.
    assert [ours.rate(n) for n in range(3)] == pytest.approx(theirs[1:4])
    assert [ours.rate(n) for n in range(3, 12)] == pytest.approx([0.01, *theirs[4:]])
    assert ours.rate(10**6) == ours.rate(12) <= ours.rate(11)


def test_a_decay_of_auto_length_ends_with_the_run(resolve):
    document = scheduler("WarmupDecayLR", warmup_num_steps=2, total_num_steps="auto")
    schedule = Schedule.from_config(resolve(document, "--learning_rate 1").config.optimizer, 6)
    assert [schedule.rate(n) for n in range(2, 7)] == [1, 0.75, 0.5, 0.25, 0]


@pytest.mark.parametrize(
    "text",
    [
        '{"gradient_clipping": 1, "gradient_clipping": 2}',
        '{"zero_optimization": {"stage": 1, "stage": 2}}',
        '{"fp16": {"enabled": true}, "fp16": {"loss_scale": 8}}',
    ],
)
def test_a_key_that_is_given_twice_is_refused(resolve, tmp_path, text):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(InputError, match=r"ds\.json.*given twice"):
        resolve(path)


def test_keys_with_no_meaning_here_are_answered_and_kept_from_the_engine(resolve):
    file = resolve({"zero_optimization": {"stage": 2, "stage3_max_live_parameters": 1e9}}).deepspeed
    assert "stage3_max_live_parameters is not needed" in file.notes[0]
    assert file.engine == {"zero_optimization": {"stage": 2}}


def test_the_shipped_config_leaves_precision_to_the_flag_and_the_hardware(resolve):
    shipped = REPOSITORY / "deepspeed_config.json"
    assert resolve(shipped).config.globals.precision == best_precision("cpu")
    assert resolve(shipped, "--precision 16-true").config.globals.precision == "16"


@pytest.mark.parametrize(
    ("document", "flags", "message"),
    [
        (BF16, "--precision 16", "bf16.enabled .* conflicts with --precision 16"),
        (FP16, "--set globals.precision=32", "fp16.enabled .* globals.precision=32"),
        ({"bfloat16": {"enabled": False}}, "--precision bf16", "disables bf16.* --precision bf16"),
        (BF16 | FP16, "", "bf16.enabled and fp16.enabled disagree"),
        (
            {"gradient_clipping": 1},
            "--gradient_clip_val 2",
            "gradient_clipping .* --gradient_clip_val",
        ),
        (
            {"optimizer": {"type": "Adam", "params": {"lr": 1}}},
            "--learning_rate 2",
            "lr .* --learning_rate",
        ),
        ({"train_batch_size": 5}, "--devices 2", "train_batch_size 5 is not 2 rank"),
        (
            {"train_batch_size": 8},
            "--accumulate_grad_batches 2",
            "8 .* --accumulate_grad_batches 2",
        ),
        ({"train_batch_size": 8, "gradient_accumulation_steps": 2}, "", "accumulation_steps 2"),
        ({"gradient_accumulation_steps": 2}, "--accumulate_grad_batches 3", "2 conflicts with"),
        ({"zero_optimization": {"stage": 3, "offload_param": {}}}, "", "93 million"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "", "cpu"),
        ({"zero_optimisation": {}}, "", "Did you mean zero_optimization"),
        ({"amp": {"enabled": True}}, "", "--precision 16"),
        ({"optimizer": {"type": "Lamb"}}, "", "Adam"),
        ({"scheduler": {"type": "OneCycle"}}, "", "warmup_steps"),
        ({"gradient_clipping": -1}, "", "clip_norm"),
        ({"gradient_clipping": float("nan")}, "", "clip_norm"),
        ({"train_batch_size": "8"}, "", "whole number"),
        ({"bf16": {"enabled": "false"}}, "", "true or false"),
        ([], "", "JSON object"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "", "disagree"),
        ({"torch_autocast": {"enabled": True, "dtype": "float32"}}, "", "bfloat16 or float16"),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "", "amsgrad"),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}},
            "",
            "adam_w_mode",
        ),
        (
            {"zero_optimization": {"cpu_offload": True, "offload_optimizer": {"device": "none"}}},
            "",
            "disagree",
        ),
        (scheduler("WarmupDecayLR", warmup_min_lr=2, warmup_max_lr=1), "", "warmup_min_lr"),
        (scheduler("WarmupCosineLR", warmup_max_lr=1), "", "not a supported key"),
        (scheduler("WarmupLR", warmup_type="square"), "", "'linear' or 'log'"),
        (scheduler("WarmupLR", last_batch_iteration=5), "", "last_batch_iteration"),
    ],
)
def test_conflicts_and_bad_keys_are_refused(resolve, document, flags, message):
    with pytest.raises(InputError, match=f"ds.json.*{message}"):
        resolve(document, flags)
