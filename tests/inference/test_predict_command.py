"""`openfold predict` from end to end, on the bundled example and on typed sequences."""

import pickle
import shutil

import numpy as np
import pytest

from openfold.cli.main import run_command
from openfold.data.readers.fasta import read_fasta
from openfold.resources import EXAMPLE_DIR
from tests.inference.predicting import (
    GLOBIN,
    GLOBIN_ALIGNMENTS,
    GLOBIN_FASTA,
    TEMPLATES,
    predict,
    read_atoms,
    read_chains,
    read_json,
    write_weights,
)
from tests.support import require_module, shared_path

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "small.safetensors")


@pytest.fixture
def fasta(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/one.fasta").write_text(">one\nMKVLAAGIWHE\n")
    return tmp_path / "in/one.fasta"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_ino for path in paths}


def test_the_example_with_its_alignments_and_templates(weights, out, capsys):
    flags = ["--use_precomputed_alignments", GLOBIN_ALIGNMENTS, "--save_outputs"]
    assert predict(GLOBIN_FASTA, weights, out, TEMPLATES, *flags) == 0
    assert "2gtl_D: templates 2" in capsys.readouterr().err
    endings = "_unrelaxed.pdb _scores.json _output_dict.pkl _ranking.json .html"
    endings += " _plddt.png _pae.png _coverage.png"
    stem = "predictions/2gtl_D_tiny"
    assert set(files(out)) == {"timings.json", *(stem + ending for ending in endings.split())}
    assert read_chains(out / f"{stem}_unrelaxed.pdb") == [("A", GLOBIN)]
    assert list(read_json(out / "timings.json")["2gtl_D"]) == ["inference"]

    raw = pickle.loads((out / f"{stem}_output_dict.pkl").read_bytes())
    residues, atoms = raw["final_atom_mask"].nonzero()
    expected = np.c_[raw["final_atom_positions"][residues, atoms], raw["plddt"][residues]]
    written = read_atoms(out / f"{stem}_unrelaxed.pdb")
    np.testing.assert_allclose(np.sort(written, 0), np.sort(expected, 0), atol=6e-3)
    scores = read_json(out / f"{stem}_scores.json")
    np.testing.assert_allclose(scores["pae"], raw["predicted_aligned_error"], atol=6e-3)


def test_a_template_free_model_needs_no_structures_for_its_hits(tmp_path, out, capsys):
    weights = write_weights(tmp_path / "a.safetensors", overrides={"model.template.enabled": False})
    assert list((GLOBIN_ALIGNMENTS / "2gtl_D").glob("*.hhr"))
    flags = ["--use_precomputed_alignments", GLOBIN_ALIGNMENTS, "--config_preset", "model_3_ptm"]
    flags += ["--num_recycles", 0, "--set", "data.predict.max_msa_clusters=4"]
    assert predict(GLOBIN_FASTA, weights, out, *flags) == 0
    assert "warning" not in capsys.readouterr().err
    assert (out / "predictions/2gtl_D_model_3_ptm_unrelaxed.pdb").is_file()
    assert predict(GLOBIN_FASTA, weights, out, TEMPLATES, "--use_custom_template") == 1
    assert "have no templates" in capsys.readouterr().err


def test_weights_and_seeds_are_ranked(fasta, tmp_path, out):
    paths = [write_weights(tmp_path / f"run{n}/weights.safetensors", seed=n) for n in (1, 2)]
    flags = ["--num_seeds", 2, "--data_random_seed", 5, "--output_postfix", "v1"]
    assert predict(fasta, ",".join(map(str, paths)), out, *flags) == 0
    ranked = read_json(out / "predictions/one_tiny_v1_ranking.json")["predictions"]
    assert {entry["files"]["unrelaxed"] for entry in ranked} == {
        f"run{n}_weights/one_tiny_v1_seed{seed}_unrelaxed.pdb" for n in (1, 2) for seed in (5, 6)
    }
    scores = [read_json(out / "predictions" / entry["files"]["scores"]) for entry in ranked]
    means = [np.mean(score["plddt"]) for score in scores]
    assert means == sorted(means, reverse=True) and len(set(means)) == 4
    assert [entry["rank"] for entry in ranked] == [1, 2, 3, 4]
    assert f">{means[0]:.1f}<" in (out / "predictions/one_tiny_v1.html").read_text()


