"""Weights scored on a validation set, which is read as training reads it."""

from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from openfold.data.loading.chain_set import ChainSet
from openfold.data.records import ChainStructure, decode_tokens
from openfold.data.sources import DataSource
from openfold.inference.evaluation.results import Evaluation
from openfold.inference.evaluation.scoring import Score, score_prediction
from openfold.inference.evaluation.targets import is_listed, unmatched
from openfold.inference.predictor import Predictor
from openfold.np.prediction import Prediction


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

    names = {item: chain_set.name(item) for item in range(len(chain_set))}
    wanted = [item for item, name in names.items() if is_listed(name, targets)]
    for item in tqdm(wanted, desc="Predicting", unit="target", disable=None):
        evaluation.attempt(names[item], partial(score, item))
    for name in unmatched(targets, names.values()):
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
