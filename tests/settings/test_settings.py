import argparse
import json
import re

import pytest

from openfold import config as config_file
from openfold.cli.flags.common import add_config_arguments, config_from
from openfold.config import PRESETS, assign, default_config, model_config
from openfold.errors import InputError
from openfold.settings.checks import check_config
from openfold.settings.crop import crop_in_effect
from openfold.settings.keys import flatten, leaf_name
from openfold.settings.overrides import apply_overrides
from openfold.settings.rules import RULES
from openfold.settings.storage import config_differences, config_from_dict, config_to_dict


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    add_config_arguments(parser, "tiny")
    return config_from(parser.parse_args([str(flag) for flag in flags]))


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_valid_and_survives_storage(name):
    config = model_config(name, train=True)
    check_config(config)
    stored = json.loads(json.dumps(config_to_dict(config)))
    assert config_differences(config, config_from_dict(stored)) == {}


def test_every_rule_belongs_to_a_setting():
    assert set(RULES) == set(map(leaf_name, flatten(default_config())))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("initial_training", "data.train.crop_size", 256),
        ("initial_training", "data.predict.max_msa_clusters", 512),
        ("initial_training", "globals.precision", "32"),
        ("initial_training", "globals.blocks_per_ckpt", None),
        ("finetuning", "data.train.max_extra_msa", 5120),
        ("finetuning_no_templ_ptm", "data.common.use_templates", False),
        ("finetuning_no_templ_ptm", "loss.tm.enabled", True),
        ("model_2", "data.predict.max_extra_msa", 1024),
        ("model_3_ptm", "data.predict.max_extra_msa", 5120),
        ("model_4_multimer_v3", "data.predict.max_extra_msa", 1152),
        (
            "model_1_multimer_v2",
            "model.template.template_pair_stack.fuse_projection_weights",
            False,
        ),
        ("model_1_multimer_v3", "data.common.max_recycling_iters", 20),
        ("multimer_finetuning", "data.common.max_recycling_iters", 3),
        ("multimer_finetuning", "model.recycle_early_stop_tolerance", -1),
        ("tiny", "model.template.enabled", True),
    ],
)
def test_preset_values(name, key, value):
    assert flatten(model_config(name))[key] == value


def test_presets_that_do_not_exist():
    with pytest.raises(InputError, match="ESM embeddings"):
        model_config("seq_model_esm1b")
    with pytest.raises(InputError, match="Did you mean 'finetuning'"):
        model_config("finetunning")


