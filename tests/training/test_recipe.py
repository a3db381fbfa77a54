"""AlphaFold2's recipe, and a global batch that does not depend on the ranks."""

import json
import os
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from openfold.cli.main import run_command
from openfold.errors import InputError
from openfold.training.optimizers.schedule import Schedule
from openfold.training.planning.length import say_if_too_short
from tests.support import REPOSITORY
from tests.training import faults
from tests.training.jobs import TIMEOUT, Job, command, learned_state, positionals, relative_error
from tests.training.scripts import plan

# Stand-ins. sbatch runs its script at once, and python writes its arguments down.
PROGRAMS = {
    "sbatch": 'while [[ $1 == --* ]]; do echo "$1" >> "$CALLS/options"; shift; done\n'
    'bash "$@"; echo "77;cluster"',
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "python": 'if [[ $1 == -m ]]; then shift 4; exec "$@"; fi\n'  # past the supervisor
    'printf "%s\\0" "${@:2}" >> "$CALLS/commands"; echo >> "$CALLS/commands"',
}


@pytest.fixture
def recipe(tmp_path):
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": str(tmp_path)}

    def run(*words):
        script = ["bash", "scripts/train_alphafold2.sh", *map(str, words)]
        return subprocess.run(
            script, cwd=REPOSITORY, env=env, capture_output=True, text=True, timeout=TIMEOUT
        )

    return run


@pytest.mark.parametrize("option", ["--nodes=16", "--local"])
def test_the_recipe_plans_both_stages(option, recipe, tmp_path, start_weights, monkeypatch):
    folder, plans = tmp_path / "my $run", []
    assert (
        recipe(option, *positionals(folder), "--devices", 8, "--accelerator", "cpu").returncode == 0
    )
    (folder / "initial").mkdir(parents=True)
    (folder / "initial/weights.safetensors").symlink_to(start_weights)
    record = lambda planned: plans.append(planned) or SimpleNamespace(status=0)  # noqa: E731
    monkeypatch.setattr("openfold.training.trainer.train", record)
    for line in (tmp_path / "commands").read_text().splitlines():
        assert run_command("train", line.split("\0")[:-1]) == 0

    first, second = plans
    assert second.start.weights.source == str(first.options.output_dir / "weights.safetensors")
    assert [(p.setup.global_batch_size, p.setup.accumulation) for p in plans] == [(128, 16)] * 2
    assert all(p.config.optimizer.clip_per_sample for p in plans)
    samples = [128 * p.options.last_step(128) for p in plans]
    assert samples == pytest.approx([10e6, 1.5e6], abs=128)
    assert [p.config.data.train.crop_size for p in plans] == [256, 384]
    initial, finetuning = (Schedule.from_config(p.config.optimizer) for p in plans)
    rates = [initial.rate(int(seen) // 128 - 1) for seen in (64e3, 128e3, 6.4e6, 6.5e6, 10e6)]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3, 9.5e-4, 9.5e-4])
    assert finetuning.rate(0) == finetuning.rate(11_718) == 5e-4
    if option != "--local":
        options = (tmp_path / "options").read_text().split()
        assert options.count(option) == 2 and options.count("--dependency=afterok:77") == 1


def test_the_recipe_refuses_an_option_that_would_shift_its_arguments(recipe, tmp_path):
    done = recipe("--nodes", 16, *positionals(tmp_path / "run"))
    assert done.returncode == 1 and "write options as --nodes=16" in done.stderr
    assert not (tmp_path / "commands").exists()


@pytest.mark.slow
def test_a_global_batch_gives_the_same_samples_and_update_on_one_rank_and_two(
    tmp_path, start_weights
):
    samples, states = [], []
    for ranks in (1, 2):
        (folder := tmp_path / str(ranks)).mkdir()
        flags = ["--init_weights", start_weights, "--global_batch_size", 4, "--max_steps", 1]
        record = partial(faults.record_samples, folder)
        job = Job(command(folder / "run", *flags), ranks, record).wait()
        assert job.output.count("ends inside its warm-up") == 1
        samples.append(faults.recorded_samples(folder))
        states.append(learned_state(job.checkpoint()))
    assert samples[0] == samples[1] and len(samples[0]) == 4
    one, two = states
    assert relative_error(two["exp_avg"], one["exp_avg"]) < 1e-5
    assert relative_error(two["weights"], one["weights"], load_file(start_weights)) < 2e-3


@pytest.mark.parametrize(
    ("options", "deepspeed", "message"),
    [
        ({"devices": 3}, None, "not a multiple of 3 rank"),
        ({"devices": 16}, None, "not a multiple of 16 rank"),
        ({"accumulate_grad_batches": 2}, None, "conflicts with --accumulate_grad_batches 2"),
        ({}, {"train_batch_size": 4}, "conflicts with train_batch_size 4"),
        ({}, {"gradient_accumulation_steps": 2}, "conflicts with gradient_accumulation_steps 2"),
    ],
)
def test_a_global_batch_that_cannot_be_had_is_refused(options, deepspeed, message, tmp_path):
    if deepspeed:
        (path := tmp_path / "deepspeed.json").write_text(json.dumps(deepspeed))
        options = {"deepspeed_config_path": path}
    with pytest.raises(InputError, match=message):
        plan(tmp_path / "run", global_batch_size=8, **options)


@pytest.mark.parametrize(
    ("batch", "warnings"),
    [
        (1, []),
        (64, ["step 157 (10,048 samples)", "with 15.7% of the", "still 85.46% the starting"]),
    ],
)
def test_a_run_that_ends_inside_its_warm_up_says_so(batch, warnings, tmp_path, caplog):
    settings = {"optimizer.warmup_steps": 1000, "ema.decay": 0.999}
    planned = plan(tmp_path, global_batch_size=batch, settings=settings)
    caplog.clear()
    say_if_too_short(planned.setup, planned.options)
    assert bool(caplog.text) == bool(warnings) and all(words in caplog.text for words in warnings)
