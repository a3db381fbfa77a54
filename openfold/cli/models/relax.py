"""`openfold relax`: restrained Amber relaxation of structure files."""

import argparse
from pathlib import Path

from ml_collections import ConfigDict

from openfold.config import model_config
from openfold.errors import InputError
from openfold.settings.overrides import apply_overrides, parse_assignment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("structures", type=Path, nargs="+", metavar="FILE", help="PDB or mmCIF")
    group = parser.add_argument_group("relaxation")
    group.add_argument(
        "--output_dir",
        type=Path,
        metavar="DIR",
        help="where to write NAME_relaxed.pdb or .cif (default: beside each file)",
    )
    group.add_argument(
        "--platform",
        choices=["CUDA", "HIP", "OpenCL", "CPU"],
        help="the OpenMM platform to try before the CPU (default: any GPU that OpenMM finds)",
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a relax setting, such as relax.max_iterations=2000; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    from openfold.inference.relax.amber import INSTALL_HINT, relaxation_available
    from openfold.inference.relax.job import relax_files

    if not relaxation_available():
        raise InputError(INSTALL_HINT)
    return int(
        relax_files(args.structures, args.output_dir, _settings(args.set), args.platform) > 0
    )


def _settings(assignments: list[str]) -> ConfigDict:
    overrides = dict(map(parse_assignment, assignments))
    for key in overrides:
        if not key.startswith("relax."):
            raise InputError(f"--set {key}: only the relax.* settings act on relaxation")
    return apply_overrides(model_config("model_1"), overrides).relax
