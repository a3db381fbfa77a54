"""`plan_run` and `train`, with a script's own model, losses, optimizer, callbacks and loggers."""

import csv
import dataclasses
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from openfold.errors import InputError
from openfold.inference import Predictor
from openfold.training import Loss, train
from tests.support import REPOSITORY
from tests.training import jobs, scripts
from tests.training.jobs import TIMEOUT, VALIDATION, Run, learned_state, relative_error
from tests.training.scripts import Witness, plan

slow = pytest.mark.slow
SCRIPT = REPOSITORY / "scripts/train_with_own_loss.py"


def csv_column(path, name):
    with open(path, newline="") as stream:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(stream) if row[name]}


def run_python(*words):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode == 0, done.stderr


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_script_at_weight_0_gives_the_command_lines_losses(tmp_path, ranks):
    assert len(SCRIPT.read_text().splitlines()) < 30
    script, command = Run(tmp_path / "script"), Run(tmp_path / "command")
    run_python(SCRIPT, script.folder, 0, ranks)
    flags = ["--config_preset", "tiny", "--max_steps", 8, "--val_check_interval", 4, *VALIDATION]
    flags += ["--log_every_n_steps", 1]
    jobs.Job([str(word) for word in (*jobs.positionals(command.folder), *flags)], ranks).wait()
    for name in ("train/loss", "val/loss"):
        assert script.column(name) == pytest.approx(command.column(name), rel=1e-6)
    assert len(script.column("train/step_error")) == 8 and script.column("val/step_error")[0] > 0
    (table,) = script.folder.glob("csv/*/metrics.csv")
    assert csv_column(table, "train/loss") == dict(enumerate(script.column("train/loss"), 1))


@slow
def test_an_extra_loss_is_weighted_like_the_others_and_trains(tmp_path):
    for name, weight in (("off", 0.0), ("on", 2.0)):
        train(plan(tmp_path / name, max_steps=2), extra_losses={"size": Loss(scripts.size, weight)})
    off, on = Run(tmp_path / "off"), Run(tmp_path / "on")
    added = on.column("train/loss")[0] - off.column("train/loss")[0]
    assert added == pytest.approx(2 * on.column("train/size")[0] * 16**0.5, rel=1e-4)
    assert on.column("train/size")[1] < off.column("train/size")[1]


