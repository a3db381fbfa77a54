"""Every flag of upstream's run_pretrained_openfold.py acts, or is answered in one line."""

import argparse
import datetime
import shlex
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from openfold.cli import predict_setup
from openfold.cli.models import predict
from openfold.errors import InputError
from tests.inference.predicting import write_weights

WEIGHTS = "--weights a.safetensors"
DATABASES = "uniref90 mgnify pdb70 pdb_seqres uniref30 uniclust30 uniprot bfd small_bfd"
SEARCHING = "--uniref90_database_path db"

# The flags, where their effect shows in the job or in its first predictor, and the value there.
ACTING = [
    ("--config_preset model_2", "config.preset", "model_2"),
    ("--model_name model_2", "config.preset", "model_2"),
    ("--experiment_config_json settings.json", "config.data.predict.max_extra_msa", 3),
    ("--set data.predict.max_extra_msa=5", "config.data.predict.max_extra_msa", 5),
    ("--use_precomputed_alignments folder", "inputs.alignment_dir", Path("folder")),
    ("--output_dir there", "root", Path("there/predictions")),
    ("--output_postfix v2", "options.postfix", "v2"),
    ("--model_device meta", "device", torch.device("meta")),
    ("--data_random_seed 7", "seeds", range(7, 8)),
    ("--num_seeds 3", "seeds", range(3)),
    ("--multimer_ri_gap 50", "chain_gap", 50),
    ("--skip_relaxation", "options.relax", False),
    ("--cif_output", "options.cif", True),
    ("--save_outputs", "options.save_outputs", True),
    ("--subtract_plddt", "options.subtract_plddt", True),
    ("--long_sequence_inference", "model.policy.tile_bytes", 16 << 20),
    ("--precision bf16-mixed", "model.policy.precision", "bf16"),
    ("--memory_budget 2GB", "memory_budget", 2 * 10**9),
    ("--num_recycles 0", "config.data.common.max_recycling_iters", 0),
    ("--recycle_early_stop_tolerance 0.3", "config.model.recycle_early_stop_tolerance", 0.3),
    ("folder", "inputs.templates.template_dir", Path("folder")),
    ("none", "inputs.templates", None),
    ("folder --use_custom_template", "inputs.templates.use_custom_template", True),
    ("settings.json", "inputs.templates.use_custom_template", True),
    (
        "folder --max_template_date 2020-05-14",
        "inputs.templates.max_template_date",
        datetime.date(2020, 5, 14),
    ),
    ("folder --obsolete_pdbs_path x", "inputs.templates.obsolete_path", Path("x")),
    ("folder --release_dates_path x", "inputs.templates.release_dates_path", Path("x")),
    (f"{SEARCHING} --cpus 3", "inputs.search.cpus", 3),
    *(
        (f"--{name}_database_path x", f"inputs.search.{name}_database_path", Path("x"))
        for name in DATABASES.split()
    ),
    *(
        (f"{SEARCHING} --{name}_binary_path x", f"inputs.search.{name}_binary_path", "x")
        for name in ("hhblits", "hhsearch")
    ),
]
ANSWERED = [
    ("--preset reduced_dbs", "--preset is not needed"),
    ("--trace_model", "globals.compile"),
    ("--use_deepspeed_evoformer_attention", "maps to the 'auto' back end"),
    ("--max_template_date 2020-05-14", "--max_template_date has no effect"),
    (f"{SEARCHING} --use_precomputed_alignments folder", "No database is searched"),
    *(
        (f"--{name}_binary_path x", f"--{name}_binary_path is not needed")
        for name in ("jackhmmer", "hmmsearch", "hmmbuild", "kalign")
    ),
]
REFUSED = [
    ("--use_single_seq_mode", "leave out the alignments"),
    ("--config_preset seq_model_esm1b_ptm", "ESM embeddings"),
    ("--config_preset model_1_multimer_v3", "holds a monomer network"),
    ("--use_custom_template", "needs the template file"),
    ("absent", "no such template file or folder"),
    ("folder other.fasta", "at most one template path"),
    ("--use_precomputed_alignments absent", "absent is not a folder"),
    ("--output_postfix ../x", "letters, digits"),
    ("--num_recycles -1", "0 or more"),
    ("--weights multimer.safetensors", "run them apart"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    (folder / "folder").mkdir()
    (folder / "settings.json").write_text('{"data.predict.max_extra_msa": 3}')
    shutil.copy(write_weights(folder / "a.safetensors"), folder / "params_model_1.npz")
    write_weights(folder / "multimer.safetensors", multimer=True)
    return folder


@pytest.fixture
def job_from(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def build(flags):
        predict.add_arguments(parser := argparse.ArgumentParser(allow_abbrev=False))
        return predict_setup.job_from(parser.parse_args(["in.fasta", *shlex.split(flags)]))

    return build


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "where", "value"), ACTING, ids=[row[0] for row in ACTING])
def test_a_flag_acts(flags, where, value, job_from):
    job = job_from(f"{flags} {WEIGHTS}")
    owner = job if hasattr(job, where.partition(".")[0]) else job.predictors[0]
    assert attrgetter(where)(owner) == value


@pytest.mark.parametrize(("flags", "answer"), ANSWERED)
def test_a_flag_is_answered_in_one_line(flags, answer, job_from, caplog):
    job_from(f"{flags} {WEIGHTS}")
    (line,) = [message for message in caplog.messages if answer in message]
    assert "\n" not in line


@pytest.mark.parametrize(("flags", "cause"), REFUSED)
def test_a_flag_is_refused(flags, cause, job_from):
    with pytest.raises(InputError, match=cause):
        job_from(f"{flags} {WEIGHTS}")


@pytest.mark.parametrize("flag", ["--jax_param_path", "--openfold_checkpoint_path", "--param_path"])
def test_each_weights_flag_takes_a_list_of_any_layout(flag, job_from):
    job = job_from(f"{flag} a.safetensors,params_model_1.npz")
    assert [predictor.path.stem for predictor in job.predictors] == ["a", "params_model_1"]


def test_without_weights_the_presets_download_is_used(job_from, folder, monkeypatch):
    monkeypatch.setattr("openfold.inference.plan.PARAMS_DIR", folder)
    assert job_from("").predictors[0].path == folder / "params_model_1.npz"
    with pytest.raises(InputError, match=r"pass --weights.*params_model_2\.npz"):
        job_from("--config_preset model_2")


def test_the_positionals_of_2021(job_from):
    inputs = job_from(f"u m p folder c {WEIGHTS}").inputs
    names = ("uniref90", "mgnify", "pdb70", "uniclust30")
    assert [str(getattr(inputs.search, f"{name}_database_path")) for name in names] == [*"umpc"]
    assert inputs.templates.template_dir == Path("folder")
