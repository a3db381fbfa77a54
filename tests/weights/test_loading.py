import itertools
import json
import os
import shutil
from collections import deque

import numpy as np
import pytest
import safetensors.torch
import torch
from openfold.utils.import_weights import import_jax_weights_, import_openfold_weights_

from openfold.cli.main import run_command
from openfold.config import model_config
from openfold.errors import InputError
from openfold.model.model import AlphaFold
from openfold.settings.storage import config_differences, config_to_dict
from openfold.weights import names
from openfold.weights.architecture import (
    FUSED,
    POINTWISE_HEADS,
    STRUCTURE_LAYERS,
    TEMPLATES,
    TM_HEAD,
    architecture_of,
)
from openfold.weights.deepmind import read_npz
from openfold.weights.deepmind_table import ROOT
from openfold.weights.loading import adopt_architecture, load_model, load_weights_, read_weights
from openfold.weights.saving import save_weights
from tests.support import micro_config
from tests.weights.layouts import (
    LAYOUTS,
    assert_same_state,
    lightning_checkpoint,
    micro_model,
    prefixed,
    v1_names,
)

# No two widths are equal, so that reading one from the wrong tensor shows.
ODD_WIDTHS = {
    "globals.c_m": 10,
    "globals.c_z": 6,
    "globals.c_s": 14,
    "globals.c_t": 9,
    "globals.c_e": 7,
    "model.input_embedder.relpos_k": 11,
    "model.recycling_embedder.no_bins": 13,
    "model.evoformer_stack.no_blocks": 2,
    "model.evoformer_stack.no_heads_msa": 3,
    "model.evoformer_stack.c_hidden_msa_att": 5,
    "model.evoformer_stack.c_hidden_mul": 12,
    "model.template.distogram.no_bins": 17,
    "model.structure_module.no_qk_points": 3,
    "model.structure_module.no_v_points": 5,
    "model.structure_module.no_resnet_blocks": 3,
    "model.heads.lddt.no_bins": 20,
    "model.heads.distogram.no_bins": 30,
    "model.heads.tm.no_bins": 40,
    TM_HEAD: True,
    STRUCTURE_LAYERS: 8,
    POINTWISE_HEADS: 4,
}


@pytest.fixture(scope="module")
def model():
    return micro_model()


def saved(model, path):
    save_weights(model.state_dict(), model.config, path)
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_load_into_a_network(layout, model, tmp_path):
    LAYOUTS[layout](model.state_dict(), tmp_path / "weights")
    target = AlphaFold(model.config)
    report = load_weights_(target, tmp_path / "weights")
    assert (report.missing, report.unexpected) == ((), ())
    assert_same_state(target.state_dict(), model.state_dict())


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
@pytest.mark.parametrize(("multimer", "fused"), [(False, False), (True, True), (True, False)])
def test_widths_are_read_from_the_shapes(multimer, fused, suffix, tmp_path):
    overrides = ODD_WIDTHS | {FUSED: fused}
    if multimer:
        overrides["model.template.template_pointwise_attention.c_hidden"] = 16
    original = micro_model(multimer, overrides)
    loaded = load_model(saved(original, tmp_path / f"weights{suffix}"))
    assert architecture_of(loaded.config) == architecture_of(original.config)
    assert_same_state(loaded.state_dict(), original.state_dict())


def test_an_export_names_the_settings_that_it_cannot_store(model, tmp_path, caplog):
    saved(model, tmp_path / "weights.npz")
    assert f"--set {STRUCTURE_LAYERS}=2" in caplog.text


def test_tiny_is_recognised_without_a_config(tmp_path, caplog):
    path = saved(AlphaFold(model_config("tiny")), tmp_path / "anything.pt")
    assert config_differences(model_config("tiny"), read_weights(path).config) == {}
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("params_model_2.npz", "model_2"),
        ("finetuning_3.pt", "finetuning"),
        ("params_model_1_multimer_v3.npz", "model_1"),
    ],
)
def test_a_released_name_gives_its_preset_unless_it_lies(name, preset, model, tmp_path):
    assert read_weights(saved(model, tmp_path / name)).config.preset == preset


def test_our_files_keep_their_config_but_not_how_they_ran(tmp_path):
    trained = micro_model(overrides={"globals.precision": "bf16", "globals.backend": "triton"})
    saved(trained, tmp_path / "weights.safetensors")
    assert config_differences(trained.config, read_weights(tmp_path).config) == {
        "globals.precision": ("bf16", "32"),
        "globals.backend": ("triton", "auto"),
    }


