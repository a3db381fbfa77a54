"""A setting that cannot matter in a run is answered in one line, and no other is."""

import dataclasses
import json

import pytest

from openfold.cli.main import run_command
from openfold.config import PRESETS, model_config
from openfold.errors import InputError
from openfold.settings import idle
from openfold.settings.keys import flatten
from openfold.settings.overrides import apply_overrides
from openfold.settings.storage import config_to_dict
from openfold.training import example_data, plan_run


@pytest.fixture
def warnings_of(tmp_path, caplog):
    def plan(settings, preset="tiny", data=None, **options):
        data = data or example_data()
        plan_run(data, tmp_path, preset=preset, settings=settings, accelerator="cpu", **options)
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    return plan


@pytest.mark.parametrize(
    ("key", "value", "beside", "cause"),
    [
        ("finetune.lora_alpha", 8, {}, "finetune.lora_rank is 0"),
        ("finetune.lora_targets", ["evoformer.*"], {}, "finetune.lora_rank is 0"),
        ("data.train.distillation_prob", 0.5, {}, "without a distillation set"),
        ("data.filters.min_distillation_plddt", 70, {}, "without a distillation set"),
        ("data.train.spatial_crop_prob", 1, {}, "monomer"),
        ("data.common.max_msa_rows_per_chain", 99, {}, "monomer"),
        ("loss.fape.interface_backbone.weight", 1, {}, "monomer"),
        ("model.heads.tm.iptm_weight", 1, {"model.heads.tm.enabled": True}, "monomer"),
        ("loss.violation.average_clashes", True, {}, "loss.violation.weight is 0"),
        ("loss.fape.backbone.clamp_distance", 5, {"data.supervised.clamp_prob": 0}, "prob is 0"),
        ("loss.tm.no_bins", 32, {}, "model.heads.tm.enabled is false"),
        ("data.train.max_templates", 1, {"data.common.use_templates": False}, "is false"),
        ("data.train.max_templates", 8, {}, "max_template_hits, which is 4"),
        ("data.train.crop_size", 32, {"data.train.crop": False}, "data.train.crop is false"),
        ("model.evoformer_stack.msa_dropout", 0.5, {"globals.dropout": False}, "is false"),
        ("loss_scaler.hysteresis", 3, {}, "unless the precision is 16"),
        ("optimizer.total_steps", 9, {}, "decay_shape is 'steps'"),
        ("optimizer.decay_factor", 0.5, {"optimizer.decay_shape": "cosine"}, "'cosine'"),
        ("data.data_module.data_loaders.bucket_by_length", True, {}, "one sample"),
    ],
)
def test_an_idle_setting_is_answered(warnings_of, key, value, beside, cause):
    (line,) = warnings_of({key: value} | beside)
    assert line.startswith(f"Setting {key} has no effect") and cause in line


def test_a_monomers_loss_is_idle_on_a_multimer(warnings_of):
    settings = {"loss.fape.backbone.weight": 1, "data.train.spatial_crop_prob": 1}
    (line,) = warnings_of(settings, "tiny_multimer")
    assert "loss.fape.backbone.weight has no effect on a multimer" in line


def test_settings_of_data_that_is_not_given(warnings_of):
    source = dataclasses.replace(example_data().train, template_dir=None)
    first, second = warnings_of(
        {"data.eval.crop_size": 16, "data.train.max_templates": 1}, data=source
    )
    assert "without a validation set" in first and "without a template folder" in second


@pytest.mark.parametrize(
    "settings",
    [
        {"finetune.lora_rank": 2, "finetune.lora_alpha": 8},
        {"loss.violation.weight": 1, "loss.violation.average_clashes": True},
        {"globals.precision": "16", "loss_scaler.hysteresis": 3},
        {"model.template.enabled": False, "loss.distogram.weight": 0},
        {"loss.distogram.weight": 0, "loss.distogram.no_bins": 32},  # it sizes the head too
        {"data.predict.max_msa_clusters": 8},  # the weights carry it
        flatten(model_config("tiny", train=True)),
    ],
)
def test_settings_that_act_get_no_answer(warnings_of, settings):
    assert warnings_of(settings) == []


def test_one_cause_is_one_line(warnings_of):
    keys = [key for key in flatten(model_config("tiny")) if key.startswith("loss_scaler.")]
    (line,) = warnings_of({key: model_config("tiny")[key] for key in keys})
    assert "and 1 more have no effect" in line


def test_a_rate_that_ends_before_the_run(warnings_of):
    settings = {"optimizer.decay_shape": "linear", "optimizer.total_steps": 30}
    (line,) = warnings_of(settings, max_steps=50)
    assert "0 after step 30" in line


def test_a_rate_of_0(warnings_of):
    (line,) = warnings_of({"optimizer.learning_rate": 0})
    assert "no parameter will change" in line


def test_an_idle_edit_of_config_py(warnings_of, monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["tiny"] | {"finetune.lora_alpha": 8.0})
    (line,) = warnings_of({})
    assert "finetune.lora_alpha has no effect" in line


def test_a_training_setting_in_a_prediction(caplog):
    given = {"data.train.crop_size": 8, "data.predict.max_msa_clusters": 8}
    idle.say_what_cannot_act(apply_overrides(model_config("tiny"), given), given, idle.PREDICTION)
    assert caplog.messages == ["Setting data.train.crop_size has no effect outside training."]


def test_every_pattern_names_a_setting():
    keys = flatten(model_config("tiny"))
    patterns = " ".join([*idle._SWITCHES, *idle._SWITCHES.values(), idle.PREDICTION[0].patterns])
    assert [x for x in patterns.split() if not any(map(idle.Cause(x, "").covers, keys))] == []


def test_the_key_preset_chooses_a_runs_preset(tmp_path):
    plan = plan_run(example_data(), tmp_path, settings={"preset": "finetuning"})
    assert (plan.config.preset, plan.config.data.train.crop_size) == ("finetuning", 384)
    with pytest.raises(InputError, match="given twice"):
        plan_run(example_data(), tmp_path, settings={"ema.decay": 0.5, "ema": {"decay": 0.6}})


def test_flags_that_another_makes_idle(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(config_to_dict(model_config("tiny"))))
    flags = ["--config_preset", "finetuning", "--experiment_config_json", str(path)]
    flags += ["--set", "finetune.lora_rank=2", "--lora_rank", "4"]
    assert run_command("plan", [*flags, "--set", "loss.tm.weight=1"]) == 1  # saves the planning
    said = capsys.readouterr().err
    assert "--set finetune.lora_rank has no effect: --lora_rank 4 takes its place" in said
    assert "--config_preset finetuning has no effect: the settings are a whole config" in said
