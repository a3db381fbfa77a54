"""The chains of a validation, as a run's page shows them."""

from collections.abc import Mapping
from dataclasses import dataclass

from openfold.np.protein import Protein


@dataclass(frozen=True)
class ValidatedChain:
    """A chain or complex. The structures, where they are kept, match residue for residue."""

    name: str
    metrics: Mapping[str, float]  # `lddt_ca`, `plddt` (0 to 100), `length` and any others
    predicted: Protein | None = None  # with pLDDT as `b_factors`
    true: Protein | None = None