def test_our_checkpoint_gives_the_average_or_the_trained_weights(model, tmp_path):
    state = model.state_dict()
    averaged = {"evoformer.linear.bias": state["evoformer.linear.bias"] + 1}
    checkpoint = {
        "openfold_format": 1,
        "config": config_to_dict(model.config),
        "state_dict": prefixed("model.", state),
        "ema": {"params": averaged, "decay": 0.9},
    }
    torch.save(checkpoint, path := tmp_path / "last.ckpt")
    assert_same_state(read_weights(path).state_dict, state | averaged)
    assert_same_state(read_weights(path, ema=False).state_dict, state)
    torch.save(checkpoint | {"openfold_format": 2}, path)
    with pytest.raises(InputError, match="format version 2"):
        read_weights(path)


def test_newer_safetensors_are_refused(model, tmp_path):
    metadata = {"openfold_format": "2", "config": "{}"}
    safetensors.torch.save_file(model.state_dict(), tmp_path / "new", metadata)
    with pytest.raises(InputError, match="format version 2"):
        read_weights(tmp_path / "new")


@pytest.mark.parametrize("trust_pickle", [False, True])
def test_a_pickled_config_tells_what_shapes_do_not(trust_pickle, model, tmp_path):
    torch.save(lightning_checkpoint(model.state_dict(), model.config), tmp_path / "a.ckpt")
    loaded = load_model(tmp_path / "a.ckpt", trust_pickle=trust_pickle)
    assert architecture_of(loaded.config) == architecture_of(model.config)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("function", [shutil.copyfile, os.symlink])
def test_code_in_a_checkpoint_runs_only_when_trusted(function, zipped, model, tmp_path):
    marker, path = tmp_path / "ran", tmp_path / "a.ckpt"
    content = {"state_dict": model.state_dict(), "callback": Calls(function, __file__, str(marker))}
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    if zipped and function is not os.symlink:  # torch lets nothing stand in for the os module
        assert_same_state(read_weights(path).state_dict, model.state_dict())
    else:
        with pytest.raises(InputError, match="--trust_pickle"):
            read_weights(path)
    assert not marker.exists()
    assert_same_state(read_weights(path, trust_pickle=True).state_dict, model.state_dict())
    assert marker.exists()


def test_an_npz_with_objects_is_refused(tmp_path):
    marker = tmp_path / "ran"
    np.savez(tmp_path / "a.npz", a=np.array([Calls(os.mkdir, marker)], dtype=object))
    with pytest.raises(InputError, match=r"a\.npz"):
        read_weights(tmp_path / "a.npz")
    assert not marker.exists()


def test_ptm_weights_bring_their_head_to_any_preset(tmp_path):
    path = saved(micro_model(overrides={TM_HEAD: True}), tmp_path / "a.pt")
    loaded = load_model(path, preset="model_1")
    assert loaded.config[TM_HEAD] and loaded.config.data.predict.max_extra_msa == 5120


def test_a_missing_ptm_head_is_dropped_for_prediction_and_new_for_training(model, tmp_path, caplog):
    path = saved(model, tmp_path / "a.safetensors")
    assert not load_model(path, preset="model_1_ptm").config[TM_HEAD]
    with pytest.raises(InputError, match=r"lacks aux_heads\.tm"):
        load_model(path, {TM_HEAD: True})

    config = adopt_architecture(model_config("finetuning_ptm"), read_weights(path))
    assert (config.loss.tm.weight, config.globals.c_m, config[STRUCTURE_LAYERS]) == (0.1, 16, 2)
    report = load_weights_(AlphaFold(config), path)
    assert report.missing == ("aux_heads.tm.linear.weight", "aux_heads.tm.linear.bias")
    assert "start untrained" in caplog.text


def test_templates_need_both_the_file_and_the_preset(model, tmp_path, caplog):
    without = saved(micro_model(overrides={TEMPLATES: False}), tmp_path / "a.npz")
    assert not load_model(without, preset="model_1").config.data.common.use_templates
    assert not load_model(saved(model, tmp_path / "b.npz"), preset="model_3").config[TEMPLATES]
    assert "also holds template_embedder." in caplog.text


def test_settings_that_the_user_gave_are_kept(model, tmp_path):
    weights = read_weights(saved(model, tmp_path / "a.safetensors"))
    config = micro_config(overrides={STRUCTURE_LAYERS: 5, "globals.c_s": 24})
    adopt_architecture(config, weights, keep=[STRUCTURE_LAYERS])
    assert (config[STRUCTURE_LAYERS], config.globals.c_s) == (5, 16)
    with pytest.raises(InputError, match="holds a monomer network"):
        adopt_architecture(model_config("tiny_multimer"), weights)


