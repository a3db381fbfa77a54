"""The training command: upstream's flags, the run's folder, and bad input."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from openfold import config as config_file
from openfold.cli.flags.legacy import NEEDLESS, REPLACED
from openfold.cli.main import run_command
from openfold.resources import EXAMPLE_DIR
from openfold.settings.keys import flatten
from openfold.training.ranks.cluster import Placement
from tests.support import REPOSITORY
from tests.training.jobs import (
    SETTINGS,
    Run,
    as_flags,
    assert_identical,
    command,
    positionals,
    train,
)

DISTILLATION = "--distillation_data_dir D --distillation_alignment_dir A"
VAL = "--val_data_dir D --val_alignment_dir A"
# Flag and value, and what else it needs. FILE is an empty JSON object.
UPSTREAM_FLAGS = {
    "--config_preset finetuning": "",
    "--experiment_config_json OVERRIDES": "",
    "--train_chain_data_cache_path FILE": "",
    "--distillation_chain_data_cache_path FILE": DISTILLATION,
    "--train_mmcif_data_cache_path FILE": "",
    "--val_mmcif_data_cache_path FILE": VAL,
    "--template_release_dates_cache_path FILE": "",
    "--obsolete_pdbs_file_path FILE": "",
    VAL: "",
    DISTILLATION: "",
    "--train_filter_path FILE": "",
    "--distillation_filter_path FILE": DISTILLATION,
    "--alignment_index_path FILE": "",
    "--distillation_alignment_index_path FILE": DISTILLATION,
    "--_distillation_structure_index_path FILE": DISTILLATION,
    "--kalign_binary_path kalign": "",
    "--use_small_bfd True": "",
    "--use_single_seq_mode True": "",
    "--train_epoch_len 5": "",
    "--max_epochs 2": "",
    "--seed 42": "",
    "--gpus 8": "",
    "--num_nodes 2": "",
    **{
        f"--precision {name}": "--precision 32"
        for name in ("16", "bf16", "bf16-mixed", "16-mixed", "16-true")
    },
    "--precision 32": "--precision bf16",
    "--deepspeed_config_path ZERO": "",
    "--mpi_plugin": "",
    "--accumulate_grad_batches 2": "",
    "--flush_logs_every_n_steps 5": "",
    "--resume_from_ckpt WEIGHTS": "",
    "--resume_model_weights_only": "--resume_from_ckpt WEIGHTS",
    "--resume_model_weights_only yes": "--resume_from_ckpt WEIGHTS",
    "--resume_from_jax_params WEIGHTS": "",
    "--checkpoint_every_epoch": "",
    "--early_stopping T": VAL,
    "--min_delta 0.1": f"{VAL} --early_stopping 1",
    "--patience 9": f"{VAL} --early_stopping 1",
    "--wandb": "",
    "--log_lr": "",
    **{
        f"--{flag} x": ""
        for flag in ("experiment_name", "wandb_id", "wandb_project", "wandb_entity")
    },
    "--log_performance true": "",
    "--script_modules true": "",
    "--log_every_n_steps 7": "",
    "--num_sanity_val_steps 2": VAL,
    "--reload_dataloaders_every_n_epochs 1": "",
    # The spellings of 2021.
    "--replace_sampler_ddp=True": "",
    "--benchmark": "",
    "--checkpoint_best_val False": VAL,
    "--log_performance": "",
    "--train_mapping_path FILE": "",
    "--distillation_mapping_path FILE": DISTILLATION,
    "--train_prot_data_cache_path FILE": "",
    "--distillation_prot_data_cache_path FILE": DISTILLATION,
    "--gradient_clip_val 1": "",
    **{f"--{flag}": "" for flag in NEEDLESS | REPLACED},
}


@pytest.fixture
def request_of(tmp_path, start_weights, monkeypatch, capsys):
    """What a command line asks the trainer to do (None if it is refused), and what it prints."""
    files = {
        "FILE": {},
        "OVERRIDES": {"ema.decay": 0.5},
        "ZERO": {"zero_optimization": {"stage": 1}},
    }
    paths = {"WEIGHTS": str(start_weights)}
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
        paths[name] = str(tmp_path / name)
    requests = []

    def record(plan):
        resolved = vars(plan.setup) | {"config": flatten(plan.config)}
        requests.append(
            (resolved, plan.options, plan.data, plan.start.weights is None, plan.placement)
        )
        return SimpleNamespace(status=0)

    monkeypatch.setattr("openfold.training.trainer.train", record)

    def run(flags):
        words = [
            *map(str, positionals(tmp_path / "run")),
            *(paths.get(w, w) for w in flags.split()),
        ]
        status = run_command("train", words)
        return requests.pop() if status == 0 else None, capsys.readouterr().err

    return run


@pytest.mark.parametrize("flag", UPSTREAM_FLAGS)
def test_every_upstream_flag_acts_or_is_answered_in_one_line(flag, request_of):
    context = UPSTREAM_FLAGS[flag]
    (without, _), (request, said) = request_of(context), request_of(f"{context} {flag}")
    name = flag.replace("=", " ").split()[0]
    if said:
        assert len(said.splitlines()) == 1
        assert name in said or name in ("--mpi_plugin", "--resume_from_ckpt")
    else:
        assert request not in (None, without)


def test_gpus_is_the_number_of_ranks(request_of):
    assert request_of("--gpus 8")[0][-1] == Placement(devices=8)


def test_help_loads_no_torch():
    commands = "openfold.cli.models.train, openfold.cli.checks.replay"
    check = f"import sys, {commands}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=REPOSITORY, timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "optimizer.learning_rat=1"], "Did you mean 'optimizer.learning_rate'"),
        (["--learning_rate", "-1"], "optimizer.learning_rate is -1"),
        (["--deepspeed_config_path", "absent.json"], "absent.json: No such file"),
        (["--freeze", "evoformr"], "'evoformr' matches no parameter"),
        (["--early_stopping"], "needs a validation set"),
        (["--resume_model_weights_only"], "needs --resume_from_ckpt"),
        (["--resume_from_jax_params", "a.npz", "--resume_from_ckpt", "b"], "not both"),
        (["--resume_from_jax_params", "a.npz"], "a.npz"),
        (["--val_data_dir", "absent", "--val_alignment_dir", "absent"], "absent"),
        (["--example"], "brings its own data"),
    ],
)
def test_bad_input_is_explained_before_anything_is_written(flags, message, tmp_path, capsys):
    assert run_command("train", command(tmp_path / "run", *flags)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_missing_positionals_and_an_unusable_folder(tmp_path, capsys):
    assert run_command("train", ["a", "b", "c"]) == 1
    assert "Missing arguments: output_dir, max_template_date" in capsys.readouterr().err
    (tmp_path / "file").touch()
    assert run_command("train", command(tmp_path / "file/run")) == 1
    assert "file is not a writable folder" in capsys.readouterr().err


def test_a_run_leaves_its_folder(tmp_path, capsys):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    run = train(tmp_path / "run", "--max_steps", 3, "--log_every_n_steps", 2, "--tensorboard")
    for name in ("config.json", "checkpoints/last.ckpt", "weights.safetensors", "report.html"):
        assert (run.folder / name).stat().st_size > 0
    assert run.column("step") == [2, 3]
    for name in ("loss", "fape", "lddt_ca", "grad_norm", "learning_rate", "loss_scale"):
        assert min(run.column(f"train/{name}")) > 0
    for name in ("samples_per_second", "data_wait_share", "peak_memory_bytes"):
        assert min(run.column(f"train/{name}")) > 0
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(run.column("train/loss"))
    assert "Step 3/3: loss" in capsys.readouterr().err
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_progress_bar(tmp_path):
    with redirect_stderr(Terminal()) as terminal:
        train(tmp_path / "run", "--max_steps", 1)
    assert re.search(r"1/1 .*loss [\d.]+, lDDT-Cα [\d.]+, [\d.]+ s/step", terminal.getvalue())
    assert "Observed in the first step" in terminal.getvalue()


@pytest.mark.slow
def test_batch_size_in_the_config_file_equals_the_flag(tmp_path, monkeypatch):
    by_flag = train(tmp_path / "flag", "--max_steps", 2, "--batch_size", 2)
    edited = config_file.PRESETS["tiny"] | {"data.data_module.data_loaders.batch_size": 2}
    monkeypatch.setitem(config_file.PRESETS, "tiny", edited)
    by_file = train(tmp_path / "file", "--max_steps", 2)
    assert by_file.config()["run"]["global_batch_size"] == 2
    assert_identical(by_file.checkpoint(), by_flag.checkpoint())


@pytest.mark.slow
def test_a_bad_chain_is_skipped_and_counted(tmp_path, capsys):
    alignments = shutil.copytree(EXAMPLE_DIR / "alignments", tmp_path / "alignments")
    for path in (alignments / "2gtl_A").iterdir():
        path.write_bytes(b"\x1f\x8b not gzip")
    arguments = command(tmp_path / "run", "--max_steps", 3, "--batch_size", 4)
    arguments[1] = str(alignments)
    assert run_command("train", arguments) == 0
    assert "2gtl_A" in capsys.readouterr().err
    assert Run(tmp_path / "run").column("train/skipped_chains")[-1] > 0
    assert Run(tmp_path / "run").checkpoint()["progress"]["updates"] == 3


@pytest.mark.slow
def test_a_memory_budget_acts(tmp_path, capsys):
    assert run_command("train", command(tmp_path / "run", "--memory_budget", "10kB")) == 1
    assert "budget" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()
    roomy = train(tmp_path / "run", "--max_steps", 0, "--memory_budget", "20GB")
    assert roomy.config()["run"]["policy"]["blocks_per_ckpt"] is None


@pytest.mark.slow
def test_the_profile_times_each_module(tmp_path):
    run = train(tmp_path / "run", "--max_steps", 1, "--profile")
    assert json.loads((run.folder / "profile/trace.json").read_text())["traceEvents"]
    lines = (run.folder / "profile/modules.txt").read_text().splitlines()[1:]
    rows = {name: (float(a), float(b)) for name, a, b, _ in (x.rsplit(None, 3) for x in lines)}
    for direction in (0, 1):
        assert rows["model"][direction] > rows["model.evoformer"][direction] > 0


@pytest.mark.slow
def test_the_example_makes_a_new_folder_and_says_what_it_learned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "openfold_example").mkdir()
    assert run_command("train", ["--example", "--max_steps", "2", *as_flags(SETTINGS)]) == 0
    run, said = Run(tmp_path / "openfold_example_2"), capsys.readouterr().out
    before, after = run.column("val/lddt_ca")
    assert f"{before:.2f} at step 0" in said
    assert f"{after:.2f} at step 2" in said
    assert str(run.folder) in said
    assert "2gtl_D" in (run.folder / "report.html").read_text()
    assert run.config()["optimizer"]["name"] == "muon"


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_the_example_resumes_with_the_optimizer_that_it_had(optimizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["--example", "--config_preset", "tiny", "--num_sanity_val_steps", "0"]
    words += ["--resume_from_ckpt", "auto", *as_flags(SETTINGS | {"data.eval.crop_size": 8})]
    first = ["--max_steps", "1", "--set", f"optimizer.name={optimizer}"]
    assert run_command("train", [*words, *first]) == 0
    assert run_command("train", [*words, "--max_steps", "2"]) == 0
    assert Run(tmp_path / "openfold_example").config()["optimizer"]["name"] == optimizer
