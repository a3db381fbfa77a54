"""Labels, atoms, scores and every loss against DeepMind's own numbers."""

import numpy as np
import pytest
import torch

from openfold.config import model_config
from openfold.geometry.labels import structure_labels
from openfold.geometry.rigid import Rigid
from openfold.geometry.torsions import torsion_angles
from openfold.losses.angles import angle_norm_loss, chi_loss
from openfold.losses.fape import backbone_fape, sidechain_fape
from openfold.losses.renaming import alt_naming_is_better
from openfold.losses.total import AlphaFoldLoss
from openfold.losses.violations import find_structural_violations
from openfold.metrics.confidence import compute_plddt, compute_predicted_aligned_error, compute_tm
from openfold.metrics.lddt import lddt_ca
from tests.losses.cases import build_atoms
from tests.support import shared_path

CONFIG = model_config("model_1_ptm").loss


def read(name):
    with np.load(shared_path(f"reference/{name}.npz")) as arrays:
        return {key: torch.tensor(arrays[key]) for key in arrays if key != "raw/sequence"}


@pytest.fixture(scope="module")
def ref():
    return read("monomer")


@pytest.fixture(scope="module")
def batch(ref):
    inputs = {key[3:]: value[-1] for key, value in ref.items() if key.startswith("in/")}
    atoms = inputs["all_atom_positions"], inputs["all_atom_mask"]
    return inputs | structure_labels(inputs["aatype"], *atoms)


@pytest.fixture(scope="module")
def out(ref):
    flat = ref["out/sidechain_frames"]
    frames = torch.eye(4).repeat(70, 8, 1, 1)
    frames[..., :3, :3], frames[..., :3, 3] = flat[..., :9].unflatten(-1, (3, 3)), flat[..., 9:]
    return {key[4:]: value for key, value in ref.items() if key.startswith("out/")} | {
        "lddt_logits": ref["out/plddt_logits"],
        "tm_logits": ref["out/pae_logits"],
        "sm": {
            "frames": ref["out/traj"],
            "angles": ref["out/angles_sin_cos"],
            "unnormalized_angles": ref["out/unnormalized_angles_sin_cos"],
            "sidechain_frames": frames[None],
            "positions": ref["out/final_atom14_positions"][None],
        },
    }


def close(actual, expected, tolerance=1e-4, name=""):
    assert actual.shape == expected.shape, name
    assert (actual - expected).abs().max() <= tolerance, name


def test_labels(ref, batch):
    labels = structure_labels(batch["aatype"], batch["all_atom_positions"], batch["all_atom_mask"])
    chi, backbone = labels.pop("chi_angles_sin_cos"), labels.pop("backbone_rigid_tensor")
    resolved = labels.pop("backbone_rigid_mask")
    for name, value in labels.items():
        if name.endswith("frames"):
            value = torch.cat([value[..., :3, :3].flatten(-2), value[..., :3, 3]], dim=-1)
        close(value, ref[f"in/{name}"][0], 1e-5, name)
    angles, known = ref["in/chi_angles"][0], labels["chi_mask"] > 0
    close(chi[known], torch.stack([angles.sin(), angles.cos()], dim=-1)[known])
    close(resolved, ref["in/backbone_affine_mask"][0], 0)
    expected = Rigid.from_tensor_7(ref["in/backbone_affine_tensor"][0]).to_tensor_4x4()
    close(backbone[resolved > 0], expected[resolved > 0], 1e-5)


def test_template_torsions(ref):
    names = ("aatype", "all_atom_positions", "all_atom_masks")
    torsions = torsion_angles(*(ref[f"in/template_{name}"][0] for name in names))
    ours = torch.cat([value.flatten(2) for value in torsions.values()], dim=-1)
    has_psi = torsions["torsion_angles_mask"][..., 2] > 0
    close(ours[has_psi], ref["mid/template_angle_feat"][has_psi][:, 22:])