@slow
@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({"size": Loss(scripts.size)}, "needs a weight in one place"),
        ({"fape": Loss(scripts.size)}, "name of a built-in one"),
        ({"lddt_ca": Loss(scripts.size, 1)}, "name of a metric"),
        ({"mean": Loss(lambda out, batch: out["single"].mean(), 1)}, "one value for each sample"),
    ],
)
def test_a_loss_that_cannot_be_meant_is_refused(tmp_path, losses, message):
    with pytest.raises(ValueError, match=message):
        train(plan(tmp_path, max_steps=1), extra_losses=losses)


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_tells_callbacks_the_truth(tmp_path, ranks):
    """Stopped within an epoch by one rank's callback, then resumed."""
    run, witness = Run(tmp_path / "run"), Witness(tmp_path, stop_at=4)
    options = {"train_epoch_len": 3 * ranks, "val_check_interval": 2, "devices": ranks}
    options |= {"validate": True, "max_steps": 7, "resume_from_ckpt": "auto"}
    train(plan(run.folder, **options), callbacks=[witness])
    assert run.checkpoint()["global_step"] == 4
    outcome = train(plan(run.folder, **options), callbacks=[Witness(tmp_path)])
    assert outcome.status == 0 and outcome.weights.is_file() and outcome.metrics[-1]["step"] == 7

    for rank in range(ranks):
        steps = witness.lines("batch", rank)
        places = [(line["step"], line["epoch"], line["index"]) for line in steps]
        assert places == [(step + 1, step // 3, step % 3) for step in range(7)]
        for key, column in (("loss", "loss"), ("train/fape", "fape"), ("norm", "grad_norm")):
            assert [s[key] for s in steps] == pytest.approx(run.column(f"train/{column}"), rel=1e-5)
        checks = witness.lines("validation", rank)
        assert [line["step"] for line in checks] == [2, 4, 6, 7]
        assert [line["val/lddt_ca"] for line in checks] == run.column("val/lddt_ca")
    assert run.steps_with("rank") == [*range(1, 8)] and set(run.column("rank")) == {(ranks - 1) / 2}
    # Means over each epoch's steps in one job. The count goes on, since the state is stored.
    assert dict(zip(run.steps_with("count"), run.column("count"), strict=True)) == {
        3: 2,
        4: 4,
        6: 5.5,
        7: 7,
    }


@slow
def test_stock_callbacks_and_loggers_work(tmp_path):
    run, logger = Run(tmp_path / "run"), CSVLogger(tmp_path, name="csv")
    best = ModelCheckpoint(tmp_path / "best", monitor="val/loss", filename="best")
    callbacks = [EarlyStopping("val/lddt_ca", 1.0, patience=2, mode="max"), best]
    train(
        plan(run.folder, validate=True, val_check_interval=2, max_steps=50),
        callbacks=[*callbacks, LearningRateMonitor("step")],
        loggers=[logger],
    )
    assert run.steps_with("val/loss") == [2, 4, 6] and run.checkpoint()["global_step"] == 6
    table = f"{logger.log_dir}/metrics.csv"
    assert list(csv_column(table, "val/loss").values()) == run.column("val/loss")
    assert len(csv_column(table, "lr-FusedAdam")) == 6
    assert best.best_model_score == min(run.column("val/loss"))
    branch = train(plan(tmp_path / "branch", max_steps=7, resume_from_ckpt=best.best_model_path))
    assert branch.metrics[-1]["step"] == 7


@slow
def test_early_stopping_without_validation_looks_after_each_epoch(tmp_path):
    stop = EarlyStopping("train/loss", min_delta=1e6, patience=1)
    train(plan(tmp_path, train_epoch_len=2, max_epochs=9), callbacks=[stop])
    assert Run(tmp_path).checkpoint()["global_step"] == 4


@slow
def test_a_signal_in_the_first_validation_saves_though_a_callback_waits_for_its_metric(tmp_path):
    callbacks = [EarlyStopping("val/lddt_ca"), scripts.Signal(signal.SIGUSR1)]
    outcome = train(plan(tmp_path, validate=True, val_check_interval=1), callbacks=callbacks)
    assert outcome.status == 128 + signal.SIGUSR1 and Run(tmp_path).checkpoint()["global_step"] == 1


@slow
@pytest.mark.parametrize(
    ("optimizer", "strategy"), [(scripts.sgd, "zero2"), (scripts.adamw, "zero1_offload")]
)
def test_an_own_optimizer_resumes_exactly_and_fits_other_ranks(
    tmp_path, start_weights, optimizer, strategy
):
    def run(name, steps, ranks=1):
        zero = (
            {"deepspeed_config_path": jobs.strategy_flags(strategy, tmp_path)[1]}
            if ranks > 1
            else {}
        )
        options = {"init_weights": start_weights, "resume_from_ckpt": "auto", "max_steps": steps}
        split = {"devices": ranks, "accumulate_grad_batches": 2 // ranks}
        train(plan(tmp_path / name, **options, **split, **zero), optimizer=optimizer)
        checkpoint = Run(tmp_path / name).checkpoint()
        return learned_state(checkpoint)["weights"], checkpoint["optimizer"]["state"]

    whole = run("whole", 3)
    run("paused", 1)
    torch.testing.assert_close(run("paused", 3), whole, rtol=0, atol=0)
    run("moved", 1)
    run("moved", 2, ranks=2)
    origin = safetensors.torch.load_file(start_weights)
    assert relative_error(run("moved", 3)[0], whole[0], origin) < 2e-3
    peak = 0.1 if optimizer is scripts.sgd else 1e-3
    rates = Run(tmp_path / "whole").column("train/learning_rate")
    assert rates == pytest.approx([peak / 3, 2 * peak / 3, peak])
    with pytest.raises(InputError, match="this run has the default Adam"):
        train(plan(tmp_path / "whole", resume_from_ckpt="auto", max_steps=4))


@slow
def test_an_optimizer_that_leaves_parameters_out_is_refused(tmp_path):
    with pytest.raises(InputError, match="optimizer lacks input_embedder"):
        train(plan(tmp_path), optimizer=lambda model: torch.optim.SGD(model.evoformer.parameters()))


@slow
@pytest.mark.parametrize("how", ["class", "instance on two ranks"])
def test_an_own_model_trains_from_stock_weights_and_predicts(tmp_path, start_weights, how):
    options = {"init_weights": start_weights, "partial_weights": True, "memory_budget": 20e6}
    planned = plan(tmp_path, max_steps=2, devices=1 if how == "class" else 2, **options)
    model = scripts.Scaled if how == "class" else scripts.Scaled(planned.config)
    outcome = train(planned, model=model)
    assert Run(tmp_path).checkpoint()["adam"]["exp_avg"]["gain"] != 0
    assert Run(tmp_path).config()["run"]["model"] == "Scaled"
    predictor = Predictor(outcome.weights, build=scripts.Scaled)
    assert predictor.model.steps_seen == 2
    assert predictor.fold("MKVLAAG").positions.isfinite().all()


def test_what_cannot_reach_other_ranks_is_explained(tmp_path):
    with pytest.raises(InputError, match="top level of a file"):
        train(plan(tmp_path, devices=2), extra_losses={"x": Loss(lambda out, batch: 0, 1)})


def test_a_plan_is_frozen(tmp_path):
    planned = plan(tmp_path)
    with pytest.raises(AttributeError):
        planned.config.data.train.crop_size = 8
    with pytest.raises(dataclasses.FrozenInstanceError):
        planned.options.seed = 1
    thawed = planned.thawed().config
    thawed.globals.c_z = 24
    assert (thawed.model.evoformer_stack.c_z, planned.config.globals.c_z) == (24, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_step": 3}, "Did you mean 'max_steps'"),
        ({"log_every_n_steps": 0}, "log_every_n_steps is 0"),
        ({"max_steps": 1e3}, "whole number"),
        ({"devices": 0}, "devices is 0"),
        ({"accelerator": "tpu"}, "one of auto, cpu"),
        ({"early_stopping": True}, "needs a validation set"),
    ],
)
def test_bad_options_are_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        plan(tmp_path, **options)
