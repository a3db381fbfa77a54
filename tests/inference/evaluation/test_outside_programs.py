"""Every score against a program that others wrote."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from openfold.data.readers.structure import read_structure
from openfold.inference.evaluation.from_files import evaluate_files
from tests.inference.evaluation.decoys import save, scores_of, turned, warped
from tests.reports.example_predictions import haemoglobin, part
from tests.support import require_module, require_program, shared_path

DECOYS = {
    "close": lambda chain: warped(chain, 0.5),
    "rough": lambda chain: warped(chain, 2.5),
    "wrong": lambda chain: warped(chain, 9),
    "hinged": lambda chain: turned(warped(chain, 0.4), 120, start=60),
    "in three parts": lambda chain: turned(
        turned(warped(chain, 1), 90, 5, 40), 140, 9, 100, seed=1
    ),
    "mirrored": lambda chain: replace(chain, positions=-chain.positions),
    "cut short": lambda chain: part(warped(chain, 1), slice(90)),
}


def number_after(label, text):
    return float(re.search(re.escape(label) + r"\s*=\s*([\d.]+)", text)[1])


def compare_with_tmscore(predicted, true, folder):
    files = save([predicted], folder / "model.pdb"), save([true], folder / "true.pdb")
    report = subprocess.check_output([require_program("TMscore"), *files], text=True)
    (score,) = evaluate_files(*files).scores
    assert score.metrics["rmsd"] == pytest.approx(number_after("common residues", report), abs=2e-3)
    # Both programs search, and any superposition that is found is a true lower bound.
    assert -0.001 < score.metrics["tm_score"] - number_after("TM-score", report) < 0.003
    assert -0.01 < score.metrics["gdt_ts"] - number_after("GDT-TS-score", report) < 0.025
    assert -0.01 < score.metrics["gdt_ha"] - number_after("GDT-HA-score", report) < 0.025


@pytest.mark.parametrize("decoy", DECOYS)
def test_tm_score_gdt_and_rmsd_match_tmscore(decoy, tmp_path):
    true = haemoglobin()[0]
    compare_with_tmscore(DECOYS[decoy](true), true, tmp_path)


def test_a_short_peptide_gets_the_optimum_that_scipy_finds():
    """With d0 at its floor of 0.5 Å, the TMscore program's search is too coarse to compare with."""
    true = part(haemoglobin()[0], slice(40, 52))
    predicted = warped(true, 0.4)
    mobile, target = (c.positions[:, 1] - true.positions[:, 1].mean(0) for c in (predicted, true))

    def loss(motion):
        moved = Rotation.from_rotvec(motion[:3]).apply(mobile) + motion[3:]
        return -np.mean(1 / (1 + ((moved - target) ** 2).sum(-1) / 0.5**2))

    starts = np.random.default_rng(0).normal(0, [0.05] * 3 + [0.4] * 3, (12, 6))
    best = -min(minimize(loss, start).fun for start in starts)
    assert scores_of([predicted], [true])[0].metrics["tm_score"] == pytest.approx(best, abs=1e-3)


def test_tm_score_matches_tmalign_where_the_fold_is_right(tmp_path):
    true = haemoglobin()[1]
    files = save([warped(true, 0.6)], tmp_path / "a.pdb"), save([true], tmp_path / "b.pdb")
    report = subprocess.check_output([require_program("TMalign"), *files], text=True)
    (score,) = evaluate_files(*files).scores
    assert score.metrics["tm_score"] == pytest.approx(number_after("TM-score", report), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("decoy", ["close", "wrong", "hinged"])
def test_lddt_matches_biotite(decoy):
    structure = require_module("biotite.structure")
    true = haemoglobin()
    predicted = [DECOYS[decoy](chain) for chain in true]
    atoms = structure.AtomArray(sum(len(chain.sequence) for chain in true))
    atoms.coord = np.concatenate([chain.positions[:, 1] for chain in true])
    atoms.chain_id = np.concatenate([[chain.chain_id] * len(chain.sequence) for chain in true])
    atoms.res_id = np.arange(len(atoms))
    coordinates = np.concatenate([chain.positions[:, 1] for chain in predicted])

    for score in scores_of(predicted, true):
        rows = atoms.chain_id == score.chains
        expected = structure.lddt(atoms[rows], coordinates[rows])
        assert score.metrics["lddt_ca"] == pytest.approx(expected, abs=1e-4)
    (whole,), (interface,) = (scores_of(predicted, true, lv) for lv in ("complexes", "interfaces"))
    assert whole.metrics["lddt_ca"] == pytest.approx(structure.lddt(atoms, coordinates), abs=1e-4)
    between = structure.lddt(atoms, coordinates, exclude_same_chain=True)
    assert whole.metrics["interface_lddt_ca"] == pytest.approx(between, abs=1e-4)
    assert interface.metrics["interface_lddt_ca"] == pytest.approx(between, abs=1e-4)


def compare_with_dockq(predicted, true, folder):
    files = save(predicted, folder / "model.pdb"), save(true, folder / "true.pdb")
    command = [require_program("DockQ"), *files, "--n_cpu", "1", "--json", folder / "dockq.json"]
    subprocess.run(command, check=True, capture_output=True)
    report = json.loads((folder / "dockq.json").read_text())
    *scores, whole = evaluate_files(*files).scores
    ours = {s.chains.replace("+", ""): s for s in scores if s.level == "interfaces"}
    assert ours.keys() == report["best_result"].keys()
    for chains, theirs in report["best_result"].items():
        assert ours[chains].predicted_chains == f"{theirs['chain1']}+{theirs['chain2']}"
        for name in ("DockQ", "fnat", "iRMSD", "LRMSD"):
            assert ours[chains].metrics[name.lower()] == pytest.approx(theirs[name], abs=1e-3)
    assert whole.metrics["dockq"] == pytest.approx(report["GlobalDockQ"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("degrees", "shift", "length"), [(3, 0.3, 141), (15, 2, 115), (90, 25, 141)]
)
def test_dockq_matches_the_dockq_package(degrees, shift, length, tmp_path):
    alpha, beta = haemoglobin()
    predicted = [part(warped(alpha, 0.3), slice(length)), turned(beta, degrees, shift)]
    compare_with_dockq(predicted, [alpha, beta], tmp_path)


@pytest.mark.slow
def test_a_tetramer_gets_the_mapping_of_the_dockq_package(tmp_path):
    (path,) = shared_path("data/pdb_set/mmcif").glob("2hhb.*")
    true = list(read_structure(path).chains.values())
    predicted = [
        replace(turned(warped(true[place], 0.5, seed=place), 6, seed=place), chain_id=chain_id)
        for chain_id, place in zip("ABCD", (0, 2, 3, 1), strict=True)
    ]
    compare_with_dockq(predicted, true, tmp_path)
