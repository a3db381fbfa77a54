"""The data flags of `train_openfold.py`, shared by every command that reads a data set."""

from __future__ import annotations

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from openfold.cli.flags.common import add_config_arguments, boolean, iso_date, positive_int
from openfold.data.loading.workers import available_cores
from openfold.data.sources import DataSource, DataSources, Kind, default_cache_dir
from openfold.errors import InputError

logger = logging.getLogger(__name__)

# Spellings, the current one first, and help.
_PATH_FLAGS = {
    "--val_data_dir": "structures of the validation set",
    "--val_alignment_dir": "alignments of the validation set, or 'none'",
    "--val_filter_path": "chains or entries to validate on; its folders default to training's",
    "--distillation_data_dir": "predicted structures, with pLDDT as B-factors",
    "--distillation_alignment_dir": "alignments of the predicted structures",
    "--train_filter_path": "chains or entries to keep, one per line",
    "--distillation_filter_path": "the same for the distillation set",
    "--train_chain_data_cache_path --train_prot_data_cache_path": (
        "chain_data_cache.json; saves reading every structure at the start"
    ),
    "--distillation_chain_data_cache_path --distillation_prot_data_cache_path": (
        "the same for the distillation set"
    ),
    "--train_mmcif_data_cache_path": "mmcif_cache.json; serves in place of the chain cache",
    "--val_mmcif_data_cache_path": "the same for the validation set",
    "--alignment_index_path": "index of an alignment database, whose .db files are in the folder",
    "--distillation_alignment_index_path": "the same for the distillation set",
    "--distillation_structure_index_path --_distillation_structure_index_path": (
        "index of packed distillation structures"
    ),
    "--cluster_file": "sequence clusters, one per line, by chain or by entity",
    "--duplicate_chains_path": "duplicate_pdb_chains.txt: chains that share one alignment",
    "--train_mapping_path": None,
    "--distillation_mapping_path": None,
}
_UNUSED_FLAGS = {
    "kalign_binary_path": "templates are realigned in process",
    "use_small_bfd": "every alignment in a chain's folder is read",
}


def add_data_tool_arguments(parser: argparse.ArgumentParser, title: str) -> argparse._ArgumentGroup:
    """Training's data arguments, without its output folder. Returns a group for a tool's own."""
    parser.add_argument("train_data_dir", type=Path, help="mmCIF or PDB files")
    parser.add_argument(
        "train_alignment_dir", type=Path, help="a folder of alignments per chain, or 'none'"
    )
    parser.add_argument("template_mmcif_dir", type=Path, nargs="?", help="template structures")
    parser.add_argument(
        "max_template_date", type=iso_date, nargs="?", help="latest template release, YYYY-MM-DD"
    )
    group = parser.add_argument_group(title)
    add_workers_argument(group)
    add_data_arguments(parser)
    add_config_arguments(parser, "initial_training")
    return group


def add_workers_argument(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--workers",
        type=positive_int,
        default=available_cores(),
        metavar="N",
        help="processes (default: the cores available)",
    )


def add_shared_data_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `source_from` reads: template tables and the feature cache."""
    group = parser.add_argument_group("templates and feature cache")
    group.add_argument("--obsolete_pdbs_file_path", type=Path, metavar="PATH", help="obsolete.dat")
    group.add_argument(
        "--template_release_dates_cache_path",
        type=Path,
        metavar="PATH",
        help="mmcif_cache.json of the templates; saves opening those that are too new",
    )
    add_cache_argument(group)


def add_cache_argument(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--feature_cache_dir",
        metavar="DIR",
        help="where parsed files are kept, or 'none' (default: ~/.cache/openfold/features)",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Every optional data flag."""
    group = parser.add_argument_group("data sets")
    for spellings, text in _PATH_FLAGS.items():
        group.add_argument(
            *spellings.split(), type=Path, metavar="PATH", help=text or argparse.SUPPRESS
        )
    group.add_argument("--kalign_binary_path", help=argparse.SUPPRESS)
    group.add_argument("--use_small_bfd", type=boolean, help=argparse.SUPPRESS)
    group.add_argument("--use_single_seq_mode", help=argparse.SUPPRESS)
    add_shared_data_arguments(parser)


def cache_dir_from(args: argparse.Namespace) -> Path | None:
    return _unless_none(args.feature_cache_dir or default_cache_dir())


