"""Small made-up structures, and model outputs for them that gradients can be traced through."""

import torch

from openfold.features import SCHEMA
from openfold.geometry.atoms import atom14_masks, atom14_to_atom37
from openfold.geometry.labels import structure_labels
from openfold.geometry.rigid import Rigid
from openfold.geometry.rotation import Rotation
from openfold.geometry.side_chains import frames_to_atom14, torsion_angles_to_frames
from openfold.geometry.vectors import normalize

LAYERS = 2
ROWS = 3


def random_frames(*shape, spread=5.0):
    return Rigid(Rotation(quats=torch.randn(*shape, 4)), spread * torch.randn(*shape, 3))


def build_atoms(backbone, angles, aatype):
    frames = torsion_angles_to_frames(backbone, angles, aatype)
    atom14 = frames_to_atom14(frames, aatype)
    return frames, atom14, atom14_to_atom37(atom14, atom14_masks(aatype))


def random_pose(length, spread=5.0):
    """Backbone frames [res, 7] and torsions [res, 7, 2]."""
    frames = random_frames(length, spread=spread).to_tensor_7()
    return frames, normalize(torch.randn(length, 7, 2), 0.0)


def atoms_of(pose, aatype):
    return build_atoms(Rigid.from_tensor_7(pose[0]), pose[1], aatype)[2]


def labelled(aatype, positions, mask, rows=ROWS, resolution=2.0, clamped=1.0):
    length = len(aatype)
    positions = positions * mask[..., None]
    return structure_labels(aatype, positions, mask) | {
        "aatype": aatype,
        "residue_index": torch.arange(length),
        "seq_mask": torch.ones(length),
        "all_atom_positions": positions,
        "all_atom_mask": mask,
        "resolution": torch.tensor(resolution),
        "use_clamped_fape": torch.tensor(clamped),
        "msa_mask": torch.ones(rows, length),
        "bert_mask": (torch.arange(rows * length).reshape(rows, length) % 3 == 0).float(),
        "true_msa": aatype.repeat(rows, 1),
    }


def random_sample(length, missing=0.15, **settings):
    aatype = torch.arange(length) % 21
    mask = atom14_masks(aatype)["atom37_atom_exists"] * (torch.rand(length, 37) >= missing)
    return labelled(aatype, atoms_of(random_pose(length), aatype), mask, **settings)


def random_complex(entities, length=7):
    """A sample with a chain for each of `entities`, and the pose that predicts it perfectly."""
    entity_id = torch.tensor(entities).repeat_interleave(length)
    asym_id = torch.arange(1, len(entities) + 1).repeat_interleave(length)
    index = torch.arange(length).repeat(len(entities))
    aatype = (3 * entity_id + index) % 20
    frames, angles = random_pose(len(aatype), spread=4.0)
    frames[:, 4:] += 15 * torch.randn(len(entities), 3).repeat_interleave(length, dim=0)
    positions = atoms_of((frames, angles), aatype)
    sample = labelled(aatype, positions, atom14_masks(aatype)["atom37_atom_exists"])
    sample |= {"asym_id": asym_id, "entity_id": entity_id, "residue_index": index}
    whole = ("all_atom_positions", "all_atom_mask", "asym_id", "entity_id", "residue_index")
    return sample | {f"gt_{name}": sample[name] for name in whole}, (frames, angles)


def random_parameters(length, rows=ROWS, pose=None, classes=23):
    """What a network would produce for one sample, with the residue axis first."""
    frames, angles = random_frames(length, LAYERS).to_tensor_7(), torch.randn(length, LAYERS, 7, 2)
    if pose is not None:
        frames, angles = (torch.stack([part] * LAYERS, dim=1) for part in pose)
    return {
        "frames": frames,
        "angles": angles,
        "distogram_logits": torch.randn(length, length, 64),
        "tm_logits": torch.randn(length, length, 64),
        "masked_msa_logits": torch.randn(rows, length, classes),
        "lddt_logits": torch.randn(length, 50),
        "experimentally_resolved_logits": torch.randn(length, 37),
    }


def outputs(parameters, batch):
    """The model's outputs for one sample's parameters, or for a stack of them."""
    backbone = Rigid.from_tensor_7(parameters["frames"].movedim(-2, 0), normalize_quats=True)
    unnormalized = parameters["angles"].movedim(-3, 0)
    angles = normalize(unnormalized, 1e-12)
    frames, atom14, atom37 = build_atoms(backbone, angles, batch["aatype"])
    return {name: value for name, value in parameters.items() if name.endswith("logits")} | {
        "final_atom_positions": atom37[-1],
        "sm": {
            "frames": backbone.to_tensor_4x4() if "asym_id" in batch else backbone.to_tensor_7(),
            "angles": angles,
            "unnormalized_angles": unnormalized,
            "sidechain_frames": frames.to_tensor_4x4(),
            "positions": atom14,
        },
    }


def stack_into(filler, samples):
    """Stack the samples, with what `filler` holds in the padding."""
    stacked = {}
    for name, value in filler.items():
        stacked[name] = torch.stack([value] * len(samples))
        if name in ("seq_mask", "msa_mask", "gt_asym_id"):  # these say what is padding
            stacked[name].fill_(SCHEMA[name].padding)
        for row, sample in zip(stacked[name], samples, strict=True):
            row[tuple(map(slice, sample[name].shape))] = sample[name]
    return stacked
