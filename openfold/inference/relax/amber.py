"""Iterative restrained relaxation (supplement 1.8.6).

Amber99sb minimises the structure with every heavy atom restrained. The residues that still break
a bond length, an angle or a van der Waals distance are set free, and it is minimised again.
"""

import importlib.util
import logging

import numpy as np
from ml_collections import ConfigDict
from scipy.spatial import KDTree

from openfold.errors import InputError
from openfold.inference.relax.violations import violating_residues
from openfold.np.protein import Protein
from openfold.np.residue_constants import atom_order

logger = logging.getLogger(__name__)

INSTALL_HINT = (
    'Relaxation needs OpenMM and PDBFixer: run pip install ".[relax]" in the OpenFold folder.'
)
# Undertrained weights pile the residues up, and the minimiser would toil long and in vain.
_PILED_DISTANCE = 2.0  # Å between two Cα atoms
_PILED_SHARE = 0.25
_PILED_ALWAYS_TRIED = 20


def relaxation_available() -> bool:
    return all(importlib.util.find_spec(name) for name in ("openmm", "pdbfixer"))


def relax(protein: Protein, config: ConfigDict, platform: str | None = None) -> Protein:
    """The same atoms, moved so that no more residues have violations than before.

    Args:
        config: The `relax` section of the settings.
        platform: The OpenMM platform to try before the CPU; by default any GPU that OpenMM has.

    Raises:
        InputError: With what each platform reported, or with how to install the extra.
    """
    try:
        from openfold.inference.relax.minimizer import platforms_to_try
    except ImportError as error:
        raise InputError(f"{INSTALL_HINT} ({error})") from error
    _check_input(protein, config)

    reasons: list[str] = []
    for name in platforms_to_try(platform):
        if reasons:
            logger.warning("Relaxation failed on %s. Trying the %s platform.", reasons[-1], name)
        try:
            return _relax_on(name, protein, config)
        except InputError as error:
            raise InputError(f"Relaxation failed: {error}") from error
        except Exception as error:  # OpenMM and PDBFixer meet bad geometry with errors of any type
            reasons.append(f"{name} ({type(error).__name__}: {str(error).strip()})")
    violating = violating_residues(protein)
    hint = (
        f" {violating.sum()} of its {len(violating)} residues have clashes or broken bonds; "
        "the structure may be too distorted for a force field."
        if violating.mean() > 0.5
        else ""
    )
    raise InputError(f"Relaxation failed on {' and on '.join(reasons)}.{hint}")


def _check_input(protein: Protein, config: ConfigDict) -> None:
    if not np.isfinite(protein.atom_positions[protein.atom_mask > 0.5]).all():
        raise InputError("Relaxation failed: some coordinates are not finite")
    length = len(protein.aatype)
    if outside := [place for place in config.exclude_residues if place not in range(length)]:
        raise InputError(
            f"relax.exclude_residues has {outside[0]}, but the residues run from 0 to {length - 1}"
        )
    slot = atom_order["CA"]
    ca = protein.atom_positions[protein.atom_mask[:, slot] > 0.5, slot]
    piled = int((KDTree(ca).query(ca, k=2)[0][:, 1] < _PILED_DISTANCE).sum())
    if piled > max(_PILED_ALWAYS_TRIED, _PILED_SHARE * len(ca)):
        raise InputError(
            f"Relaxation was not tried: {piled} of {len(ca)} Cα atoms lie within "
            f"{_PILED_DISTANCE:g} Å of another. A force field cannot unfold a collapsed chain, "
            "which usually comes from weights that need more training."
        )


def _relax_on(platform: str, protein: Protein, config: ConfigDict) -> Protein:
    from openfold.inference.relax.minimizer import Minimizer

    minimizer = Minimizer(protein, config, platform)
    before = int(violating_residues(protein).sum())
    free = np.zeros(len(protein.aatype), bool)
    free[list(config.exclude_residues)] = True
    best, fewest = protein, len(free) + 1
    for _ in range(config.max_outer_iterations):
        relaxed = minimizer.minimize(free)
        violating = violating_residues(relaxed)
        improved = violating.sum() < fewest
        if improved:
            best, fewest = relaxed, int(violating.sum())
        # With no progress and no residue left to set free, another round would repeat this one.
        if fewest == 0 or not (improved or (violating & ~free).any()):
            break
        free |= violating
    if fewest > before:
        raise InputError(f"it raised the residues with violations from {before} to {fewest}")
    logger.info(
        "Relaxed on %s: residues with violations went from %d to %d.", platform, before, fewest
    )
    return best