def source_from(
    args: argparse.Namespace,
    kind: Kind,
    structures: Path,
    alignments: Path | str | None,
    **paths: Path | None,
) -> DataSource:
    """One set, with the templates and cache that `args` names. `alignments` may be None or `none`.

    `args` has `template_mmcif_dir`, `max_template_date` and the shared flags.
    """
    if _unless_none(alignments) is None:
        for path in filter(None, map(paths.get, ("alignment_index_path", "duplicates_path"))):
            raise InputError(f"{path} is about alignments, but the {kind} set's are none.")
        if _unless_none(args.template_mmcif_dir):
            logger.warning("The %s set gets no templates: their hits come with alignments.", kind)
    return DataSource(
        kind,
        structures,
        _unless_none(alignments),
        template_dir=_unless_none(args.template_mmcif_dir),
        max_template_date=args.max_template_date,
        obsolete_path=args.obsolete_pdbs_file_path,
        release_dates_path=args.template_release_dates_cache_path,
        cache_dir=cache_dir_from(args),
        **paths,
    )


def sources_from(args: argparse.Namespace) -> DataSources:
    """The sets named by the positionals of `train_openfold.py` and by `add_data_arguments`."""
    _check_legacy_flags(args)
    train = source_from(
        args,
        "train",
        args.train_data_dir,
        args.train_alignment_dir,
        chain_cache_path=args.train_chain_data_cache_path,
        mmcif_cache_path=args.train_mmcif_data_cache_path,
        alignment_index_path=args.alignment_index_path,
        filter_path=_filter_path(args, "train"),
        cluster_path=args.cluster_file,
        duplicates_path=args.duplicate_chains_path,
    )
    validation = _validation_source(args, train)
    if validation and not train.filter_path and _share_structures(train, validation):
        train = replace(train, held_out_path=validation.filter_path)
    distillation = _optional_source(
        args,
        "distillation",
        "distillation",
        chain_cache_path=args.distillation_chain_data_cache_path,
        alignment_index_path=args.distillation_alignment_index_path,
        structure_index_path=args.distillation_structure_index_path,
        filter_path=_filter_path(args, "distillation"),
    )
    return DataSources(train, validation, distillation)


def _unless_none(folder: Path | str | None) -> Path | None:
    return None if folder is None or str(folder).lower() == "none" else Path(folder)


def _validation_source(args: argparse.Namespace, train: DataSource) -> DataSource | None:
    """A list can pick it from the training folders, whose index and cache files then serve too."""
    paths = {"mmcif_cache_path": args.val_mmcif_data_cache_path}
    listed = getattr(args, "val_filter_path", None)
    if not listed and not (args.val_data_dir and train.alignment_dir is None):
        return _optional_source(args, "validation", "val", **paths)
    structures = args.val_data_dir or train.structure_dir
    alignments = args.val_alignment_dir or train.alignment_dir
    if structures == train.structure_dir and not args.val_mmcif_data_cache_path:
        paths["mmcif_cache_path"] = train.mmcif_cache_path
        paths["chain_cache_path"] = train.chain_cache_path
    if alignments == train.alignment_dir:
        paths["alignment_index_path"] = train.alignment_index_path
        paths["duplicates_path"] = train.duplicates_path
    return source_from(args, "validation", structures, alignments, filter_path=listed, **paths)


def _share_structures(first: DataSource, second: DataSource) -> bool:
    return first.structure_dir.resolve() == second.structure_dir.resolve()


def _optional_source(
    args: argparse.Namespace, kind: Kind, prefix: str, **paths: Path | None
) -> DataSource | None:
    structures = getattr(args, f"{prefix}_data_dir")
    alignments = getattr(args, f"{prefix}_alignment_dir")
    if structures and alignments:
        return source_from(args, kind, structures, alignments, **paths)
    if structures or alignments or any(paths.values()):
        raise InputError(
            f"The {kind} set needs both --{prefix}_data_dir and --{prefix}_alignment_dir."
        )
    return None


def _filter_path(args: argparse.Namespace, prefix: str) -> Path | None:
    """The mapping files of early versions list the names to keep, as a filter does."""
    listed, mapped = (getattr(args, f"{prefix}_{flag}_path") for flag in ("filter", "mapping"))
    if listed and mapped:
        raise InputError(f"Give --{prefix}_filter_path or --{prefix}_mapping_path, not both.")
    return listed or mapped


def _check_legacy_flags(args: argparse.Namespace) -> None:
    if str(args.use_single_seq_mode).lower() not in ("none", "false", "f", "no", "n", "0"):
        raise InputError(
            "--use_single_seq_mode is not supported: the network takes MSAs, not language-model "
            "embeddings. An alignment that holds only the query trains without an MSA."
        )
    for flag, reason in _UNUSED_FLAGS.items():
        if getattr(args, flag) is not None:
            logger.warning("--%s has no effect: %s.", flag, reason)
