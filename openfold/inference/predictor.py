"""One set of weights, ready to turn chains into a structure (Algorithm 2, without labels)."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from torch import Tensor

from openfold.data.collate import CompactBatch, collate
from openfold.data.expand import expand
from openfold.data.featurize import alignment_tokens, featurize
from openfold.data.records import ChainData
from openfold.errors import InputError
from openfold.files import PathLike
from openfold.inference.targets import chain_ids
from openfold.memory.budget import fit_inference
from openfold.np.prediction import Prediction
from openfold.np.protein import Protein
from openfold.ops.policy import LEAN_TILE_BYTES, ExecutionPolicy, set_policy
from openfold.weights.loading import load_model

logger = logging.getLogger(__name__)

Outputs = dict[str, Any]


def find_device(name: str | torch.device) -> torch.device:
    """The torch device of this name, checked to exist; `auto` is a GPU where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"device {str(name)!r} cannot be used: {cause}") from error


def _is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's caching allocator has an exception of its own.
    signs = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in (*signs, "bad_alloc")
    )


def _ever_smaller(policy: ExecutionPolicy) -> Iterator[ExecutionPolicy]:
    yield policy
    tiled = dataclasses.replace(
        policy, backend="portable" if policy.backend == "reference" else policy.backend
    )
    if policy.chunk_size is None and (policy.tile_bytes or np.inf) > LEAN_TILE_BYTES:
        yield dataclasses.replace(tiled, tile_bytes=LEAN_TILE_BYTES)
    if tiled != policy or policy.chunk_size != 1:
        yield dataclasses.replace(tiled, chunk_size=1)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


class Predictor:
    """Predicts any number of targets with one weight file of any layout.

    Args:
        overrides: Dotted settings, such as `{"globals.precision": "bf16"}`.
        preset: Takes MSA sizes and recycles from this preset instead of the file's own.
        memory_budget: Bytes to plan for; by default what the device has free.
        chain_gap: The jump in residue index by which a monomer network sees a chain break.
    """

    def __init__(
        self,
        weights: PathLike,
        overrides: Mapping[str, Any] | None = None,
        *,
        preset: str | None = None,
        device: str | torch.device = "cpu",
        memory_budget: int | None = None,
        chain_gap: int = 200,
        trust_pickle: bool = False,
    ) -> None:
        self.device = find_device(device)
        self.path = Path(weights)
        self.model = load_model(weights, overrides, preset=preset, trust_pickle=trust_pickle)
        self.config = self.model.config
        self.memory_budget = memory_budget
        self.chain_gap = chain_gap

    def predict(self, chains: Sequence[ChainData], seed: int = 0) -> Prediction:
        """The result depends on the chains, the weights, the settings and `seed` alone."""
        return self.predict_with_outputs(chains, seed)[0]

    def predict_with_outputs(
        self, chains: Sequence[ChainData], seed: int = 0
    ) -> tuple[Prediction, Outputs]:
        """Also returns all that the network gave, as NumPy arrays with no batch axis."""
        sample = featurize(chains, self.config, "predict", seed, chain_gap=self.chain_gap)
        msa = alignment_tokens(chains, self.config)
        outputs = self._run_within_memory(collate([sample]), *msa.shape)
        if not all(np.isfinite(outputs[key]).all() for key in ("final_atom_positions", "plddt")):
            half = self.config.globals.precision == "16"
            hint = "try --precision bf16 or 32" if half else "the weights may be damaged"
            raise InputError(f"{self.path} predicts values that are not finite; {hint}")
        return self._prediction(chains, outputs, msa, seed), outputs

    def release(self) -> None:
        """Move the weights off the device until the next prediction."""
        self.model.cpu()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def _run(self, compact: CompactBatch) -> Outputs:
        batch = expand(compact.to(self.device), self.config)
        outputs = self.model.to(self.device)({name: value[0] for name, value in batch.items()})
        return tree.map_structure(_to_numpy, outputs)

    def _plan(self, rows: int, length: int) -> ExecutionPolicy:
        """Plan for the rows that this MSA has; the config allows thousands."""
        config = copy.deepcopy(self.config)
        sizes = config.data.predict
        sizes.max_msa_clusters = min(sizes.max_msa_clusters, rows + sizes.max_templates)
        sizes.max_extra_msa = min(sizes.max_extra_msa, rows)
        return fit_inference(config, length, self.memory_budget, self.device)

    def _run_within_memory(self, compact: CompactBatch, rows: int, length: int) -> Outputs:
        for attempt, policy in enumerate(_ever_smaller(self._plan(rows, length))):
            if attempt:
                logger.warning("%s ran out of memory; trying smaller tiles", compact.names[0])
            set_policy(self.model, policy)
            try:
                return self._run(compact)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            torch.cuda.empty_cache()  # Only here has the traceback let go of its tensors.
        raise InputError(
            f"{length:,} residues do not fit in the memory of {self.device}, even in the smallest "
            "tiles. Try --precision bf16, fewer MSA rows (--set data.predict.max_msa_clusters=128 "
            "--set data.predict.max_extra_msa=1024) or a larger device; devices do not pool memory"
        )

    def _prediction(
        self, chains: Sequence[ChainData], outputs: Outputs, msa: np.ndarray, seed: int
    ) -> Prediction:
        lengths = [len(chain.sequence) for chain in chains]
        plddt, mask = outputs["plddt"], outputs["final_atom_mask"].astype(np.float32)
        protein = Protein(
            atom_positions=outputs["final_atom_positions"],
            aatype=np.concatenate([chain.aatype for chain in chains]).astype(np.int64),
            atom_mask=mask,
            residue_index=np.concatenate([np.arange(1, length + 1) for length in lengths]),
            b_factors=plddt[:, None] * mask,
            chain_index=np.repeat(np.arange(len(chains)), lengths),
        )
        ptm = float(outputs["ptm_score"]) if "ptm_score" in outputs else None
        has_interface = len(chains) > 1 and "iptm_score" in outputs
        iptm = float(outputs["iptm_score"]) if has_interface else None
        ranking_score = float(plddt.mean())
        if has_interface:
            ranking_score = float(outputs["weighted_ptm_score"])
        names = tuple(chain.name for chain in chains)
        return Prediction(
            protein=protein,
            chain_ids=chain_ids(names),
            plddt=plddt,
            ranking_score=ranking_score,
            pae=outputs.get("predicted_aligned_error"),
            ptm=ptm,
            iptm=iptm,
            msa=msa,
            recycles=int(outputs["num_recycles"]),
            chain_names=names,
            weights=self.path.name,
            seed=seed,
        )