def test_atoms_from_frames_and_torsions(out, batch):
    backbone, angles = Rigid.from_tensor_7(out["traj"][-1]), out["angles_sin_cos"][-1]
    frames, atom14, atom37 = build_atoms(backbone, angles, batch["aatype"])
    close(frames.to_tensor_4x4(), out["sm"]["sidechain_frames"][-1])
    close(atom14, out["final_atom14_positions"])
    close(atom37, out["final_atom_positions"])


def test_scores(out, batch):
    close(compute_plddt(out["plddt_logits"]), out["plddt"])
    close(compute_predicted_aligned_error(out["pae_logits"])["predicted_aligned_error"], out["pae"])
    close(compute_tm(out["pae_logits"]), out["ptm"], 1e-6)
    true = batch["all_atom_positions"], batch["all_atom_mask"]
    close(lddt_ca(out["final_atom_positions"], *true), out["lddt_ca"], 1e-6)


def test_interface_score():
    ref = read("multimer")
    iptm = compute_tm(ref["out/pae_logits"], asym_id=ref["in/asym_id"][0], interface=True)
    close(iptm, ref["out/iptm"], 1e-6)


@pytest.mark.parametrize("kind", ["clamped", "unclamped"])
def test_backbone_fape(ref, out, batch, kind):
    batch = batch | {"use_clamped_fape": torch.tensor(float(kind == "clamped"))}
    by_layer = backbone_fape(Rigid.from_tensor_7(out["traj"]), batch, CONFIG.fape.backbone, 1e-4)
    close(by_layer.mean(), ref[f"loss/backbone_fape_{kind}"])
    close(by_layer[-1], ref[f"loss/backbone_fape_{kind}_last_layer"])


def test_side_chain_losses(ref, out, batch):
    frames, atom14 = out["sm"]["sidechain_frames"][-1], out["final_atom14_positions"]
    close(alt_naming_is_better(batch, atom14).float(), out["alt_naming_is_better"], 0)
    fape = sidechain_fape(frames, atom14, batch, CONFIG.fape.sidechain, 1e-4)
    close(fape, ref["loss/sidechain_fape"])
    close(chi_loss(out["angles_sin_cos"], batch), ref["loss/chi"])
    angle_norm = angle_norm_loss(out["unnormalized_angles_sin_cos"], batch["seq_mask"])
    close(angle_norm, ref["loss/angle_norm"])


def test_violations(ref, out, batch):
    found = find_structural_violations(batch, out["final_atom14_positions"], 12.0, 1.5)
    between, atoms = found["between_residues"], batch["atom14_atom_exists"].sum()
    for name, value in {
        "bond_c_n": between["bonds_c_n_loss_mean"],
        "angle_ca_c_n": between["angles_ca_c_n_loss_mean"],
        "angle_c_n_ca": between["angles_c_n_ca_loss_mean"],
        "clash_between": between["clashes_per_atom_loss_sum"].sum() / atoms,
        "within_residue": found["within_residues"]["per_atom_loss_sum"].sum() / atoms,
    }.items():
        close(value, ref[f"loss/violation_{name}"], name=name)
    legacy = find_structural_violations(batch, out["final_atom14_positions"], 12.0, 1.5, True)
    assert legacy["between_residues"]["angles_ca_c_n_loss_mean"] == pytest.approx(0.527, abs=1e-3)


def test_heads_and_total(ref, out, batch):
    loss, terms = AlphaFoldLoss(model_config("finetuning_ptm").loss)(out, batch, True)
    for ours, theirs in {
        "distogram": "distogram",
        "masked_msa": "masked_msa",
        "plddt_loss": "plddt",
        "tm": "pae",
        "experimentally_resolved": "experimentally_resolved",
        "unscaled_loss": "total",
    }.items():
        close(terms[ours], ref[f"loss/{theirs}"], name=ours)
    close(loss / 70**0.5, ref["loss/total"])