def test_a_rerun_redoes_only_what_changed(weights, fasta, out, tmp_path):
    def is_redone(*flags, weights=weights):
        timings = out / "timings.json"
        before = timings.exists() and timings.stat().st_mtime_ns
        assert predict(fasta, weights, out, *flags) == 0
        return timings.stat().st_mtime_ns != before

    structure = out / "predictions/one_tiny_unrelaxed.pdb"
    assert is_redone() and not is_redone()
    assert is_redone("--cif_output") and not is_redone()
    structure.unlink()
    assert is_redone()

    fasta.write_text(">one\nMKVLAAGIWHD\n")
    assert is_redone() and read_chains(structure) == [("A", "MKVLAAGIWHD")]
    assert not structure.with_suffix(".cif").exists()  # It showed the old sequence.
    (out / "alignments/one").mkdir(parents=True)
    (out / "alignments/one/hits.a3m").write_text(">one\nMKVLAAGIWHD\n>hit\nMRVLSAGVWHD\n")
    assert is_redone()
    assert is_redone(weights=write_weights(tmp_path / weights.name, seed=1))


def test_a_target_is_the_same_among_others_that_fail(weights, fasta, out, tmp_path, capsys):
    assert predict(fasta, weights, tmp_path / "alone") == 0
    (fasta.parent / "short.fasta").write_text(">../<b>short</b> x\nGSW\n")
    (fasta.parent / "typo.fasta").write_text(">typo\nMK?\n")
    (fasta.parent / "giant.fasta").write_text(">giant\n" + "MKVLA" * 800)
    (fasta.parent / "broken.fasta").write_text(">broken\nMKVL\n")
    (out / "alignments/broken").mkdir(parents=True)
    (out / "alignments/broken/hits.a3m").write_bytes(b"\x1f\x8b cut short")
    capsys.readouterr()

    assert predict(fasta.parent, weights, out, "--memory_budget", "1GB") == 1
    summary = capsys.readouterr().err.partition("error: 3 of 5 targets failed:\n")[2]
    causes = dict(line.strip().split(": ", 1) for line in summary.splitlines())
    assert causes.keys() == {"typo.fasta", "broken", "giant"}
    assert "hits.a3m" in causes["broken"] and "4,000 residues" in causes["giant"]
    name = "predictions/one_tiny_unrelaxed.pdb"
    assert (out / name).read_text() == (tmp_path / "alone" / name).read_text()
    assert read_chains(out / "predictions/b_short__b__tiny_unrelaxed.pdb") == [("A", "GSW")]
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "alone"}
    assert "<b>short" not in (out / "predictions/b_short__b__tiny.html").read_text()


def test_a_complex_keeps_its_chains_order_and_ids(tmp_path, out, capsys):
    (_, alpha), (_, beta) = read_fasta(EXAMPLE_DIR / "fasta_multimer/2hhb.fasta")
    (tmp_path / "a.fasta").write_text(f">2hhb_B\n{beta}\n>2hhb_A\n{alpha}\n")
    weights = write_weights(tmp_path / "a.safetensors", multimer=True)
    flags = ["--use_precomputed_alignments", EXAMPLE_DIR / "alignments", "--num_recycles", 0]
    assert predict(tmp_path / "a.fasta", weights, out, *flags, "--cif_output") == 0
    assert "warning" not in capsys.readouterr().err  # The rows were paired.
    stem = out / "predictions/2hhb_B-2hhb_A_tiny_multimer"
    assert read_chains(f"{stem}_unrelaxed.cif") == [("B", beta), ("A", alpha)]
    assert 0 < read_json(stem.with_name(f"{stem.name}_scores.json"))["iptm"] < 1


