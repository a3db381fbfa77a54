import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from openfold.errors import InputError
from openfold.reports.scores import write_scores
from openfold.reports.text import write_csv
from tests.reports.example_predictions import MARKUP, haemoglobin, part, prediction_of


@pytest.fixture
def prediction():
    chains = [part(chain, slice(5)) for chain in haemoglobin()]
    pae = np.arange(100, dtype=np.float32).reshape(10, 10) / 7
    return prediction_of(chains, pae=pae, chain_names=("alpha", MARKUP), seed=np.int64(3))


def test_scores_hold_all_that_was_predicted(prediction, tmp_path):
    write_scores(prediction, path := tmp_path / "scores.json")
    scores = json.loads(path.read_text())
    np.testing.assert_allclose(scores.pop("pae"), prediction.pae, atol=0.005)
    np.testing.assert_allclose(scores.pop("plddt"), prediction.plddt, atol=0.005)
    assert scores == {
        "openfold_format": 1,
        "weights": None,
        "seed": 3,
        "recycles": 3,
        "ranking_score": 0.7,
        "mean_plddt": 95.87,
        "ptm": 0.78,
        "iptm": 0.68,
        "max_pae": 14.14,
        "chains": [
            {"id": "A", "name": "alpha", "sequence": "VLSPA", "mean_plddt": 97.54},
            {"id": "B", "name": MARKUP, "sequence": "VHLTP", "mean_plddt": 94.19},
        ],
    }


def test_scores_without_a_head_are_null(prediction, tmp_path):
    write_scores(replace(prediction, pae=None, ptm=None, iptm=None), path := tmp_path / "s.json")
    assert [json.loads(path.read_text())[key] for key in ("pae", "max_pae", "ptm", "iptm")] == [
        None
    ] * 4


def test_invalid_json_is_never_written(prediction, tmp_path):
    with pytest.raises(InputError, match="not finite"):
        write_scores(replace(prediction, ptm=float("nan")), tmp_path / "scores.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r\n=1"])
def test_text_in_a_table_is_no_formula_and_numbers_stay_numbers(tmp_path, text):
    row = {"name": text, "change": np.float64(-0.123456), "none": np.nan, "other": 'a;=1,"b'}
    write_csv(path := tmp_path / "table.csv", list(row), [row])
    with path.open(newline="") as file:
        _, cells = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert cells == ["'" + text.strip(), -0.1235, "", 'a;=1,"b']
