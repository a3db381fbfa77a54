"""One set of weights, ready to turn chains into a structure (Algorithm 2, without labels)."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from ml_collections import ConfigDict
from torch import Tensor

from openfold.data.collate import CompactBatch, collate
from openfold.data.expand import expand
from openfold.data.featurize import alignment_tokens, featurize
from openfold.data.readers.blob import Blob
from openfold.data.readers.fasta import read_fasta
from openfold.data.records import ChainData
from openfold.data.sources import TemplateSource
from openfold.data.store import load_target
from openfold.data.targets import chain_ids, named_chains
from openfold.errors import InputError
from openfold.execution.report import announce
from openfold.execution.sharding.settings import check_shardable
from openfold.features import Batch
from openfold.files import PathLike
from openfold.inference.folded import Folded
from openfold.inference.followers import check_devices, run_sharded
from openfold.memory.budget import fit_inference
from openfold.memory.capacity import device_budget, format_bytes, host_memory, is_out_of_memory
from openfold.model.model import AlphaFold
from openfold.np.prediction import Prediction
from openfold.np.protein import Protein
from openfold.ops.policy import LEAN_TILE_BYTES, ExecutionPolicy, set_policy
from openfold.ops.tiling import tile_bytes
from openfold.weights.loading import LoadedWeights, model_from, read_weights

logger = logging.getLogger(__name__)

Outputs = dict[str, Any]
_IN_A_PREDICTION = (
    *("final_atom_positions", "final_atom_mask", "plddt", "predicted_aligned_error"),
    *("ptm_score", "iptm_score", "weighted_ptm_score", "num_recycles"),
)


def find_device(name: str | torch.device) -> torch.device:
    """The torch device of this name, checked to exist; `auto` is a GPU where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"device {str(name)!r} cannot be used: {cause}") from error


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
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