def test_alignments_are_searched_on_the_spot(weights, tmp_path, out, capsys):
    (tmp_path / "query.fa").write_text(f">sp|P1|Q x\n{GLOBIN[:40]}\n")
    (tmp_path / "database.fa").write_text(f">hit\n{GLOBIN[:20]}A{GLOBIN[21:60]}\n")
    flags = ["--uniref90_database_path", tmp_path / "database.fa", "--cpus", 1]
    assert predict(tmp_path / "query.fa", weights, out, *flags) == 0
    assert "warning" not in capsys.readouterr().err
    assert ">hit" in (out / "alignments/sp_P1_Q/uniref90_hits.a3m").read_text()


def test_relaxation_is_the_default_and_its_failure_keeps_the_prediction(
    weights, fasta, out, capsys, monkeypatch
):
    require_module("openmm")
    monkeypatch.setenv("OPENMM_CPU_THREADS", "1")
    fasta.write_text(">fine\nGAS\n>odd\nGXS\n")
    arguments = [str(fasta), "--weights", str(weights), "--output_dir", str(out)]
    arguments += ["--set", "relax.max_iterations=20", "--set", "relax.max_outer_iterations=1"]
    assert run_command("predict", [*arguments, "--subtract_plddt"]) == 0
    assert "odd_tiny_unrelaxed.pdb is kept, but was not relaxed" in capsys.readouterr().err
    assert read_chains(out / "predictions/fine_tiny_relaxed.pdb") == [("A", "GAS")]
    first = read_json(out / "predictions/fine_tiny_scores.json")["plddt"][0]
    b_factor = read_atoms(out / "predictions/fine_tiny_relaxed.pdb")[0, 3]
    assert b_factor == pytest.approx(100 - first, abs=0.011)
    before = files(out)
    assert run_command("predict", [*arguments, "--subtract_plddt"]) == 0
    assert files(out) == before


def test_published_alignments_and_their_templates(weights, out, tmp_path, capsys):
    data = shared_path("data/pdb_set")
    fasta = shutil.copytree(data / "inference/fasta", tmp_path / "fasta")
    flags = ["--use_precomputed_alignments", data / "inference/alignments", "--num_recycles", 0]
    assert predict(fasta, weights, out, data / "template_mmcif", *flags) == 0
    messages = capsys.readouterr().err
    assert "short: templates " in messages and "P61626: templates " in messages
    assert len(list(out.glob("predictions/*_unrelaxed.pdb"))) == 2


def test_what_pdb_cannot_hold_is_written_as_modelcif_and_counts_as_finished(
    weights, fasta, out, capsys
):
    fasta.write_text(">fibril\n" + ":".join(["N"] * 64))
    assert predict(fasta, weights, out) == 0
    assert len(dict(read_chains(out / "predictions/fibril_tiny_unrelaxed.cif"))) == 64
    assert "is written as ModelCIF" in capsys.readouterr().err
    before = files(out)
    assert predict(fasta, weights, out) == 0
    assert files(out) == before


def test_a_length_that_cannot_fit_is_refused_before_any_work(
    weights, fasta, out, capsys, monkeypatch
):
    monkeypatch.setattr("openfold.inference.predictor.host_memory", lambda: 10**9)
    monkeypatch.setattr("openfold.inference.predictor.featurize", None)
    fasta.write_text(">titin\n" + "MKVLA" * 7000)
    assert predict(fasta, weights, out, "--model_device", "cpu") == 1
    assert "35,000 residues need over" in capsys.readouterr().err


def test_a_bad_file_is_refused_before_the_weights_are_read(fasta, out, capsys):
    fasta.write_text(">gene\nATGCAGATCTTC\n")
    assert predict(fasta.parent, out / "absent.npz", out) == 1
    assert "is DNA or RNA" in capsys.readouterr().err
