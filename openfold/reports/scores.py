"""A prediction's scores as JSON. `plddt`, `pae`, `max_pae`, `ptm` and `iptm` are named as in
ColabFold's files, which other programs know."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.np.prediction import Prediction
from openfold.np.residue_constants import aatype_to_str_sequence

SCORES_FORMAT = 1


def write_scores(prediction: Prediction, path: str | Path) -> None:
    """Scores that the weights do not predict are null."""
    pae = prediction.pae
    scores = {
        "openfold_format": SCORES_FORMAT,
        "weights": prediction.weights,
        "seed": None if prediction.seed is None else int(prediction.seed),
        "recycles": int(prediction.recycles),
        "ranking_score": _rounded(prediction.ranking_score, 4),
        "mean_plddt": _rounded(prediction.mean_plddt, 2),
        "ptm": _rounded(prediction.ptm, 4),
        "iptm": _rounded(prediction.iptm, 4),
        "chains": describe_chains(prediction),
        "plddt": _rounded(prediction.plddt, 2),
        "max_pae": None if pae is None else _rounded(pae.max(), 2),
        "pae": _rounded(pae, 2),
    }
    try:
        text = json.dumps(scores, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise InputError(f"{path}: not written, as some scores are not finite") from None
    with atomic_write(path, "w") as file:
        file.write(text + "\n")


def describe_chains(prediction: Prediction) -> list[dict[str, Any]]:
    chains = []
    for index, chain_id in enumerate(prediction.chain_ids):
        residues = prediction.chain_index == index
        chains.append(
            {
                "id": chain_id,
                "name": prediction.chain_names[index] if prediction.chain_names else None,
                "sequence": aatype_to_str_sequence(prediction.protein.aatype[residues]),
                "mean_plddt": _rounded(prediction.plddt[residues].mean(), 2),
            }
        )
    return chains


def _rounded(values: Any, digits: int) -> Any:
    return None if values is None else np.asarray(values, np.float64).round(digits).tolist()
