"""A prediction as a PDB or ModelCIF file, with pLDDT in the B-factor column."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.np.prediction import Prediction
from openfold.np.protein import to_pdb
from openfold.reports.modelcif_writer import write_modelcif


def pdb_obstacle(prediction: Prediction) -> str | None:
    """Why a PDB file cannot hold the prediction, if it cannot."""
    try:
        to_pdb(prediction.protein, prediction.chain_ids)
    except InputError as error:
        return str(error)
    return None


def write_structure(prediction: Prediction, path: str | Path, subtract_plddt: bool = False) -> None:
    """Write the format that `path` ends in, `.pdb` or `.cif`.

    With `subtract_plddt` the column holds 100 - pLDDT, so that low is good as in a B-factor.
    """
    path, protein = Path(path), prediction.protein
    suffix = path.suffix.lower()
    if suffix not in (".pdb", ".cif"):
        raise InputError(f"{path}: a structure file ends in .pdb or .cif")
    coordinates = protein.atom_positions[protein.atom_mask > 0.5]
    if not (np.isfinite(coordinates).all() and np.isfinite(prediction.plddt).all()):
        raise InputError(f"{path}: not written, as the prediction is not finite")

    column = 100 - prediction.plddt if subtract_plddt else prediction.plddt
    protein = replace(protein, b_factors=column[:, None] * protein.atom_mask)
    with atomic_write(path, "w") as file:
        if suffix == ".cif":
            write_modelcif(prediction.with_protein(protein), file)
            return
        try:
            file.write(to_pdb(protein, prediction.chain_ids))
        except InputError as error:
            raise InputError(f"{path}: {error} Write ModelCIF instead (--cif_output).") from error
