"""An edit of config.py acts in a new run, in fine-tuning and in prediction, and not in a resume."""

import json

import pytest
import safetensors.torch
import torch

from openfold import config as config_file
from openfold.allowed import count
from openfold.cli.main import run_command
from openfold.config import PRESETS, model_config
from openfold.errors import InputError
from openfold.model.model import AlphaFold
from openfold.settings.checks import check_config
from openfold.settings.keys import flatten
from openfold.settings.overrides import apply_overrides
from openfold.training import example_data, plan_run, train
from openfold.weights.loading import load_model
from openfold.weights.saving import save_weights
from tests.training.jobs import SETTINGS, Run

CROP, RATE, LAYERS = (
    "data.train.crop_size",
    "optimizer.learning_rate",
    "model.structure_module.no_blocks",
)
WIDTH = "model.heads.lddt.c_hidden"


@pytest.fixture
def edit(monkeypatch):
    """Changes the preset `tiny`, as if in the file."""
    monkeypatch.setitem(PRESETS, "tiny", dict(PRESETS["tiny"]))
    return PRESETS["tiny"].update


@pytest.fixture
def declare(monkeypatch):
    def declare(section, name, value):
        def declarations():
            tree = original()
            inner = tree
            for part in section.split("."):
                inner = inner[part]
            inner[name] = value
            return tree

        original = config_file.declarations
        monkeypatch.setattr(config_file, "declarations", declarations)

    return declare


@pytest.fixture(params=["as saved today", "as 73d4514 saved them"])
def weights(request, tmp_path):
    """Of a run that had set its own rate."""
    config, path = apply_overrides(model_config("tiny"), {RATE: 0.5}), tmp_path / "w.safetensors"
    save_weights(AlphaFold(config).state_dict(), config, path)
    if "73d4514" in request.param:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["config"])
        del stored["guard"]["max_skipped_share"], stored["model"]["heads"]["tm"]["max_bin"]
        metadata = {"openfold_format": "1", "config": json.dumps(stored)}
        safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, metadata)
    return path


def planned(folder, **options):
    return plan_run(example_data().train, folder / "run", accelerator="cpu", **options)


def test_unedited_weights_give_their_own_settings_in_silence(weights, tmp_path, caplog):
    expected = apply_overrides(model_config("tiny"), {RATE: 0.5})
    assert flatten(load_model(weights).config) == flatten(expected)
    assert planned(tmp_path, init_weights=weights).config[RATE] == 0.5 and not caplog.messages


def test_fine_tuning_and_prediction_take_the_edits_and_say_which(weights, edit, tmp_path, caplog):
    edit({CROP: 48, LAYERS: 3, RATE: 0.25, "data.predict.max_extra_msa": 7})
    for config in (planned(tmp_path, init_weights=weights).config, load_model(weights).config):
        assert (config[CROP], config[LAYERS], config.data.predict.max_extra_msa) == (48, 3, 7)
        assert config[RATE] == 0.5
    assert f"  {CROP}: 64 -> 48" in caplog.text and f"  {LAYERS}: 4 -> 3" in caplog.text
    assert "had set these itself" in caplog.text and f"  {RATE}: 0.5, not 0.25" in caplog.text


def test_a_named_preset_takes_its_edits_too(weights, edit, tmp_path):
    edit({LAYERS: 3, RATE: 0.25})
    config = planned(tmp_path, init_weights=weights, preset="tiny").config
    assert (config[LAYERS], config[RATE]) == (3, 0.25)
    assert load_model(weights, preset="initial_training").config[LAYERS] == 3


@pytest.mark.parametrize("preset", [None, "tiny"])
def test_an_edit_of_a_shape_acts_only_on_request(weights, edit, tmp_path, caplog, preset):
    edit({WIDTH: 8})
    assert load_model(weights, preset=preset).config[WIDTH] == 32
    assert planned(tmp_path, init_weights=weights, preset=preset).config[WIDTH] == 32
    assert caplog.text.count(f"only with --partial_weights:\n  {WIDTH}: 32, not 8") == 2
    assert (
        load_model(weights, preset=preset, partial=True).aux_heads.plddt.linear_2.in_features == 8
    )
    assert "aux_heads.plddt.linear_2.weight" in caplog.text


def test_the_tm_head_can_be_switched_on_for_fine_tuning(weights, edit, tmp_path):
    edit({"model.heads.tm.enabled": True, "loss.tm.weight": 0.1})
    assert planned(tmp_path, init_weights=weights).config.loss.tm.weight == 0.1
    assert load_model(weights).aux_heads.tm is None


