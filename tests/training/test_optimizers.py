"""Parameter groups, Muon and the schedules, alone and in real runs."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

from openfold import training
from openfold.cli.main import run_command
from openfold.config import RECIPES
from openfold.errors import InputError
from openfold.training.optimizers.groups import build_optimizer
from openfold.training.optimizers.muon import orthogonalized_
from openfold.training.optimizers.schedule import Schedule
from openfold.training.planning.example import example_data
from openfold.training.planning.plan import plan_run
from openfold.weights.loading import read_weights
from tests.support import micro_config
from tests.training import faults
from tests.training.jobs import (
    SETTINGS,
    Run,
    assert_identical,
    command,
    learned_state,
    relative_error,
    train,
    train_with,
)


def settings(**values):
    return {f"optimizer.{key.replace('muon_', 'muon.')}": x for key, x in values.items()}


def optimizer_config(**values):
    return micro_config(overrides=settings(**values)).optimizer


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(20, 32), nn.LayerNorm(32), nn.Linear(32, 20), nn.Linear(20, 32)]
    return nn.Sequential(*layers, nn.Linear(32, 3))


def after_three_steps(model, *optimizers):
    start = copy.deepcopy(model.state_dict())
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    return {name: x - start[name] for name, x in model.state_dict().items()}


def our_change(**values):
    optimizer = build_optimizer(model := network(), optimizer_config(**values))
    optimizer.reset_state(0)
    optimizer.set_rate(0.01)
    return after_three_steps(model, optimizer)


def test_groups_are_those_of_adamw_built_by_hand():
    model = network()
    rates = {"0": 0.001, "2.bias": 0.0, "2": 0.02}
    groups = [
        {
            "params": [p],
            "lr": rates.get(name, rates.get(name[0], 0.01)),
            "weight_decay": 0.5 if name.endswith("weight") and name[0] != "1" else 0.0,
        }
        for name, p in model.named_parameters()
    ]
    expected = after_three_steps(model, torch.optim.AdamW(groups, eps=1e-5))
    factors = ["0=0.1", "2 = 2", "2.bias=0"]
    found = our_change(weight_decay=0.5, decay_norms_and_biases=False, rate_factors=factors)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_is_torchs_on_the_hidden_matrices_and_adam_on_the_rest():
    model = network()
    hidden = [model[0].weight, model[2].weight]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
    muon = torch.optim.Muon(hidden, 0.02, 2.0, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.AdamW(rest, 0.01, eps=1e-5, weight_decay=2.0)
    expected = after_three_steps(model, muon, adam)
    found = our_change(
        name="muon", weight_decay=2, muon_rate_factor=2, muon_momentum=0.8, muon_exclude=["3"]
    )
    for name, change in expected.items():
        tolerance = 0.03 if name in ("0.weight", "2.weight") else 1e-4  # torch iterates in bf16
        assert (found[name] - change).norm() < tolerance * change.norm(), name


def test_muons_update_depends_on_neither_the_gradients_size_nor_its_neighbours():
    gradient = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    zero, small, large = orthogonalized_([gradient * 0, gradient * 1e-9, gradient * 1e9])
    assert not zero.any()
    torch.testing.assert_close(small, large, rtol=0, atol=1e-4)
    values = torch.linalg.svdvals(large) / (0.2 * math.sqrt(64))
    assert 0.6 < values.min() < values.max() < 1.25


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rate_factors": ["9=2"]}, "optimizer.rate_factors: '9' matches no parameter"),
        ({"name": "muon", "muon_exclude": ["x"]}, "optimizer.muon.exclude: 'x' matches no"),
        *(({"rate_factors": [x]}, "PATTERN=FACTOR") for x in ("0", "=1", "0=-1", "0=nan", 2)),
    ],
)
def test_a_bad_pattern_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        our_change(**values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rate_factors": ["0.bias=2", "0=3"]}, "'0.bias=2' in optimizer.rate_factors has no"),
        ({"name": "muon", "muon_min_size": 21}, "no trained matrix of at least 21 x 21"),
    ],
)
def test_what_cannot_act_is_said(values, message, caplog):
    our_change(**values)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("shape", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]),
        ("linear", [0.5, 1, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]),
    ],
)
def test_rates_by_hand(shape, shares):
    config = optimizer_config(
        learning_rate=2, warmup_steps=2, decay_shape=shape, decay_share=0.4, final_share=0.2
    )
    schedule = Schedule.from_config(config, last_step=10)
    assert [schedule.rate(n) / 2 for n in range(11)] == pytest.approx(shares)


GROUPS = {"weight_decay": 0.1, "decay_norms_and_biases": False, "rate_factors": ["evoformer=0.5"]}
MUON = GROUPS | {"name": "muon", "muon_min_size": 8}
STEPS = {"decay_shape": "steps", "start_decay_after_n_steps": 2, "decay_factor": 0.5}
WSD = {"decay_shape": "wsd", "decay_share": 0.6}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "values", "last_share"),
    [
        ("ddp", MUON | {"decay_shape": "cosine"}, 0.1464),
        ("zero2", MUON | WSD, 2 / 3),
        ("zero1_offload", MUON | STEPS, 0.5),
        ("zero2", GROUPS | {"decay_shape": "linear"}, 0.5),
        ("ddp", GROUPS | {"decay_shape": "constant"}, 1),
    ],
)
def test_two_ranks_make_the_update_of_one_and_resume_exactly(
    strategy, values, last_share, tmp_path, from_start, start_weights
):
    """With a NaN in the second step. Dropout is off, since its masks depend on the split."""
    chosen = settings(warmup_steps=1, **values) | {"globals.dropout": False}
    flags = ["--max_steps", 5, "--train_epoch_len", 6, "--checkpoint_every_epoch"]

    def run(name, how, *more):
        nan = partial(faults.nan_in_steps, {2: "backward"}, 0)
        return train_with(how, tmp_path / name, *flags, *more, settings=chosen, prepare=nan).wait()

    one, two = run("one", "single", *from_start), run("two", strategy, *from_start)
    assert two.column("train/skipped_steps") == [0, 1, 1, 1, 1]
    assert two.column("train/learning_rate")[-1] == pytest.approx(2e-3 * last_share, rel=1e-3)
    expected, found = learned_state(one.checkpoint()), learned_state(two.checkpoint())
    assert (len(found["exp_avg_sq"]) < len(found["exp_avg"])) == ("name" in values)
    start = read_weights(start_weights).state_dict
    for part, tensors in expected.items():
        origin = start if part in ("weights", "ema") else None
        assert relative_error(found[part], tensors, origin) < (2e-3 if origin else 1e-4), part

    resumed = run("resumed", strategy, "--resume_from_ckpt", two.folder / "checkpoints/0-3.ckpt")
    assert_identical(resumed.checkpoint(), two.checkpoint())


def test_a_resume_cannot_switch_between_adam_and_muon(tmp_path, capsys):
    train(tmp_path / "run", "--max_steps", 1, settings=settings(name="muon"))
    again = command(tmp_path / "run", "--max_steps", 2, "--resume_from_ckpt", "auto")
    assert run_command("train", again) == 1
    assert "Adam and Muon would trade" in capsys.readouterr().err
    assert Run(tmp_path / "run").checkpoint()["global_step"] == 1


def plan(folder, **options):
    return plan_run(example_data(), folder, preset="tiny", accelerator="cpu", **options)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_lies_between_the_preset_and_the_users_settings(name, tmp_path):
    config = plan(tmp_path, recipe=name, settings={"optimizer": {"learning_rate": 0.5}}).config
    expected = RECIPES[name] | {"optimizer.learning_rate": 0.5}
    assert {key: config[key] for key in expected} == expected


def test_adam_in_a_deepspeed_file_does_not_give_way_to_muon(tmp_path):
    (path := tmp_path / "zero.json").write_text('{"optimizer": {"type": "AdamW"}}')
    with pytest.raises(InputError, match=r"optimizer\.type .* conflicts with --recipe quick_muon"):
        plan(tmp_path, recipe="quick_muon", deepspeed_config_path=path)


def test_settings_that_a_scripts_own_optimizer_replaces_are_named(tmp_path, caplog):
    chosen = SETTINGS | settings(name="muon", clip_norm=1.0)
    training.train(
        plan(tmp_path, settings=chosen, max_steps=0),
        optimizer=lambda model: torch.optim.SGD(model.parameters()),
    )
    (line,) = (line for line in caplog.messages if "on a script's own optimizer" in line)
    assert "optimizer.name" in line
    assert "clip_norm" not in line