def test_linked_keys_move_together_within_one_config():
    config, other = from_flags("--set", "model.evoformer_stack.c_z=24"), model_config("tiny")
    assert config.globals.c_z == config.model.heads.distogram.c_z == 24 != other.globals.c_z


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("data.train.crop_sise=8", "Did you mean 'data.train.crop_size'"),
        ("batch_size=2", "Did you mean 'data.data_module.data_loaders.batch_size'"),
        ("data.train.crop_size=0", "data.train.crop_size is 0; it must be a whole number"),
        ("data.train.crop_size=12.5", "whole number"),
        ("data.train.crop_size=true", "whole number"),
        ("optimizer.learning_rate=nan", "must be a number"),
        ("optimizer.learning_rate=0,001", "must be a number"),
        ("globals.dropout=maybe", "true or false"),
        ("globals.backend=cuda", "'portable'"),
        ("data.train", "expected KEY=VALUE"),
        ("data.train=3", "Unknown setting"),
        ("loss.tm.weight=1", "model.heads.tm.enabled is false"),
        ("data.common.masked_msa.same_prob=0.9", "more than 1"),
        ("data.eval.crop=true", "together"),
        ("loss.distogram.min_bin=30", "must be below"),
        ("globals.offload_activations=true", "blocks_per_ckpt"),
        ("globals.is_multimer=true", "multimer features need 21"),
        ("globals.seqemb_mode_enabled=true", "not implemented"),
        ("loss.fape.backbone.clamp_distance=-10", "above 0"),
        ("loss.fape.sidechain.clamp_distance=0", "above 0"),
        ("loss.fape.intra_chain_backbone.clamp_distance=-1", "above 0"),
        ("loss.fape.interface_backbone.clamp_distance=-1", "above 0"),
        ("loss.chain_center_of_mass.clamp_distance=4", "0 or less"),
        ("data.filters.min_distillation_plddt=500", "from 0 to 100"),
        ("globals.keep_intermediates=1", "True or False"),
        ('model.heads.tm={"enabled": true, "no_bins": 2}', "3 or more"),
        ("loss.fape.weight=1e39", "within"),
        ("preset=finetunning", "Did you mean 'finetuning'"),
        ('ema={"decay": 0.5, "decay": 0.6}', "given twice"),
    ],
)
def test_bad_settings_are_refused(assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_flags("--set", assignment)


def test_values_as_people_type_them():
    config = from_flags(
        *["--set", "optimizer.learning_rate = 3e-4", "--set", "globals.dropout=False"],
        *["--set", "optimizer.warmup_steps=1e3", "--set", "optimizer.clip_norm=None"],
        *["--set", "globals.precision=bf16-mixed", "--set", "finetune.freeze=evoformer.*"],
        *["--set", "loss.fape.weight=2", "--set", "loss.distogram.weight=.5"],
    )
    optimizer = config.optimizer
    assert (optimizer.learning_rate, optimizer.warmup_steps, optimizer.clip_norm) == (
        3e-4,
        1000,
        None,
    )
    assert (config.globals.dropout, config.globals.precision) == (False, "bf16")
    assert config.finetune.freeze == ("evoformer.*",)
    assert (config.loss.fape.weight, config.loss.distogram.weight) == (2, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_flat_or_nested_and_set_comes_last(tmp_path, encoding):
    path = tmp_path / "overrides.json"
    text = '{"data.train.crop_size": 10,\r\n "ema": {"decay": 0.5}, "globals.c_z": 4}'
    path.write_text(text, encoding)
    config = from_flags("--experiment_config_json", path, "--set", "globals.c_z=12")
    assert (config.data.train.crop_size, config.ema.decay, config.globals.c_z) == (10, 0.5, 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"ema.decay": 0.5,}', "line 1"),
        ("[1]", "expected a JSON object"),
        ('{"ema.decay": 0.5, "ema.decay": 0.6}', "given twice"),
        ('{"ema.decay": 0.5, "ema": {"decay": 0.6}}', "given twice"),
        ('{"data": {"train.crop_size": 8, "train": {"crop_size": 9}}}', "given twice"),
        ('{"ema": {"decay": 0.5}, "ema": {}}', "given twice"),
        ('{"globals.c_z": 8, "model.evoformer_stack.c_z": 16}', "given twice"),
        ('{"data.train.clamp_prob": 0, "data.supervised.clamp_prob": 1}', "given twice"),
        ('{"ema.decay": NaN}', "ema.decay is nan"),
        ('{"ema.decai": 0.5}', "Did you mean 'ema.decay'"),
        ('{"format_version": 2}', "format version 2"),
    ],
)
def test_bad_json_names_the_file(tmp_path, text, message):
    path = tmp_path / "overrides.json"
    path.write_text(text)
    with pytest.raises(InputError, match=f"overrides.json.*{message}"):
        from_flags("--experiment_config_json", path)


def test_a_key_may_be_repeated_with_the_same_value(tmp_path):
    path = tmp_path / "overrides.json"
    path.write_text('{"ema.decay": 0.5, "ema.decay": 0.5, "ema": {"decay": 0.5}}')
    assert from_flags("--experiment_config_json", path).ema.decay == 0.5


def test_a_key_that_is_dotted_and_nested_is_refused_in_python_too():
    with pytest.raises(InputError, match="given twice"):
        apply_overrides(model_config("tiny"), {"ema.decay": 0.5, "ema": {"decay": 0.6}})


def test_of_two_assignments_the_later_is_taken_with_a_warning(caplog):
    names = ["globals.c_z=8", "model.evoformer_stack.c_z=16", "globals.c_z=24"]
    assert from_flags(*(f"--set={name}" for name in names)).model.evoformer_stack.c_z == 24
    assert "16 and 24. The later one is taken" in caplog.text