def test_a_mismatch_is_named_and_changes_nothing(model, tmp_path):
    target = micro_model(overrides={"globals.c_s": 24}, seed=1)
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    with pytest.raises(InputError, match=r"evoformer\.linear\.weight \(\[16, 16\] in the file"):
        load_weights_(target, saved(model, tmp_path / "a.pt"))
    assert_same_state(target.state_dict(), before)


@pytest.mark.parametrize(
    "lost", ["evoformer.linear.bias", "structure_module.ipa.linear_b.weight", "linear_k.weight"]
)
def test_a_lost_parameter_is_named(lost, model, tmp_path):
    torch.save({k: v for k, v in model.state_dict().items() if lost not in k}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=rf"a\.pt lacks .*{lost}"):
        load_model(tmp_path / "a.pt")


def test_an_unknown_array_is_reported(model, tmp_path):
    arrays = read_npz(saved(model, tmp_path / "a.npz")) | {f"{ROOT}new_head//bias": np.ones(3)}
    np.savez(tmp_path / "b.npz", **arrays)
    target = AlphaFold(model.config)
    report = import_jax_weights_(target, tmp_path / "b.npz", version="model_1")
    assert report.unexpected == (f"{ROOT}new_head//bias",)
    assert_same_state(target.state_dict(), model.state_dict())


def test_upstreams_function_takes_released_names(model):
    target = AlphaFold(model.config)
    import_openfold_weights_(target, prefixed("model.", v1_names(model.state_dict())))
    assert_same_state(target.state_dict(), model.state_dict())


def test_fused_arrays_are_left_then_right(tmp_path):
    """The fused import is checked against AlphaFold's outputs; this ties the unfused one to it."""
    fused = micro_model(multimer=True)
    unfused = load_model(saved(fused, tmp_path / "fused.safetensors"), {FUSED: False})
    assert_same_state(names.with_fusion(unfused.state_dict(), True), fused.state_dict())
    joined = read_npz(saved(fused, tmp_path / "fused.npz"))
    apart = read_npz(saved(unfused, tmp_path / "unfused.npz"))
    for direction in ("incoming", "outgoing"):
        scope = f"{ROOT}evoformer/evoformer_iteration/triangle_multiplication_{direction}"
        halves = [apart[f"{scope}/{side}_gate//weights"] for side in ("left", "right")]
        assert np.array_equal(joined[f"{scope}/gate//weights"], np.concatenate(halves, -1))


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz"])
def test_a_cut_file_is_explained(suffix, model, tmp_path):
    path = saved(model, tmp_path / f"a{suffix}")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=f"a{suffix} is damaged or cut short"):
        read_weights(path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "it is empty"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.write_text("version https://git-lfs"), "starts with b'version"),
        (lambda path: torch.save({"fc.weight": torch.ones(2)}, path), "no AlphaFold2.*fc.weight"),
        (lambda path: torch.save([1], path), "holds a list"),
        (lambda path: torch.save(deque([1]), path), "--trust_pickle"),
    ],
)
def test_other_files_are_explained(write, cause, tmp_path):
    write(tmp_path / "a.pt")
    with pytest.raises(InputError, match=rf"a\.pt.*{cause}"):
        read_weights(tmp_path / "a.pt")


def test_convert_goes_through_every_format(model, tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("a.npz", "b.safetensors", "c.pt", "d.npz")]
    saved(model, paths[0])
    settings = ["--set", f"{STRUCTURE_LAYERS}=2", "--set", f"{POINTWISE_HEADS}=1"]
    settings += ["--set", "model.template.template_pointwise_attention.c_hidden=8"]
    for source, destination in itertools.pairwise(paths):
        assert run_command("convert", [source, destination, *settings]) == 0
    np.testing.assert_equal(read_npz(paths[3]), read_npz(paths[0]))
    with safetensors.safe_open(paths[1], "pt") as archive:
        stored = json.loads(archive.metadata()["config"])
    assert stored["model"]["structure_module"]["no_blocks"] == 2
    assert_same_state(torch.load(paths[2], weights_only=True), model.state_dict())

    assert run_command("convert", paths[:2]) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert run_command("convert", [*paths[:2], "--overwrite"]) == 0
    assert run_command("convert", [paths[0], str(tmp_path / "e.bin")]) == 1
    assert "must end in" in capsys.readouterr().err


def test_what_deepminds_layout_cannot_hold_is_refused(tmp_path):
    deep = micro_model(overrides={"model.structure_module.no_transition_layers": 2})
    with pytest.raises(InputError, match=r"no place for structure_module\.transition\.layers\.1"):
        saved(deep, tmp_path / "a.npz")
    assert list(tmp_path.iterdir()) == []
