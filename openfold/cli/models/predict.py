"""`openfold predict`: its flags, as the arguments of `plan_prediction`."""

import argparse
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openfold.cli.flags.common import (
    add_config_arguments,
    add_partial_weights_argument,
    byte_size,
    iso_date,
    overrides_from,
    positive_int,
    precision_name,
)
from openfold.cli.flags.search import add_search_arguments, search_options_from
from openfold.data.sources import TemplateSource
from openfold.errors import InputError

if TYPE_CHECKING:
    from openfold.inference.job import PredictionJob

logger = logging.getLogger(__name__)

_POSITIONALS_OF_2021 = ("uniref90", "mgnify", "pdb70", "templates", "uniclust30")


def _paths(text: str) -> list[Path]:
    if Path(text).exists():  # A comma may be part of the name.
        return [Path(text)]
    return [Path(part.strip()).expanduser() for part in text.split(",") if part.strip()]


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument("fasta", type=Path, help="a FASTA file, or a folder of them")
    group.add_argument(
        "template_mmcif_dir",
        nargs="*",
        default=[],
        help="optional: the folder of structures that template hits name, or one PDB or mmCIF "
        "file to use as the template",
    )
    group.add_argument(
        "--weights",
        "--jax_param_path",
        "--openfold_checkpoint_path",
        "--param_path",
        type=_paths,
        action="extend",
        metavar="PATH",
        help="weights in any layout; separate several by commas to rank them (default: the "
        "downloaded parameters of --config_preset)",
    )
    group.add_argument(
        "--trust_pickle",
        action="store_true",
        help="unpickle the weights in full, which runs any code in them",
    )
    add_partial_weights_argument(group)
    group.add_argument(
        "--use_precomputed_alignments",
        type=Path,
        metavar="DIR",
        help="holds a folder of alignments for each chain's name; nothing is searched",
    )


def _add_templates(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("templates")
    group.add_argument(
        "--use_custom_template",
        action="store_true",
        help="use every structure in the template folder, without hits or a date filter",
    )
    group.add_argument(
        "--max_template_date", type=iso_date, metavar="YYYY-MM-DD", help="default: no limit"
    )
    group.add_argument("--obsolete_pdbs_path", type=Path, metavar="FILE", help="obsolete.dat")
    group.add_argument(
        "--release_dates_path", type=Path, metavar="FILE", help="the templates' mmcif_cache.json"
    )


def _add_running(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--model_device",
        default="auto",
        metavar="DEVICE",
        help="cpu, cuda:0... (default: a GPU if there is one)",
    )
    group.add_argument(
        "--sample_shards",
        type=positive_int,
        metavar="K",
        help="spread each target over K devices of this machine, from --model_device on",
    )
    group.add_argument("--precision", type=precision_name, help="32 (the default), bf16 or 16")
    group.add_argument(
        "--memory_budget",
        type=byte_size,
        metavar="SIZE",
        help="such as 11GB; tiles are sized to fit (default: the device's free memory)",
    )
    group.add_argument(
        "--data_random_seed",
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the first seed of MSA sampling (default: 0)",
    )
    group.add_argument(
        "--num_seeds",
        type=positive_int,
        default=1,
        metavar="N",
        help="predict with this many consecutive seeds and rank the results",
    )
    group.add_argument("--num_recycles", type=int, metavar="N", help="default: the preset's")
    group.add_argument(
        "--recycle_early_stop_tolerance",
        type=float,
        metavar="Å",
        help="stop recycling once Cα distances move less than this; negative: never",
    )
    group.add_argument(
        "--multimer_ri_gap",
        type=positive_int,
        metavar="N",
        help="the residue index gap between chains, for monomer weights (default: 200)",
    )
    group.add_argument(
        "--long_sequence_inference", action="store_true", help="start with small tiles"
    )


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("outputs")
    group.add_argument(
        "--output_dir", type=Path, default=Path(), metavar="DIR", help="default: the current folder"
    )
    group.add_argument("--output_postfix", metavar="TEXT", help="added to every file's name")
    for flag, text in (
        ("--skip_relaxation", "do not relax with Amber"),
        ("--cif_output", "write ModelCIF instead of PDB"),
        ("--save_outputs", "also pickle every output of the network"),
        ("--subtract_plddt", "put 100 - pLDDT in the B-factor column"),
    ):
        group.add_argument(flag, action="store_true", help=text)


def _add_upstream_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model_name", dest="config_preset", help=argparse.SUPPRESS)
    parser.add_argument("--preset", choices=("full_dbs", "reduced_dbs"), help=argparse.SUPPRESS)
    for flag in ("--use_deepspeed_evoformer_attention", "--trace_model", "--use_single_seq_mode"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FASTA [TEMPLATES] --weights PATH [options]"
    _add_inputs(parser)
    _add_outputs(parser)
    _add_running(parser)
    _add_templates(parser)
    add_config_arguments(parser, default_preset=None)
    add_search_arguments(parser)
    _add_upstream_flags(parser)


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
        logger.warning("--trace_model has no effect; --set globals.compile=true compiles.")


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    flags = {
        "globals.precision": args.precision,
        "data.common.max_recycling_iters": args.num_recycles,
        "model.recycle_early_stop_tolerance": args.recycle_early_stop_tolerance,
        "globals.offload_inference": args.long_sequence_inference or None,
        "globals.use_deepspeed_evo_attention": args.use_deepspeed_evoformer_attention or None,
    }
    return overrides_from(args) | {key: value for key, value in flags.items() if value is not None}


def job_from(args: argparse.Namespace) -> "PredictionJob":
    from openfold.inference.outputs import OutputOptions
    from openfold.inference.plan import plan_prediction

    template_path = _take_positionals(args)
    _answer_upstream_flags(args)
    filters = args.max_template_date, args.obsolete_pdbs_path, args.release_dates_path
    return plan_prediction(
        args.weights or (),
        OutputOptions(
            args.output_dir,
            args.output_postfix,
            args.cif_output,
            not args.skip_relaxation,
            args.save_outputs,
            args.subtract_plddt,
        ),
        preset=args.config_preset,
        settings=_overrides(args),
        seeds=range(args.data_random_seed, args.data_random_seed + args.num_seeds),
        alignment_dir=args.use_precomputed_alignments,
        search=search_options_from(args),
        templates=TemplateSource(template_path, *filters, args.use_custom_template),
        device=args.model_device,
        memory_budget=args.memory_budget,
        sample_shards=getattr(args, "sample_shards", None) or 1,
        trust_pickle=args.trust_pickle,
        partial_weights=getattr(args, "partial_weights", False),
        **({} if args.multimer_ri_gap is None else {"chain_gap": args.multimer_ri_gap}),
    )


def run(args: argparse.Namespace) -> int:
    from openfold.data.targets import check_readable

    if not args.fasta.exists():
        raise InputError(f"{args.fasta}: no such FASTA file or folder")
    check_readable(args.fasta)
    from openfold.inference.plan import predict_fasta

    total, failures = predict_fasta(job_from(args), args.fasta)
    if failures:
        lines = [f"error: {len(failures)} of {total} targets failed:"]
        lines += [f"  {name}: {cause}" for name, cause in failures.items()]
        print(*lines, sep="\n", file=sys.stderr)
    return 1 if failures else 0