def test_the_validation_crop_follows_its_size_as_upstream(tmp_path):
    assert crop_in_effect(from_flags("--set", "data.eval.crop_size=16"), "eval") == 16
    path = tmp_path / "config.json"
    for stored, typed in ((None, 16), (16, None)):
        config = apply_overrides(model_config("tiny"), {"data": {"eval": {"crop_size": stored}}})
        path.write_text(json.dumps(config_to_dict(config)))
        flags = ["--experiment_config_json", path, "--set", f"data.eval.crop_size={typed}"]
        assert crop_in_effect(from_flags(*flags), "eval") == typed


def test_the_key_preset_chooses_the_preset(tmp_path):
    (path := tmp_path / "overrides.json").write_text('{"preset": "finetuning"}')
    for flags in (["--set", "preset=finetuning"], ["--experiment_config_json", path]):
        assert config_differences(from_flags(*flags), model_config("finetuning")) == {}
        with pytest.raises(InputError, match="--config_preset model_1 conflicts"):
            from_flags(*flags, "--config_preset", "model_1")
    with pytest.raises(InputError, match="Choose the preset with"):
        apply_overrides(model_config("tiny"), {"preset": "finetuning"})
    path.write_text(json.dumps(config_to_dict(model_config("tiny"))))
    with pytest.raises(InputError, match="is a whole config"):
        from_flags("--experiment_config_json", path, "--set", "preset=finetuning")


def test_a_value_stored_before_it_had_a_range_does_not_lock_the_weights_away(caplog):
    stored = config_to_dict(model_config("tiny"))
    stored["loss"]["fape"]["backbone"]["clamp_distance"] = -1.0
    assert config_from_dict(stored).loss.fape.backbone.clamp_distance == 10
    assert "out of range; 10.0 is used" in caplog.text


def test_a_runs_config_serves_as_overrides(tmp_path):
    wanted = model_config("tiny_multimer", train=True)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config_to_dict(wanted) | {"run": {"seed": 1}}))
    assert config_differences(wanted, from_flags("--experiment_config_json", path)) == {}


def test_a_config_stored_before_a_setting_existed_takes_its_default():
    stored = config_to_dict(model_config("tiny"))
    del stored["guard"]
    assert config_from_dict(stored).guard == default_config().guard


def test_old_keys_are_answered_in_one_line(caplog):
    old = {"model.evoformer_stack.clear_cache_between_blocks": True, "data.train.clamp_prob": 0.5}
    assert apply_overrides(model_config("tiny"), old).data.supervised.clamp_prob == 0.5
    assert len(caplog.messages) == 2
    assert "clear_cache_between_blocks has no effect" in caplog.messages[0]


def test_keys_set_as_attributes_are_checked_when_the_model_is_built(caplog):
    from openfold.model.model import AlphaFold

    config = model_config("tiny")
    assign(config, "model.structure_module.inf", 1e4)
    config.model.evoformer_stack.clear_cache_between_blocks = True
    config.globals.use_lma = True
    assert AlphaFold(config).policy.backend == "portable"
    assert len(caplog.messages) == 3 and "use_lma maps to the 'portable'" in caplog.text
    config.model.evoformer_stack.no_block = 3
    with pytest.raises(InputError, match=r"Did you mean 'model\.evoformer_stack\.no_blocks'"):
        AlphaFold(config)


@pytest.mark.parametrize(
    ("right", "wrong", "hint"),
    [
        ('"batch_size": count(1)', '"batchsize": 2', "data.data_module.data_loaders.batch_size"),
        ('"batch_size": count(1)', '"batch_size": count(0)', "1 or more"),
        ('"data_loaders"', '"data_loader"', "data.data_module.data_loaders"),
        ('"data.train.crop_size": 64', '"data.train.cropsize": 64', "data.train.crop_size"),
    ],
)
def test_slips_in_config_py_itself(monkeypatch, right, wrong, hint):
    with open(config_file.__file__, encoding="utf-8") as stream:
        source = stream.read()
    assert right in source
    edited = {"__file__": config_file.__file__}
    exec(source.replace(right, wrong), edited)
    monkeypatch.setattr(config_file, "declarations", edited["declarations"])
    with pytest.raises(InputError, match=re.escape(hint)):
        check_config(edited["model_config"]("tiny"))
