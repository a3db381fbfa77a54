"""The plan of a prediction job: its weights, its inputs and its files, decided before it starts."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from openfold import resources
from openfold.config import model_config
from openfold.data.search.options import SearchOptions
from openfold.data.sources import TemplateSource
from openfold.data.targets import read_targets, safe_name
from openfold.errors import InputError
from openfold.inference.job import Inputs, PredictionJob
from openfold.inference.outputs import OutputOptions
from openfold.inference.predictor import Predictor
from openfold.inference.relax.amber import INSTALL_HINT, relaxation_available

logger = logging.getLogger(__name__)

PARAMS_DIR = Path(resources.__file__).parent / "params"
_TEMPLATE_FILTERS = {
    "max_template_date": "--max_template_date",
    "obsolete_path": "--obsolete_pdbs_path",
    "release_dates_path": "--release_dates_path",
}


def plan_prediction(
    weights: Sequence[Path],
    outputs: OutputOptions,
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: Sequence[int] = (0,),
    alignment_dir: Path | None = None,
    search: SearchOptions | None = None,
    templates: TemplateSource | None = None,
    **predictor: Any,
) -> PredictionJob:
    """Without `weights`, it takes the downloaded ones of the preset. The rest go to `Predictor`."""
    outputs = _checked_outputs(outputs)
    predictors = [
        Predictor(path, settings, preset=preset, **predictor)
        for path in _weight_paths(weights, preset)
    ]
    if "chain_gap" in predictor and predictors[0].config.globals.is_multimer:
        logger.warning("--multimer_ri_gap has no effect: multimer weights see the chains' ids.")
    are_used = any(each.config.data.common.use_templates for each in predictors)
    templates = _usable_templates(templates or TemplateSource(), are_used)
    inputs = _inputs(alignment_dir, search or SearchOptions(), templates, outputs.directory)
    return PredictionJob(predictors, seeds, inputs, outputs)


def predict_fasta(job: PredictionJob, fasta: Path) -> tuple[int, dict[str, str]]:
    """Run a job on a file or folder. Returns the number of targets and each failure's cause."""
    targets, failures = read_targets(fasta, job.predictors[0].config.globals.is_multimer)
    total = len(targets) + len(failures)
    if targets:
        for name, cause in failures.items():
            logger.warning("%s is left out: %s", name, cause)
        failures |= job.run(targets)
    return total, failures


def _weight_paths(weights: Sequence[Path], preset: str | None) -> list[Path]:
    path = PARAMS_DIR / f"params_{model_config(preset or 'model_1').preset}.npz"
    if not weights and not path.exists():
        raise InputError(
            f"No weights: pass --weights PATH, or put DeepMind's parameters at {path} "
            "(see `openfold download --help`)"
        )
    return list(dict.fromkeys(weights)) or [path]


def _usable_templates(source: TemplateSource, used: bool) -> TemplateSource | None:
    path = source.template_dir
    custom = source.use_custom_template or (path is not None and path.is_file())
    if custom and path is None:
        raise InputError("--use_custom_template needs the template file or folder after the FASTA")
    if custom and not used:
        raise InputError(f"{path} cannot be used: these weights or settings have no templates")
    filters = [flag for name, flag in _TEMPLATE_FILTERS.items() if getattr(source, name)]
    if filters and (custom or path is None or not used):
        logger.warning("No template hits are used, so %s has no effect.", " and ".join(filters))
    if path is None:
        return None
    if not used:
        logger.info("%s is not read: these weights or settings have no templates.", path)
        return None
    if not path.exists():
        raise InputError(f"{path}: no such template file or folder")
    return TemplateSource(path, use_custom_template=True) if custom else source


def _inputs(
    precomputed: Path | None, search: SearchOptions, templates: TemplateSource | None, output: Path
) -> Inputs:
    if precomputed is not None:
        if not precomputed.is_dir():
            raise InputError(f"--use_precomputed_alignments: {precomputed} is not a folder")
        if search.has_searches:
            logger.warning("No database is searched, as --use_precomputed_alignments is given.")
        return Inputs(precomputed, templates)
    own = output / "alignments"
    if search.has_searches:
        return Inputs(own, templates, search)
    if own.is_dir() and any(own.iterdir()):  # from an earlier run's searches
        return Inputs(own, templates)
    logger.warning(
        "No alignments: predicting from single sequences, which is far less accurate. Pass "
        "--use_precomputed_alignments, or a database such as --uniref90_database_path."
    )
    return Inputs(None, templates)


def _checked_outputs(outputs: OutputOptions) -> OutputOptions:
    postfix = outputs.postfix
    if postfix and safe_name(f"x{postfix}") != f"x{postfix}":
        raise InputError(f"--output_postfix {postfix!r}: use letters, digits and _.+- only")
    if outputs.relax and not relaxation_available():
        logger.warning("Structures are left unrelaxed. %s", INSTALL_HINT)
        return dataclasses.replace(outputs, relax=False)
    return outputs
