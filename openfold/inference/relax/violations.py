"""The residues that break stereochemistry, by the rules of the violation loss."""

import numpy as np
import torch

from openfold.losses.violations import find_structural_violations
from openfold.np import residue_constants as rc
from openfold.np.protein import Protein

# AlphaFold relaxes by these limits, whatever its loss was trained with.
_STANDARD_DEVIATIONS = 12.0
_CLASH_OVERLAP = 1.5  # Å


def violating_residues(protein: Protein) -> np.ndarray:
    """[res]: whether a residue has a bad bond length or angle, or a clash."""
    aatype = protein.aatype.astype(np.int64)
    atom14 = np.arange(len(aatype))[:, None], rc.RESTYPE_ATOM14_TO_ATOM37[aatype]
    exists = protein.atom_mask[atom14] * rc.restype_atom14_mask[aatype]
    batch = {"aatype": aatype, "atom14_atom_exists": exists, "residue_index": protein.residue_index}
    if protein.chain_index is not None:
        batch["asym_id"] = protein.chain_index + 1
    violations = find_structural_violations(
        {name: torch.tensor(values) for name, values in batch.items()},
        torch.tensor(np.where(exists[..., None], protein.atom_positions[atom14], 0)),
        _STANDARD_DEVIATIONS,
        _CLASH_OVERLAP,
    )
    return violations["total_per_residue_violations_mask"].numpy() > 0
