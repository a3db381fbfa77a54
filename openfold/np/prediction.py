"""One predicted structure with its confidence: what the network hands to the writers."""

from dataclasses import dataclass, replace

import numpy as np

from openfold.np.protein import Protein


@dataclass(frozen=True)
class Prediction:
    """A structure and its scores. Arrays run over the residues of all chains, in input order.

    Attributes:
        protein: The atoms. `residue_index` holds the numbers that files show (from 1 in each
            chain), and `chain_index` (from 0) points into `chain_ids`.
        chain_ids: The id of each chain in structure files.
        plddt: [res], 0 to 100. Writers take the B-factor column from here.
        pae: [res, res], in Å: the error at the column's residue when aligned on the row's.
        ranking_score: Higher is better; comparable between predictions of one target.
        msa: [rows, res] tokens in `restypes` order, with 20 for X and 21 for a gap.
        recycles: Passes run after the first.
        chain_names: What the user called each chain, if anything. Any text.
        weights: The name of the weights used, if known.
    """

    protein: Protein
    chain_ids: tuple[str, ...]
    plddt: np.ndarray
    ranking_score: float
    pae: np.ndarray | None = None
    ptm: float | None = None
    iptm: float | None = None
    msa: np.ndarray | None = None
    recycles: int = 0
    chain_names: tuple[str, ...] = ()
    weights: str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        length = len(self.protein.aatype)
        if self.plddt.shape != (length,):
            raise ValueError(f"plddt has shape {self.plddt.shape} for {length} residues")
        if self.pae is not None and self.pae.shape != (length, length):
            raise ValueError(f"pae has shape {self.pae.shape} for {length} residues")
        if self.msa is not None and self.msa.shape[1:] != (length,):
            raise ValueError(f"msa has shape {self.msa.shape} for {length} residues")
        if np.unique(self.chain_index).tolist() != list(range(len(self.chain_ids))):
            raise ValueError(f"chain_index does not count the chains {self.chain_ids} from 0")

    @property
    def chain_index(self) -> np.ndarray:
        """[res]: each residue's place in `chain_ids`."""
        if self.protein.chain_index is None:
            return np.zeros(len(self.protein.aatype), dtype=np.int64)
        return self.protein.chain_index

    @property
    def mean_plddt(self) -> float:
        return float(self.plddt.mean())

    def with_protein(self, protein: Protein) -> "Prediction":
        """The same scores on other coordinates, such as the relaxed ones."""
        return replace(self, protein=protein)
