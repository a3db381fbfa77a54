"""Chains that do not teach the confidence heads, and runs in which nothing can learn."""

import re

import pytest
import safetensors.torch

from openfold.cli.main import run_command
from openfold.data.loading.chain_set import ChainSet
from openfold.errors import InputError
from openfold.files import read_text
from openfold.model.model import AlphaFold
from openfold.training import example_data
from openfold.training.learning import check_learning
from openfold.weights.finetune import prepare_finetuning_
from tests.support import micro_config
from tests.training.jobs import Run, command, learned_state

BODY = ["*embedder*", "extra_msa_stack", "evoformer", "structure_module"]
HEADS = ["distogram", "masked_msa", "experimentally_resolved"]
ALL_BUT_PLDDT = [*BODY, *(f"aux_heads.{name}" for name in HEADS)]
ONLY_PLDDT = {f"loss.{x}.weight": 0 for x in ("fape", "supervised_chi", "distogram", "masked_msa")}


@pytest.fixture(scope="module")
def chains():
    return ChainSet(example_data().train, micro_config())


@pytest.fixture
def check(chains):
    """As if the example's chains had these resolutions, repeated."""
    original = chains.catalog.resolutions.copy()

    def run(resolutions, settings, others=(), is_scripted=False):
        for index in range(len(original)):
            chains.catalog.resolutions[index] = resolutions[index % len(resolutions)]
        config = micro_config(overrides=settings)
        prepare_finetuning_(model := AlphaFold(config), config.finetune)
        policy = model.policy
        check_learning(model, config, dict.fromkeys(["train", *others], chains), is_scripted)
        assert model.training and model.policy == policy

    yield run
    chains.catalog.resolutions[:] = original


def test_the_chains_that_are_left_out_are_counted(check, chains, caplog):
    count = len(chains.catalog.resolutions)
    check([0, 3.4, *[2.0] * count], {"loss.experimentally_resolved.weight": 0.01})
    assert f"2 of {count} training chain(s) do not train the confidence heads" in caplog.text
    assert "1 of them have no resolution record" in caplog.text
    advice = {key: float(value) for key, value in re.findall(r"--set (\S+)=(\S+)", caplog.text)}
    assert len(advice) == 4
    caplog.clear()
    check([0, 3.4, 2.0], {"loss.experimentally_resolved.weight": 0.01} | advice)
    assert "confidence" not in caplog.text


@pytest.mark.parametrize(
    ("resolution", "settings", "cause"),
    [
        (0, {"finetune.freeze": ALL_BUT_PLDDT}, "no chain has a resolution of 0.1 to 3 Å"),
        (0, ONLY_PLDDT, "no chain has a resolution"),
        (3.5, ONLY_PLDDT, "no chain has a resolution"),
        (0, {"finetune.lora_rank": 2, "finetune.lora_targets": "aux_heads.plddt.*"}, "resolution"),
        (2, ONLY_PLDDT | {"loss.plddt_loss.weight": 0}, "Every loss has a weight of 0"),
        (2, {"finetune.freeze": ALL_BUT_PLDDT, "loss.plddt_loss.weight": 0}, "do not depend on"),
        (
            2,
            ONLY_PLDDT
            | {"loss.plddt_loss.weight": 0, "loss.masked_msa.weight": 1}
            | {"data.train.masked_msa_replace_fraction": 0},
            "masked_msa_replace_fraction is 0",
        ),
    ],
)
def test_a_run_that_cannot_learn_is_refused(check, resolution, settings, cause):
    with pytest.raises(InputError, match=f"(?s)No trained parameter can get a gradient.*{cause}"):
        check([resolution], settings)
    check([resolution], settings, is_scripted=True)  # its own losses may teach


def test_one_chain_with_a_resolution_is_enough_unless_it_is_never_drawn(check):
    check([0, 2], {"finetune.freeze": ALL_BUT_PLDDT})
    with pytest.raises(InputError, match="no chain has a resolution"):
        check([0, 2], ONLY_PLDDT | {"data.train.distillation_prob": 1}, ["distillation"])


@pytest.mark.slow
def test_a_confidence_fine_tune_without_resolutions(tmp_path, from_start, start_weights, capsys):
    (own := tmp_path / "own").mkdir()
    for path in example_data().train.structure_dir.iterdir():
        text = read_text(path)
        for item in ("ls_d_res_high", "d_resolution_high"):
            text = text.replace(f".{item}", f".was_{item}")
        (own / path.name.removesuffix(".gz")).write_text(text)
    settings = {"finetune.freeze": ALL_BUT_PLDDT}
    arguments = command(tmp_path / "run", *from_start, "--max_steps", 1, settings=settings)
    arguments[0] = str(own)

    assert run_command("train", arguments) == 1
    said = capsys.readouterr().err
    assert re.search(r"warning: (\d+) of \1 training chain.*; \1 of them have no resolution", said)
    assert "No trained parameter can get a gradient" in said

    assert (
        run_command("train", [*arguments, *re.search("To include them: (.*)", said)[1].split()])
        == 0
    )
    trained = learned_state(Run(tmp_path / "run").checkpoint())["weights"]
    loaded = safetensors.torch.load_file(start_weights)
    moved = {name for name, before in loaded.items() if not before.equal(trained[name])}
    assert moved == {name for name in loaded if name.startswith("aux_heads.plddt.")}


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "stop"), [(1, 1), (9, 2)])
def test_a_run_whose_gradient_stays_0_is_stopped(tmp_path, capsys, steps, stop):
    """The head's last layer starts at 0, and frozen it passes nothing back."""
    settings = {"finetune.freeze": [*ALL_BUT_PLDDT, "aux_heads.plddt.linear_3"]}
    settings["guard.max_steps_without_gradient"] = 2
    arguments = command(tmp_path / "run", "--max_steps", steps, settings=settings)
    assert run_command("train", arguments) == 1
    assert f"No trained parameter got a gradient in {stop} step(s)" in capsys.readouterr().err
