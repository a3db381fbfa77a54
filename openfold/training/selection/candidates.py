"""The weights that earlier jobs of a run have left, from which a resumed job chooses again."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from openfold.errors import InputError
from openfold.training.ranks.group import Ranks
from openfold.training.selection.scores import Result
from openfold.training.storage.weight_files import WeightFiles, Weights
from openfold.weights.identity import tensors_sha256
from openfold.weights.loading import read_weights

log = logging.getLogger(__name__)

# Validates the weights of a step, on every rank. None if it was cut short.
Validate = Callable[[int, Weights], Result | None]


class Candidate(NamedTuple):
    path: Path | None  # None is the average as it is now
    step: int
    result: Result | None  # None if it has to be validated again

    def read(self, files: WeightFiles) -> Weights | None:
        try:
            return files.average() if self.path is None else read_weights(self.path).state_dict
        except InputError as error:
            log.warning("%s. It is passed over.", str(error).rstrip("."))
            return None


def with_results(
    candidates: list[Candidate], files: WeightFiles, ranks: Ranks, validate: Validate
) -> Mapping[Path | None, Result] | None:
    """Call it on every rank. None if a validation was cut short."""
    results: dict[Path | None, Result] = {}
    by_content: dict[tuple[int, str], Result] = {}  # several files often hold the same weights
    for candidate in candidates:
        result = candidate.result
        if result is None:
            weights = candidate.read(files)
            if ranks.any(weights is None) or weights is None:
                continue
            content = ranks.from_rank(0, (candidate.step, tensors_sha256(weights)))
            result = by_content.get(content) or validate(candidate.step, weights)
            if result is None:
                return None
            by_content[content] = result
        results[candidate.path] = result
    return results
