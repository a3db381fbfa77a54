"""Predicted structure files against true ones, matched by name."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from openfold.data.readers.coordinates.formats import STRUCTURE_EXTENSIONS
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from openfold.inference.evaluation.results import Evaluation
from openfold.inference.evaluation.scoring import Score, score_prediction
from openfold.inference.evaluation.targets import has_listed_part, is_listed, unmatched

logger = logging.getLogger(__name__)

_ENDING = re.compile(rf"\.({'|'.join(STRUCTURE_EXTENSIONS)})(\.gz)?$", re.IGNORECASE)
_SEPARATOR = re.compile(r"[-_. ]")
_MOST_NAMES_TOLD = 5


def evaluate_files(
    predictions: Path, structures: Path, targets: Sequence[str] | None = None
) -> Evaluation:
    """Score a file or a folder tree of predictions.

    A prediction's true structure is the one with the longest name that starts its own, and a
    chain id may follow: `1abc_A_model_1.pdb` is scored against `1abc_A.pdb`, or else against
    chain A of `1abc.cif`. A single true file that no name matches serves for every prediction.
    """
    ranked = sorted(_structure_files(structures), key=_format_rank)
    truths = {_stem(path).lower(): path for path in reversed(ranked)}
    evaluation, orphans = Evaluation(predictions), []
    matches = {path: _find_truth(_stem(path), truths) for path in _structure_files(predictions)}
    if structures.is_file() and not any(truth for truth, _ in matches.values()):
        matches = dict.fromkeys(matches, (structures, ""))
    for path, (truth, rest) in matches.items():
        name = path.name if path == predictions else path.relative_to(predictions).as_posix()
        if truth is None:
            orphans.append(name)
        elif has_listed_part(_stem(truth), targets):
            evaluation.attempt(name, partial(_score_file, path, name, truth, rest, targets))
    _report_orphans(orphans, structures)
    scored = [name for s in evaluation.scores for name in (s.target, f"{s.target}_{s.chains}")]
    for name in unmatched(targets, scored):
        evaluation.fail(name, f"listed, but has no prediction in {predictions} to score")
    return evaluation


def _score_file(
    path: Path, name: str, truth: Path, rest: str, targets: Sequence[str] | None
) -> list[Score]:
    target, true = _stem(truth), read_structure(truth).chains
    if not true:
        raise InputError(f"{truth}: holds no protein chain")
    predicted = list(read_structure(path).chains.values())
    if len(predicted) == 1 and (named := _SEPARATOR.split(rest)[0]) in true:
        true = {named: true[named]}
    wanted = [
        chain
        for chain in true.values()
        if is_listed(target, targets) or is_listed(f"{target}_{chain.chain_id}", targets)
    ]
    return score_prediction(target, name, predicted, wanted) if wanted else []


def _structure_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or folder")
    found = (file for file in path.rglob("*") if not file.name.startswith("._"))
    if files := sorted(file for file in found if _ENDING.search(file.name) and not file.is_dir()):
        return files
    raise InputError(f"{path}: holds no .pdb or .cif files")


def _format_rank(path: Path) -> int:
    ending = _ENDING.search(path.name)
    return STRUCTURE_EXTENSIONS.index(ending[1].lower()) if ending else 0


def _stem(path: Path) -> str:
    return _ENDING.sub("", path.name)


def _find_truth(stem: str, truths: Mapping[str, Path]) -> tuple[Path | None, str]:
    """The true structure's file, and what follows its name in `stem`."""
    ends = [separator.start() for separator in _SEPARATOR.finditer(stem)] + [len(stem)]
    for end in reversed(ends):
        if truth := truths.get(stem[:end].lower()):
            return truth, stem[end + 1 :]
    return None, ""


def _report_orphans(names: list[str], structures: Path) -> None:
    if names:
        logger.warning(
            "Not scored, as no name in %s starts theirs (%d): %s%s",
            structures,
            len(names),
            ", ".join(names[:_MOST_NAMES_TOLD]),
            ", ..." if len(names) > _MOST_NAMES_TOLD else "",
        )