@pytest.mark.parametrize("from_weights", [False, True])
@pytest.mark.parametrize("blocks", [None, 1, 2])
def test_precision_and_checkpointing_can_be_chosen_there(
    weights, edit, tmp_path, monkeypatch, from_weights, blocks
):
    monkeypatch.setattr("openfold.training.planning.setup.best_precision", lambda kind: "bf16")
    start = {"init_weights": weights} if from_weights else {"preset": "tiny"}
    setup = planned(tmp_path, **start).setup
    assert setup.config.globals.precision == "bf16" and not setup.keep_checkpointing
    edit({"globals.precision": "32", "globals.blocks_per_ckpt": blocks})
    setup = planned(tmp_path, **start).setup
    assert (setup.config.globals.precision, setup.config.globals.blocks_per_ckpt) == ("32", blocks)
    assert setup.keep_checkpointing
    edit(
        {
            "globals.precision": "16",
            "globals.blocks_per_ckpt": "auto",
            "globals.offload_activations": True,
        }
    )
    assert load_model(weights).policy.precision == "16"


@pytest.mark.slow
@pytest.mark.parametrize("preset", [None, "tiny"])
def test_a_resume_keeps_its_settings_and_says_what_it_ignores(edit, tmp_path, caplog, preset):
    edit(SETTINGS | {"globals.blocks_per_ckpt": 1})
    train(planned(tmp_path, preset="tiny", max_steps=1))
    assert Run(tmp_path / "run").config()["run"]["policy"]["blocks_per_ckpt"] == 1
    edit({CROP: 8, "ema.decay": 0.5})
    for steps in (2, 3):  # the second time from a checkpoint that was written after the edit
        caplog.clear()
        options = {"resume_from_ckpt": "auto", "settings": {"ema.decay": 0.5}, "max_steps": steps}
        outcome = train(planned(tmp_path, preset=preset, **options))
        assert Run(tmp_path / "run").checkpoint()["config"]["data"]["train"]["crop_size"] == 16
        assert (
            f"are ignored. To take one, pass it with --set:\n  {CROP}: 16, not 8\n" in caplog.text
        )
    assert load_model(outcome.weights).config[CROP] == 8


def test_a_new_key_needs_no_second_declaration(declare, weights, caplog):
    declare("data.train", "no_heads", count(3))  # a name that some code reads
    declare("optimizer", "stiffness", 0.5)
    config = apply_overrides(
        model_config("tiny"), {"data.train.no_heads": 5, "optimizer.stiffness": 2}
    )
    assert (config.data.train.no_heads, config.optimizer.stiffness) == (5, 2.0)
    assert load_model(weights).config.data.train.no_heads == 3 and not caplog.messages
    for key, value in {"data.train.no_heads": 0, "optimizer.stiffness": "x"}.items():
        with pytest.raises(InputError, match=f"{key} is"):
            apply_overrides(model_config("tiny"), {key: value})


def test_a_new_key_that_nothing_reads_is_named(declare, caplog):
    declare("optimizer", "qzx", 1)
    check_config(model_config("tiny"))
    assert "optimizer.qzx is declared in config.py, but nothing" in caplog.text
    declare("data.train", "max_msa_clustres", 64)
    with pytest.raises(InputError, match=r"Did you mean 'data\.train\.max_msa_clusters'"):
        check_config(model_config("tiny"))


@pytest.mark.slow
def test_a_loss_with_a_weight_that_nothing_computes_is_refused(declare, edit, tmp_path):
    edit(SETTINGS)
    declare("loss", "qzx", {"weight": 0.5})
    with pytest.raises(InputError, match=r"loss\.qzx\.weight is not 0, but nothing computes"):
        train(planned(tmp_path, preset="tiny", max_steps=1))


def test_weights_with_a_setting_that_config_py_has_lost_still_load(declare, tmp_path, caplog):
    with pytest.MonkeyPatch.context() as patch:
        original = config_file.declarations
        patch.setattr(config_file, "declarations", lambda: original() | {"stiffness": 1.0})
        model = AlphaFold(model_config("tiny"))
        save_weights(model.state_dict(), model.config, tmp_path / "fork.safetensors")
    loaded = load_model(tmp_path / "fork.safetensors")
    assert "has settings that config.py lacks: stiffness" in caplog.text
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "residues"),
    [
        ("--set data.train.crop=false", 384),
        ("--set data.train.crop=false --longest 40", 40),
        ("--longest 12", 12),
        ("--longest 40", 16),
    ],
)
def test_the_plan_takes_the_crop_in_effect(edit, capsys, monkeypatch, flags, residues):
    edit(SETTINGS | {"globals.chunk_size": 400})  # few tiles, which are quick to trace
    monkeypatch.setattr("openfold.memory.plan.Planner.largest_crop", lambda *_: None)
    assert run_command("plan", ["--config_preset", "tiny", "--json", *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["shape"]["residues"] == residues
