"""A prediction as tensors, for a program that goes on with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtyping import Float
from torch import Tensor

from openfold.files import PathLike
from openfold.np.prediction import Prediction
from openfold.reports.structures import write_structure


@dataclass(frozen=True, eq=False, repr=False)
class Folded:
    """On the predictor's device. The last three confidences need weights with a pTM head."""

    positions: Float[Tensor, "res 37 3"]  # Å, in the order of `residue_constants.atom_types`
    atom_mask: Float[Tensor, "res 37"]
    single: Float[Tensor, "res c_s"]
    pair: Float[Tensor, "res res c_z"]
    plddt: Float[Tensor, " res"]  # 0 to 100
    pae: Float[Tensor, "res res"] | None  # Å
    ptm: Float[Tensor, ""] | None
    iptm: Float[Tensor, ""] | None  # of a complex
    outputs: Mapping[str, Any]  # all that the network gave
    features: Mapping[str, Tensor]  # all that it was given
    prediction: Prediction  # the same without tensors, as the files hold it

    def write(self, path: PathLike) -> None:
        """As PDB or ModelCIF, by the ending of the name."""
        write_structure(self.prediction, Path(path))
