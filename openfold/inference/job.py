"""Predicting many targets with several weights and seeds, one target at a time."""

import collections
import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from openfold.data.records import ChainData
from openfold.data.search.pipeline import Complex, SearchOptions, align_chains
from openfold.data.sources import TemplateSource
from openfold.data.store import load_target
from openfold.data.targets import Target, safe_name
from openfold.errors import InputError
from openfold.inference import outputs, ranking
from openfold.inference.outputs import OutputOptions
from openfold.inference.predictor import Predictor
from openfold.np.prediction import Prediction
from openfold.reports.structures import pdb_obstacle
from openfold.reports.target_page import write_target_report
from openfold.settings.storage import config_to_dict

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Where alignments and templates come from. Searches write into `alignment_dir`."""

    alignment_dir: Path | None = None
    templates: TemplateSource | None = None
    search: SearchOptions | None = None


@dataclasses.dataclass(frozen=True)
class _Task:
    predictor: Predictor
    chains: list[ChainData]
    seed: int
    stem: Path


def _folder_names(paths: Sequence[Path]) -> list[str]:
    """A distinct folder for each of several weight files; every run's are named alike."""
    if len(paths) == 1:
        return [""]
    for names in (
        [path.stem for path in paths],
        [f"{path.absolute().parent.name}_{path.stem}" for path in paths],
        [f"{number}_{path.stem}" for number, path in enumerate(paths, 1)],
    ):
        names = [safe_name(name.replace(" ", "_")) for name in names]
        if len(set(names) - {""}) == len(paths):
            break
    return names


def _identity(predictor: Predictor) -> str:
    """A digest of everything in a predictor that its results depend on."""
    settings = config_to_dict(predictor.config)
    return ranking.fingerprint(
        predictor.model.state_dict(),
        [settings["model"], settings["data"]["common"], settings["data"]["predict"]],
        [settings["globals"]["precision"], settings["relax"], predictor.chain_gap],
    )


@contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] += time.perf_counter() - start


