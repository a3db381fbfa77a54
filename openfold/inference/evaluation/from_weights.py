"""Weights scored on a validation set, which is read as training reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from tqdm import tqdm

from openfold.data.loading.chain_set import ChainSet
from openfold.data.records import ChainStructure, decode_tokens
from openfold.data.sources import DataSource
from openfold.inference.evaluation.results import Evaluation
from openfold.inference.evaluation.scoring import Score, score_prediction
from openfold.inference.evaluation.targets import listed_chains
from openfold.inference.predictor import Predictor
from openfold.np.prediction import Prediction
from openfold.settings.keys import flatten
from openfold.weights.identity import identify
from openfold.weights.loading import LoadedWeights, read_weights

_OF_A_PREDICTION = ("data.common.", "data.predict.", "globals.precision")


@dataclass
class WeightsEvaluator:
    """Scores one weight file after another. The same weights and settings predict only once."""

    predictor_of: Callable[[LoadedWeights], Predictor]
    source: DataSource
    seed: int = 0
    targets: Sequence[str] | None = None
    trust_pickle: bool = False
    _done: dict[tuple[str, str], Evaluation] = field(default_factory=dict, init=False)

    def __call__(self, path: Path) -> Evaluation:
        # The hash is taken now: a running job may replace the file while this predicts.
        weights = read_weights(path, self.trust_pickle)
        identity, predictor = identify(weights), self.predictor_of(weights)
        del weights
        key = identity["tensors_sha256"], repr(flatten(predictor.config))
        if key not in self._done:
            self._done[key] = evaluate_weights(predictor, self.source, self.seed, self.targets)
        settings = _settings(predictor.config)
        return replace(self._done[key], source=path, weights=identity, settings=settings)


def _settings(config: ConfigDict) -> dict[str, Any]:
    return {key: v for key, v in flatten(config).items() if key.startswith(_OF_A_PREDICTION)}


def evaluate_weights(
    predictor: Predictor, source: DataSource, seed: int = 0, targets: Sequence[str] | None = None
) -> Evaluation:
    """Predict every chain, or with multimer weights every entry, whole and with the same seed."""
    chain_set = ChainSet(source, predictor.config)
    evaluation = Evaluation(predictor.path)

    def score(item: int) -> list[Score]:
        chains, name = chain_set.load(item), chain_set.name(item)
        whole_entry = predictor.config.globals.is_multimer
        entry = name if whole_entry else name.removesuffix(f"_{chains[0].chain_id}")
        true = [chain.structure for chain in chains if chain.structure is not None]
        return score_prediction(
            entry, name, predicted_chains(predictor.predict(chains, seed)), true
        )

    listed = listed_chains(targets or (), chain_set.catalog)
    wanted = sorted({index for indices in listed.values() for index in indices})
    if targets is None:
        wanted = list(range(len(chain_set)))
    elif predictor.config.globals.is_multimer:
        wanted = sorted(set(chain_set.catalog.entries[wanted].tolist()))
    for item in tqdm(wanted, desc="Predicting", unit="target", disable=None):
        evaluation.attempt(chain_set.name(item), partial(score, item))
    for name in (name for name, indices in listed.items() if not indices):
        evaluation.fail(name, "listed, but not a usable target of the validation set")
    return evaluation


def predicted_chains(prediction: Prediction) -> list[ChainStructure]:
    protein = prediction.protein
    members = [prediction.chain_index == index for index in range(len(prediction.chain_ids))]
    return [
        ChainStructure(
            chain_id,
            decode_tokens(protein.aatype[rows]),
            protein.atom_positions[rows],
            protein.atom_mask[rows] > 0.5,
            prediction.plddt[rows],
        )
        for chain_id, rows in zip(prediction.chain_ids, members, strict=True)
    ]