class Predictor:
    """Predicts any number of targets with one weight file of any layout.

    Args:
        overrides: Dotted settings, such as `{"globals.precision": "bf16"}`.
        preset: Takes MSA sizes and recycles from this preset instead of the file's own.
        memory_budget: Bytes to plan for; by default what the device has free.
        chain_gap: The jump in residue index by which a monomer network sees a chain break.
        partial_weights: Parameters that the file lacks are left untrained.
        build: Makes the network from the config, for weights of your own subclass.
        sample_shards: Spread each target over so many devices, from `device` on. The outputs with
            channels for each pair, such as `Folded.pair`, are then on the host.
    """

    def __init__(
        self,
        weights: PathLike | LoadedWeights,
        overrides: Mapping[str, Any] | None = None,
        *,
        preset: str | None = None,
        device: str | torch.device = "cpu",
        memory_budget: int | None = None,
        chain_gap: int = 200,
        trust_pickle: bool = False,
        partial_weights: bool = False,
        build: Callable[[ConfigDict], AlphaFold] = AlphaFold,
        sample_shards: int = 1,
    ) -> None:
        self.device = find_device(device)
        if not isinstance(weights, LoadedWeights):
            weights = read_weights(weights, trust_pickle)
        self.path = Path(weights.source)
        self.model = model_from(weights, overrides, preset, partial=partial_weights, build=build)
        self.config = self.model.config
        check_shardable(self.config, sample_shards)
        check_devices(self.device, sample_shards)
        self.sample_shards = sample_shards
        self.memory_budget = memory_budget
        self.chain_gap = chain_gap
        self._announced = False

    def fold(
        self,
        sequence: str,
        *,
        name: str = "target",
        alignment_dir: PathLike | None = None,
        template: PathLike | None = None,
        seed: int = 0,
        gradients: bool = False,
    ) -> Folded:
        """Predict one chain, or several with `:` between them.

        Args:
            alignment_dir: Holds a folder `name` (for a complex, `name_A`...) of alignments.
            template: A PDB or mmCIF file, or a folder of them, to use as templates.
            gradients: Keep the last pass's graph, back to the parameters and to the features
                "target_feat" and "msa_feat".
        """
        if gradients and self.sample_shards > 1:
            raise InputError("fold(gradients=True) needs a predictor without sample_shards.")
        chains = self.chains_of(sequence, name, alignment_dir, template)
        features, out, arrays, msa = self._forward(chains, seed, gradients)
        prediction = self._prediction(chains, arrays, msa, seed)
        return Folded(
            positions=out["final_atom_positions"],
            atom_mask=out["final_atom_mask"],
            single=out["single"],
            pair=out["pair"],
            plddt=out["plddt"],
            pae=out.get("predicted_aligned_error"),
            ptm=out.get("ptm_score"),
            iptm=None if prediction.iptm is None else out["iptm_score"],
            outputs=out,
            features=features,
            prediction=prediction,
        )

    def chains_of(
        self, sequence: str, name: str, alignment_dir: PathLike | None, template: PathLike | None
    ) -> list[ChainData]:
        records = read_fasta(Blob.of_text(sequence, "The sequence"))
        if len(records) > 1:
            raise InputError("Give one sequence, with ':' between the chains of a complex")
        templates = TemplateSource(Path(template), use_custom_template=True) if template else None
        if alignment_dir is None:
            logger.warning("No alignments: predicting from a single sequence is far less accurate.")
        alignments = Path(alignment_dir) if alignment_dir else None
        named = named_chains(name, records[0][1])
        return load_target(named, alignments, templates, self.config, name)

    def predict(self, chains: Sequence[ChainData], seed: int = 0) -> Prediction:
        """The result depends on the chains, the weights, the settings and `seed` alone."""
        if self.sample_shards == 1:
            return self.predict_with_outputs(chains, seed)[0]
        _, _, arrays, msa = self._forward(chains, seed, gradients=False, keep_all=False)
        return self._prediction(chains, arrays, msa, seed)

    def predict_with_outputs(
        self, chains: Sequence[ChainData], seed: int = 0
    ) -> tuple[Prediction, Outputs]:
        """Also returns all that the network gave, as NumPy arrays with no batch axis."""
        _, out, arrays, msa = self._forward(chains, seed, gradients=False)
        return self._prediction(chains, arrays, msa, seed), tree.map_structure(_to_numpy, out)

    def _forward(
        self, chains: Sequence[ChainData], seed: int, gradients: bool, keep_all: bool = True
    ) -> tuple[Batch, Outputs, Outputs, np.ndarray]:
        """The features, the outputs, those of them that a `Prediction` holds, and the whole MSA."""
        self._check_length(sum(len(chain.sequence) for chain in chains))
        if not self._announced:
            announce(self.model, self.model.policy, self.device)
            self._announced = True
        sample = featurize(chains, self.config, "predict", seed, chain_gap=self.chain_gap)
        msa = alignment_tokens(chains, self.config)
        with torch.set_grad_enabled(gradients):
            if self.sample_shards > 1:
                features, out = self._run_sharded(collate([sample]), msa.shape, keep_all, seed)
            else:
                features, out = self._run_within_memory(collate([sample]), *msa.shape)
        arrays = {key: _to_numpy(out[key]) for key in _IN_A_PREDICTION if key in out}
        if not all(np.isfinite(arrays[key]).all() for key in ("final_atom_positions", "plddt")):
            half = self.config.globals.precision == "16"
            hint = "try --precision bf16 or 32" if half else "the weights may be damaged"
            raise InputError(f"{self.path} predicts values that are not finite; {hint}")
        return features, out, arrays, msa

    def _check_length(self, length: int) -> None:
        """Refuse at once what no setting can fit: two pair representations, in half precision."""
        least = 4 * length**2 * self.config.globals.c_z
        is_gpu = self.device.type == "cuda"
        total = device_budget(self.device) * self.sample_shards if is_gpu else host_memory()
        if least > total:
            raise InputError(
                f"{length:,} residues need over {format_bytes(least)} with any settings, and "
                f"{self.device} has {format_bytes(total)}. Predict overlapping parts instead."
            )

    def release(self) -> None:
        """Move the weights off the device until the next prediction."""
        self.model.cpu()
        torch.cuda.empty_cache()

    def _run(self, compact: CompactBatch) -> tuple[Batch, Outputs]:
        batch = expand(compact.to(self.device), self.config)
        features = {name: value[0].detach() for name, value in batch.items()}
        for name in ("target_feat", "msa_feat"):
            features[name].requires_grad_(torch.is_grad_enabled())
        return features, self.model.to(self.device)(features)

    def _plan(self, rows: int, length: int) -> ExecutionPolicy:
        """Plan for the rows that this MSA has; the config allows thousands."""
        config = copy.deepcopy(self.config)
        sizes = config.data.predict
        sizes.max_msa_clusters = min(sizes.max_msa_clusters, rows + sizes.max_templates)
        sizes.max_extra_msa = min(sizes.max_extra_msa, rows)
        return fit_inference(
            config, length, self.memory_budget, self.device, None, self.sample_shards
        )

    def _run_sharded(
        self, compact: CompactBatch, msa_shape: tuple[int, ...], keep_all: bool, seed: int
    ) -> tuple[Batch, Outputs]:
        """Once only: a rank that runs out of memory has left the others waiting."""
        policy = self._plan(*msa_shape)
        tiles = policy.tile_bytes or tile_bytes(self.device)
        set_policy(self.model, dataclasses.replace(policy, tile_bytes=tiles))
        return run_sharded(
            self.model, compact, self.device, self.sample_shards, keep_all, seed % 2**63
        )

    def _run_within_memory(
        self, compact: CompactBatch, rows: int, length: int
    ) -> tuple[Batch, Outputs]:
        for attempt, policy in enumerate(_ever_smaller(self._plan(rows, length))):
            if attempt:
                logger.warning("%s ran out of memory; trying smaller tiles", compact.names[0])
            # Without gradients, nothing is kept for recomputation either way.
            every = policy.blocks_per_ckpt or 1
            set_policy(self.model, dataclasses.replace(policy, blocks_per_ckpt=every))
            try:
                return self._run(compact)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            torch.cuda.empty_cache()  # Only here has the traceback let go of its tensors.
        raise InputError(
            f"{length:,} residues do not fit in the memory of {self.device}, even in the smallest "
            "tiles. Try --precision bf16, fewer MSA rows (--set data.predict.max_msa_clusters=128 "
            "--set data.predict.max_extra_msa=1024), a larger device, or several (--sample_shards)"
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
