"""Turning the flags of `openfold predict` into a job, and its outcome into an exit status."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from openfold import resources
from openfold.cli.options import overrides_from
from openfold.cli.search_options import search_options_from
from openfold.config import model_config
from openfold.data.sources import TemplateSource
from openfold.errors import InputError
from openfold.inference.job import Inputs, PredictionJob
from openfold.inference.outputs import OutputOptions
from openfold.inference.predictor import Predictor
from openfold.inference.relax.amber import INSTALL_HINT, relaxation_available
from openfold.inference.targets import read_targets, safe_name

logger = logging.getLogger(__name__)

PARAMS_DIR = Path(resources.__file__).parent / "params"
_POSITIONALS_OF_2021 = ("uniref90", "mgnify", "pdb70", "templates", "uniclust30")
_TEMPLATE_FLAGS = ("max_template_date", "obsolete_pdbs_path", "release_dates_path")


def _take_positionals(args: argparse.Namespace) -> Path | None:
    """Return the template path, and put the databases of 2021's command line under their flags."""
    given = list(args.template_mmcif_dir)
    if len(given) == len(_POSITIONALS_OF_2021):
        named = dict(zip(_POSITIONALS_OF_2021, given, strict=True))
        given = [named.pop("templates")]
        for database, path in named.items():
            setattr(args, f"{database}_database_path", Path(path))
    if len(given) > 1:
        raise InputError(
            f"Expected one FASTA file or folder and at most one template path, not also "
            f"{' '.join(given[1:])}. To predict several files, name their folder"
        )
    return Path(given[0]) if given and given[0].lower() != "none" else None


def _answer_upstream_flags(args: argparse.Namespace) -> None:
    if args.use_single_seq_mode:
        raise InputError(
            "--use_single_seq_mode needs ESM embeddings, which are not implemented. To predict "
            "from a single sequence, leave out the alignments and databases"
        )
    if args.preset:
        logger.warning("--preset is not needed: each --*_database_path that is given is searched.")
    if args.trace_model:
        logger.warning("--trace_model has no effect; --set globals.compile=true compiles blocks.")


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    flags = {
        "globals.precision": args.precision,
        "data.common.max_recycling_iters": args.num_recycles,
        "model.recycle_early_stop_tolerance": args.recycle_early_stop_tolerance,
        "globals.offload_inference": args.long_sequence_inference or None,
        "globals.use_deepspeed_evo_attention": args.use_deepspeed_evoformer_attention or None,
    }
    return overrides_from(args) | {key: value for key, value in flags.items() if value is not None}


def _weight_paths(args: argparse.Namespace) -> list[Path]:
    preset = model_config(args.config_preset or "model_1").preset
    if args.weights:
        return list(dict.fromkeys(args.weights))
    path = PARAMS_DIR / f"params_{preset}.npz"
    if not path.exists():
        raise InputError(
            f"No weights: pass --weights PATH, or put DeepMind's parameters at {path} "
            "(see `openfold download --help`)"
        )
    return [path]


def _predictors(args: argparse.Namespace) -> list[Predictor]:
    gap = {} if args.multimer_ri_gap is None else {"chain_gap": args.multimer_ri_gap}
    predictors = [
        Predictor(
            path,
            _overrides(args),
            preset=args.config_preset,
            device=args.model_device,
            memory_budget=args.memory_budget,
            trust_pickle=args.trust_pickle,
            **gap,
        )
        for path in _weight_paths(args)
    ]
    if gap and predictors[0].config.globals.is_multimer:
        logger.warning("--multimer_ri_gap has no effect: multimer weights see the chains' ids.")
    return predictors


def _templates(args: argparse.Namespace, path: Path | None, used: bool) -> TemplateSource | None:
    custom = args.use_custom_template or (path is not None and path.is_file())
    if custom and path is None:
        raise InputError("--use_custom_template needs the template file or folder after the FASTA")
    if custom and not used:
        raise InputError(f"{path} cannot be used: these weights or settings have no templates")
    filters = [f"--{flag}" for flag in _TEMPLATE_FLAGS if getattr(args, flag)]
    if filters and (custom or path is None or not used):
        logger.warning("No template hits are used, so %s has no effect.", " and ".join(filters))
    if path is None:
        return None
    if not used:
        logger.info("%s is not read: these weights or settings have no templates.", path)
        return None
    if not path.exists():
        raise InputError(f"{path}: no such template file or folder")
    if custom:
        return TemplateSource(path, use_custom_template=True)
    return TemplateSource(path, *(getattr(args, flag) for flag in _TEMPLATE_FLAGS))


def _inputs(args: argparse.Namespace, templates: TemplateSource | None) -> Inputs:
    search = search_options_from(args)
    precomputed = args.use_precomputed_alignments
    if precomputed is not None:
        if not precomputed.is_dir():
            raise InputError(f"--use_precomputed_alignments: {precomputed} is not a folder")
        if search.has_searches:
            logger.warning("No database is searched, as --use_precomputed_alignments is given.")
        return Inputs(precomputed, templates)
    own = args.output_dir / "alignments"
    if search.has_searches:
        return Inputs(own, templates, search)
    if own.is_dir() and any(own.iterdir()):  # from an earlier run's searches
        return Inputs(own, templates)
    logger.warning(
        "No alignments: predicting from single sequences, which is far less accurate. Pass "
        "--use_precomputed_alignments, or a database such as --uniref90_database_path."
    )
    return Inputs(None, templates)


def _output_options(args: argparse.Namespace) -> OutputOptions:
    postfix = args.output_postfix
    if postfix and safe_name(f"x{postfix}") != f"x{postfix}":
        raise InputError(f"--output_postfix {postfix!r}: use letters, digits and _.+- only")
    relax = not args.skip_relaxation and relaxation_available()
    if not relax and not args.skip_relaxation:
        logger.warning("Structures are left unrelaxed. %s", INSTALL_HINT)
    return OutputOptions(
        args.output_dir, postfix, args.cif_output, relax, args.save_outputs, args.subtract_plddt
    )


def job_from(args: argparse.Namespace) -> PredictionJob:
    template_path = _take_positionals(args)
    _answer_upstream_flags(args)
    options, predictors = _output_options(args), _predictors(args)
    uses_templates = any(predictor.config.data.common.use_templates for predictor in predictors)
    inputs = _inputs(args, _templates(args, template_path, uses_templates))
    seeds = range(args.data_random_seed, args.data_random_seed + args.num_seeds)
    return PredictionJob(predictors, seeds, inputs, options)


def predict(args: argparse.Namespace) -> int:
    if not args.fasta.exists():  # Known long before the weights are read.
        raise InputError(f"{args.fasta}: no such FASTA file or folder")
    job = job_from(args)
    targets, failures = read_targets(args.fasta, job.predictors[0].config.globals.is_multimer)
    total = len(targets) + len(failures)
    if targets:
        for name, cause in failures.items():
            logger.warning("%s is left out: %s", name, cause)
        failures |= job.run(targets)
    if failures:
        lines = [f"error: {len(failures)} of {total} targets failed:"]
        lines += [f"  {name}: {cause}" for name, cause in failures.items()]
        print(*lines, sep="\n", file=sys.stderr)
    return 1 if failures else 0
