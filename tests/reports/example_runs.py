"""Folders such as training leaves, and chains such as a validation gives."""

import json
from dataclasses import replace

from openfold.reports.standing import Scored, Standing, write_standing
from openfold.reports.validated import ValidatedChain
from tests.reports.example_predictions import haemoglobin, part, protein_of


def run_folder(folder, scores, config=None, **changes):
    """A finished fine-tune that was validated every 10 steps."""
    folder.mkdir(parents=True, exist_ok=True)
    scored = [Scored(10 * place, score) for place, score in enumerate(scores)]
    rows = (
        {"step": s.step, "val/lddt_ca": s.value, "train/loss": 1 / s.value, "train/loss_scale": 1}
        for s in scored
    )
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "config.json").write_text(json.dumps(config or {}))
    best, last = max(scored, key=lambda s: s.value), scored[-1]
    standing = Standing("finished", last.step, last.step, start=scored[0], best=best, last=last)
    write_standing(folder, replace(standing, **{"from_weights": True, "verdict": "V."} | changes))
    return folder


def validated(name, lddt, shift=None):
    """With `shift`, it has structures: the prediction's second half lies that many Å off."""
    chain = ValidatedChain(name, {"lddt_ca": lddt, "plddt": 60, "length": 40})
    if shift is None:
        return chain
    true = protein_of([part(haemoglobin()[0], slice(40))])
    positions = true.atom_positions.copy()
    positions[20:, :, 0] += shift
    predicted = replace(true, atom_positions=positions, b_factors=60 * true.atom_mask)
    return replace(chain, predicted=predicted, true=true)