class PredictionJob:
    """Writes each target's structures, scores, page and ranking under `predictions/`."""

    def __init__(
        self,
        predictors: Sequence[Predictor],
        seeds: Sequence[int],
        inputs: Inputs,
        options: OutputOptions,
    ) -> None:
        if len({predictor.config.globals.is_multimer for predictor in predictors}) > 1:
            raise InputError("Monomer and multimer weights rank differently; run them apart")
        self.predictors, self.seeds, self.inputs, self.options = predictors, seeds, inputs, options
        self.root = options.directory / "predictions"
        self._folders = _folder_names([predictor.path for predictor in predictors])
        self._identity = ([*map(_identity, predictors)], self._folders, list(seeds))

    def run(self, targets: Sequence[Target]) -> dict[str, str]:
        """Predict every target that is not finished. Returns the cause of each failure."""
        self.root.mkdir(parents=True, exist_ok=True)
        failures = {}
        for number, target in enumerate(targets, 1):
            logger.info("[%d/%d] %s, %d residues", number, len(targets), target.name, target.length)
            try:
                self._run_target(target)
            except Exception as error:  # Whatever it is, the other targets may be fine.
                expected = isinstance(error, InputError | OSError | MemoryError)
                failures[target.name] = str(error) if isinstance(error, InputError) else repr(error)
                logger.warning(
                    "%s failed: %s", target.name, failures[target.name], exc_info=not expected
                )
        return failures

    def _name(self, target: Target, predictor: Predictor) -> str:
        # A stored config names its own preset, so that name is as foreign as a header.
        parts = (target.name, safe_name(predictor.config.preset), self.options.postfix)
        return "_".join(filter(None, parts))

    def _tasks(self, target: Target) -> list[_Task]:
        inputs = self.inputs
        if inputs.search is not None and inputs.alignment_dir is not None:
            pairs = self.predictors[0].config.globals.is_multimer
            complexes = [Complex.of_target(target.name, target.chains)] if pairs else []
            align_chains(target.chains, inputs.alignment_dir, inputs.search, complexes=complexes)
        loaded: dict[str, list[ChainData]] = {}
        tasks = []
        for predictor, folder in zip(self.predictors, self._folders, strict=True):
            key = ranking.fingerprint(config_to_dict(predictor.config)["data"])
            if key not in loaded:
                loaded[key] = load_target(
                    target.chains,
                    inputs.alignment_dir,
                    inputs.templates,
                    predictor.config,
                    target.name,
                )
            name = self._name(target, predictor)
            for seed in self.seeds:
                stem = self.root / folder / (f"{name}_seed{seed}" if len(self.seeds) > 1 else name)
                tasks.append(_Task(predictor, loaded[key], seed, stem))
        return tasks

    def _is_complete(self, earlier: dict[str, Any], tasks: Sequence[_Task], stem: Path) -> bool:
        """Whether every file that this run asks for is there, or was tried and cannot be made."""
        excused = {
            self.root / entry["files"]["unrelaxed"]
            for entry in earlier["predictions"]
            if "relaxation_error" in entry
        }
        too_large = {
            self.root / entry["files"]["scores"]
            for entry in earlier["predictions"]
            if "pdb_error" in entry
        }
        wanted = [Path(f"{stem}.html")]
        for task in tasks:
            paths = self.options.paths(task.stem)
            if paths["scores"] in too_large:
                paths = dataclasses.replace(self.options, cif=True).paths(task.stem)
            if paths["unrelaxed"] in excused:
                paths.pop("relaxed", None)
            wanted += paths.values()
        return all(path.is_file() for path in wanted)

    def _run_target(self, target: Target) -> None:
        tasks = self._tasks(target)
        stem = self.root / self._name(target, self.predictors[0])
        ranking_path = Path(f"{stem}_ranking.json")
        chains = [task.chains for task in tasks[:: len(self.seeds)]]
        inputs = ranking.fingerprint(self._identity, chains, self.options.subtract_plddt)
        earlier = ranking.read_ranking(ranking_path)
        outdated = earlier is None or earlier.get("inputs") != inputs
        if earlier and not outdated and self._is_complete(earlier, tasks, stem):
            logger.info("%s is already finished: %s", target.name, ranking_path)
            return
        seconds: dict[str, float] = collections.defaultdict(float)
        results = []
        for task in tasks:
            with _timed(seconds, "inference"):
                prediction, raw = self._predict(task)
            if outdated:  # Only now that there is something to put in their place.
                ranking_path.unlink(missing_ok=True)
                outputs.remove_outdated(task.stem)
            results.append((prediction, self._write(task, prediction, raw, seconds)))
            del raw
        best, entry = max(results, key=lambda result: result[0].ranking_score)
        page = write_target_report(target.title, best, stem)
        outputs.record_timings(self.options.directory, target.name, seconds)
        ranking.write_ranking(ranking_path, target.name, inputs, (entry for _, entry in results))
        structure = self.root / entry["files"].get("relaxed", entry["files"]["unrelaxed"])
        logger.info("Best of %d: %s\nView it in %s", len(results), structure, page)

    def _predict(self, task: _Task) -> tuple[Prediction, dict[str, Any]]:
        for other in self.predictors:
            if other is not task.predictor:
                other.release()
        if task.predictor.sample_shards > 1 and not self.options.save_outputs:
            return task.predictor.predict(task.chains, task.seed), {}
        return task.predictor.predict_with_outputs(task.chains, task.seed)

    def _write(
        self, task: _Task, prediction: Prediction, raw: dict[str, Any], seconds: dict[str, float]
    ) -> dict[str, Any]:
        """Write one prediction's files and return its entry in the ranking."""
        scores = {"pLDDT": prediction.mean_plddt, "pTM": prediction.ptm, "ipTM": prediction.iptm}
        shown = ", ".join(f"{k} {value:.3g}" for k, value in scores.items() if value is not None)
        logger.info("%s, seed %d: %s", task.predictor.path, task.seed, shown)
        options, errors = self.options, {}
        if not options.cif and (obstacle := pdb_obstacle(prediction)):
            logger.warning("%s is written as ModelCIF. %s", task.stem.name, obstacle)
            options, errors = dataclasses.replace(options, cif=True), {"pdb_error": obstacle}
        outputs.write_unrelaxed(prediction, raw, task.stem, options)
        if options.relax:
            with _timed(seconds, "relaxation"):
                settings = task.predictor.config.relax
                if error := outputs.write_relaxed(prediction, settings, task.stem, options):
                    errors["relaxation_error"] = error
        files = {
            role: path.relative_to(self.root).as_posix()
            for role, path in options.paths(task.stem).items()
            if path.is_file()
        }
        return ranking.describe(prediction, task.predictor.path, files) | errors
