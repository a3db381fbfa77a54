"""AlphaFold2's own inputs and outputs for seeded weights, under our names."""

from functools import cache

import numpy as np
import torch

from openfold.features import SCHEMA
from openfold.geometry.labels import structure_labels
from tests.support import shared_path

PRESETS = {"monomer": "model_1_ptm", "multimer": "model_1_multimer_v3"}


@cache
def reference_arrays(case):
    with np.load(shared_path(f"reference/{case}.npz")) as stored:
        return {k: torch.from_numpy(v) for k, v in stored.items() if v.dtype.kind != "U"}


def reference_batch(case):
    """The `in/` features of "monomer" or "multimer" as a batch of one, with any labels."""
    arrays = reference_arrays(case)
    inputs = {k.removeprefix("in/"): v for k, v in arrays.items() if k.startswith("in/")}
    if case == "monomer":
        inputs["template_all_atom_mask"] = inputs["template_all_atom_masks"]
    batch = {
        name: (value.movedim(0, -1) if SCHEMA[name].per_pass else value[0])[None].to(
            SCHEMA[name].dtype
        )
        for name, value in inputs.items()
        if name in SCHEMA
    }
    if "all_atom_positions" in batch:
        batch |= structure_labels(
            batch["aatype"], batch["all_atom_positions"], batch["all_atom_mask"]
        )
    return batch


def output_errors(out, case):
    """Map each stored output to (our largest error, the tolerance)."""
    arrays, sm = reference_arrays(case), out["sm"]
    groups = sm["sidechain_frames"][-1, 0, ..., :3, :]
    frames = sm["frames"][:, 0]
    if case == "monomer":
        groups = torch.cat([groups[..., :3].flatten(-2), groups[..., 3]], -1)
    else:
        frames = frames[..., :3, :]
    ours = {
        2e-3: {
            "final_atom_positions": out["final_atom_positions"][0],
            "final_atom_mask": out["final_atom_mask"][0],
            "final_atom14_positions": sm["positions"][-1, 0],
            "traj": frames,
            "sidechain_frames": groups,
        },
        2e-4: {
            "single": out["single"][0],
            "pair": out["pair"][0],
            "msa_first_row": out["msa"][0, 0],
            "structure_single": sm["single"][0],
            "distogram_logits": out["distogram_logits"][0],
            "plddt_logits": out["lddt_logits"][0],
            "pae_logits": out["tm_logits"][0],
            "masked_msa_logits": out["masked_msa_logits"][0],
            "experimentally_resolved_logits": out["experimentally_resolved_logits"][0],
        },
        1e-3: {
            "plddt": out["plddt"][0],
            "pae": out["predicted_aligned_error"][0],
            "angles_sin_cos": sm["angles"][:, 0],
            "unnormalized_angles_sin_cos": sm["unnormalized_angles"][:, 0],
        },
        1e-5: {"ptm": out["ptm_score"][0]},
    }
    if case == "multimer":
        ours[1e-5]["iptm"] = out["iptm_score"][0]
        ours[1e-5]["ranking_confidence"] = out["weighted_ptm_score"][0]
    return {
        name: ((value - arrays[f"out/{name}"]).abs().max().item(), tolerance)
        for tolerance, group in ours.items()
        for name, value in group.items()
    }


def assert_matches_reference(out, case):
    errors = output_errors(out, case)
    assert not {name: pair for name, pair in errors.items() if not pair[0] <= pair[1]}
