import csv
import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from openfold.cli.main import run_command
from openfold.inference.evaluation.from_files import evaluate_files
from openfold.resources import EXAMPLE_DIR
from tests.inference.evaluation.decoys import save, warped
from tests.reports.example_predictions import haemoglobin, part
from tests.support import REPOSITORY, micro_config, randomize_


def evaluate(folder, **flags):
    flags = {"output_dir": folder / "out"} | flags
    lists = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return run_command("evaluate", [str(w) for name in lists for w in (f"--{name}", *lists[name])])


def table(folder, name):
    with (folder / "out" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


@pytest.fixture
def fragments(tmp_path):
    """Six true structures, each with an old prediction and a worse new one; t3 lost most."""
    for i in range(6):
        true = part(haemoglobin()[0], slice(22 * i, 22 * i + 26))
        save([true], tmp_path / "true" / f"t{i}.cif")
        save([warped(true, 0.3, i)], tmp_path / "old" / f"t{i}_A_model_1.pdb")
        save([warped(true, 3 if i == 3 else 0.5, i)], tmp_path / "new" / "deep" / f"T{i}.pdb")
    return tmp_path


@pytest.mark.slow
def test_a_regression_cannot_pass_unseen(fragments, capsys):
    new, old, true = (fragments / name for name in ("new", "old", "true"))
    assert evaluate(fragments, predictions=new, baseline=old, structures=true) == 0
    said = capsys.readouterr().out
    assert said.splitlines()[4].endswith("WORSE")
    assert said.splitlines()[-1].startswith("new is WORSE than old: lDDT-Cα went from")
    assert said.split("lost most lddt_ca:\n")[1].splitlines()[0].endswith("t3_A")

    chains, lddt = table(fragments, "chains"), table(fragments, "comparison")[0]
    now, before = (
        np.array([row["lddt_ca"] for row in chains if row["set"] == name])
        for name in ("evaluated", "baseline")
    )
    assert (lddt["metric"], lddt["count"]) == ("lddt_ca", 6)
    assert lddt["difference"] == pytest.approx((now - before).mean(), abs=2e-4)
    assert lddt["low"] < lddt["difference"] < lddt["high"] < 0
    assert table(fragments, "differences")[0]["target"] == "t3"
    assert (fragments / "out/comparison.png").read_bytes().startswith(b"\x89PNG")

    assert evaluate(fragments, predictions=new, structures=true) == 0
    assert table(fragments, "summary")[0]["mean"] == pytest.approx(now.mean(), abs=2e-4)
    left = sorted(path.name for path in (fragments / "out").iterdir())
    assert left == ["chains.csv", "evaluation.json", "scores.png", "summary.csv"]


@pytest.mark.slow
def test_several_sets_are_compared_with_the_first_over_a_files_clusters(fragments, capsys, caplog):
    (clusters := fragments / "clusters.txt").write_text("t0_A T1_A 9xyz_B\nt2_A t3_A\nt4_A\n")
    (fragments / "broken").mkdir()
    (fragments / "broken/t0.pdb").write_text("garbage")
    sets = [fragments / name for name in ("old", "broken", "new", "true")]
    assert evaluate(fragments, predictions=sets, structures=sets[-1], cluster_file=clusters) == 1
    said = capsys.readouterr()
    assert f"nothing of {sets[1]} could be scored" in said.err
    assert (
        "lacks 1 of the scored chains, which are clustered by sequence: t5_A"
        in caplog.text + said.err
    )
    assert said.out.splitlines()[-1].startswith("No verdict on true against old")
    assert said.out.endswith("on 6 chains in 4 clusters, and a verdict takes 6.\n")
    lddt = [row for row in table(fragments, "comparison") if row["metric"] == "lddt_ca"]
    assert [(r["source"], r["difference"] > 0, r["low"], r["verdict"]) for r in lddt] == [
        ("new", False, "", "too few to tell"),
        ("true", True, "", "too few to tell"),
    ]
    of = {row["target"]: row["cluster"] for row in table(fragments, "differences")}
    assert [of[f"t{i}"] for i in range(6)] == [0, 0, 1, 1, 2, 3]


def test_a_cluster_file_may_list_entities(tmp_path):
    from openfold.inference.evaluation.clusters import ClusterFile

    model = save(haemoglobin(), tmp_path / "2hhb.cif")
    scores = evaluate_files(model, EXAMPLE_DIR / "mmcif").scores
    for text, count in (("2HHB_1 2HHB_2\n", 1), ("2HHB_1\n2HHB_2\n", 2)):
        (path := tmp_path / "clusters.txt").write_text(text)
        assert (
            len({*ClusterFile(path, EXAMPLE_DIR / "mmcif").clusters_of(scores).values()}) == count
        )


def test_a_frozen_list_is_scored_whole_or_fails(fragments, capsys):
    (targets := fragments / "targets.txt").write_text("# frozen\nT1_A\nt2\nt9_A\n")
    (fragments / "old/t5_A_model_1.pdb").write_text("not listed, so never opened")
    flags = {"predictions": fragments / "old", "structures": fragments / "true", "targets": targets}
    assert evaluate(fragments, **flags) == 1
    assert "leave out 1 that failed: t9_A" in capsys.readouterr().err
    assert [row["target"] for row in table(fragments, "chains")] == ["t1", "t2"]


def test_a_listed_chain_is_found_in_a_prediction_that_does_not_name_it(fragments):
    evaluation = evaluate_files(fragments / "new", fragments / "true", ["t1_A", "t2_B"])
    assert ([score.target for score in evaluation.scores], evaluation.failures) == (
        ["t1"],
        ["t2_B"],
    )


def test_a_single_true_file_serves_its_namesakes_or_else_all(fragments):
    evaluation = evaluate_files(fragments / "old", fragments / "true/t2.cif")
    assert ([s.prediction for s in evaluation.scores], evaluation.failures) == (
        ["t2_A_model_1.pdb"],
        [],
    )
    whole = save(haemoglobin()[:1], fragments / "native.pdb")
    assert [s.target for s in evaluate_files(fragments / "old", whole).scores] == ["native"] * 6


def test_bad_files_are_named_and_the_rest_are_scored(fragments, caplog):
    (fragments / "old/t0_A_model_1.pdb").write_text("garbage")
    shutil.copy(fragments / "old/t1_A_model_1.pdb", fragments / "old/t5_wrong.pdb")
    shutil.copy(fragments / "old/t1_A_model_1.pdb", fragments / "old/t11.pdb")
    evaluation = evaluate_files(fragments / "old", fragments / "true")
    assert evaluation.failures == ["t0_A_model_1.pdb", "t5_wrong.pdb"]
    assert [score.target for score in evaluation.scores] == ["t1", "t2", "t3", "t4", "t5"]
    assert "starts theirs (1): t11.pdb" in caplog.text


@pytest.mark.slow
def test_names_stay_text_and_repeats_count_once(tmp_path):
    name = '=HYPERLINK("x"),$\\bad{$<b>'
    alpha, beta = (part(chain, slice(30)) for chain in haemoglobin())
    save([alpha], tmp_path / "true" / f"{name}.pdb")
    save([beta], tmp_path / "true" / "beta.pdb")
    save([warped(beta, 2)], tmp_path / name / "beta.pdb")
    for seed in range(3):
        save([alpha], tmp_path / name / f"{name}_seed_{seed}.pdb")
    assert evaluate(tmp_path, predictions=tmp_path / name, structures=tmp_path / "true") == 0
    *repeats, other = table(tmp_path, "chains")
    assert [row["target"] for row in repeats] == [f"'{name}"] * 3
    assert table(tmp_path, "summary")[0]["mean"] == pytest.approx(
        (1 + other["lddt_ca"]) / 2, abs=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"predictions": ".", "precision": "bf16"}, "--precision acts only with --weights"),
        ({"weights": "w.npz"}, "--weights needs --alignments"),
        ({"predictions": "absent"}, "absent: no such file or folder"),
        ({"predictions": "."}, "holds no .pdb or .cif files"),
        ({"predictions": ".", "baseline": "absent"}, "--baseline absent: no such"),
        ({"weights": [".", "absent"], "alignments": "none"}, "--weights absent: no such"),
        ({"predictions": ".", "cluster_file": "c"}, "--cluster_file acts only in a comparison"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert evaluate(tmp_path, structures=EXAMPLE_DIR / "mmcif", **flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_script_scores_a_complex(tmp_path):
    model = save(haemoglobin()[::-1], tmp_path / "2hhb_model.cif")
    flags = ["--predictions", model, "--structures", EXAMPLE_DIR / "mmcif", "--output_dir", "out"]
    subprocess.run(
        [sys.executable, REPOSITORY / "scripts/evaluate.py", *flags], cwd=tmp_path, check=True
    )
    (row,) = table(tmp_path, "complexes")
    assert (row["chains"], row["residues"], row["dockq"], row["tm_score"]) == ("A+B", 287, 1, 1)


def seeded_weights(path, seed, multimer=False, recycles=0):
    from openfold.model.model import AlphaFold
    from openfold.weights.saving import save_weights

    config = micro_config(
        multimer, train=False, overrides={"data.common.max_recycling_iters": recycles}
    )
    save_weights(randomize_(AlphaFold(config), seed).state_dict(), config, path)
    return path


@pytest.mark.slow
def test_weights_score_as_their_predictions_do_in_training_metrics(tmp_path):
    import torch

    from openfold.data.loading.chain_set import ChainSet
    from openfold.data.sources import DataSource
    from openfold.inference.predictor import Predictor
    from openfold.metrics.lddt import lddt_ca

    new, old = (seeded_weights(tmp_path / f"{seed}.safetensors", seed) for seed in (1, 2))
    (targets := tmp_path / "targets.txt").write_text("2gtl_B\n2hhb_A\n")
    data = {"structures": EXAMPLE_DIR / "mmcif", "alignments": EXAMPLE_DIR / "alignments"}
    flags = {"targets": targets, "seed": 4, "model_device": "cpu"}
    assert evaluate(tmp_path, weights=new, baseline=old, **data, **flags) == 0
    rows = table(tmp_path, "chains")
    assert [(row["target"], row["chains"]) for row in rows] == [("2gtl", "B"), ("2hhb", "A")] * 2
    assert table(tmp_path, "comparison")[0]["count"] == 2

    for weights, row in ((new, rows[0]), (old, rows[2])):
        predictor = Predictor(weights)
        chain_set = ChainSet(DataSource("validation", *data.values()), predictor.config)
        (chain,) = chain_set.load(chain_set.catalog.index("2gtl_B"))
        predicted = predictor.predict([chain], 4).protein.atom_positions
        arrays = predicted, chain.structure.positions, chain.structure.mask.astype(np.float32)
        expected = lddt_ca(*map(torch.tensor, arrays), per_residue=False)
        assert row["lddt_ca"] == pytest.approx(float(expected), abs=2e-4)
    assert rows[0]["rmsd"] != rows[2]["rmsd"]


@pytest.mark.slow
def test_any_number_of_weights_on_listed_files_without_alignments(tmp_path, capsys, caplog):
    for i, name in enumerate(("my design #1.pdb", "Design.pdb", "design_A.pdb", "1abc_A.pdb")):
        save([part(haemoglobin()[0], slice(20 * i, 20 * i + 16))], tmp_path / "true" / name)
    (targets := tmp_path / "val.txt").write_text("my%20design%20%231_A\ndesign\n1ABC\n")
    start, other, recycling = (
        seeded_weights(tmp_path / f"{name}.safetensors", seed, recycles=recycles)
        for name, seed, recycles in (("start", 1, 0), ("other", 2, 0), ("recycling", 1, 1))
    )
    weights = [start, shutil.copy(start, tmp_path / "best.safetensors"), other, recycling]
    data = {"structures": tmp_path / "true", "alignments": "none", "targets": targets}
    assert evaluate(tmp_path, weights=weights, **data) == 0
    said = capsys.readouterr()
    assert "data.common.max_recycling_iters: 1 and 0" in caplog.text + said.err
    *evaluated, baseline = json.loads((tmp_path / "out/evaluation.json").read_text())["sets"]
    assert [(s["weights"]["file"], s["weights"]["sha256"]) for s in (baseline, *evaluated)] == [
        (str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for path in weights
    ]
    verdicts = [each["verdict"] for each in evaluated]
    assert verdicts == said.out.splitlines()[-3:]
    assert verdicts[0].startswith("best.safetensors holds the same weights as start.safetensors")
    assert all(verdict.startswith("No verdict on") for verdict in verdicts[1:])
    rows = table(tmp_path, "chains")
    assert [row["target"] for row in rows] == ["1abc", "design", "my design #1"] * 4
    assert len({row["rmsd"] for row in rows}) == 9

    other.write_bytes(other.read_bytes()[:-100])
    assert evaluate(tmp_path, weights=weights, output_dir=tmp_path / "never", **data) == 1
    assert f"{other} is damaged" in capsys.readouterr().err
    assert not (tmp_path / "never").exists()


@pytest.mark.slow
def test_multimer_weights_are_scored_on_whole_entries(tmp_path, capsys):
    weights = seeded_weights(tmp_path / "multimer.safetensors", 0, multimer=True)
    (targets := tmp_path / "targets.txt").write_text("2HHB\n1abc\n")
    data = {"structures": EXAMPLE_DIR / "mmcif", "alignments": EXAMPLE_DIR / "alignments"}
    assert evaluate(tmp_path, weights=weights, targets=targets, **data) == 1
    assert "1abc: listed, but not a usable target" in capsys.readouterr().err
    (interface,) = table(tmp_path, "interfaces")
    assert (interface["target"], interface["chains"], interface["residues"]) == ("2hhb", "A+B", 287)
    assert 0 < interface["dockq"] < 0.23
