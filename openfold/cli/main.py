"""The `openfold` command. The scripts enter through `run_command`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from openfold import __version__
from openfold.errors import InputError, nearest
from openfold.notices import show_notices

COMMAND_GROUPS = {
    "Train and predict": {
        "train": "Train or fine-tune a model; try --example",
        "predict": "Predict structures from FASTA files",
        "evaluate": "Score weights or predicted structures against true ones",
        "relax": "Relax a structure with Amber",
        "convert": "Convert weights between formats",
    },
    "Get the data ready": {
        "download": "Fetch training data, weights and databases",
        "align": "Search for alignments and templates",
        "check-data": "Audit a training set",
        "prepare-data": "Fill the feature cache ahead of time",
    },
    "Check a machine or a run": {
        "doctor": "Test what works on this machine",
        "plan": "Say how much memory a run needs",
        "benchmark": "Measure speed and memory",
        "replay": "Find where a saved batch turns non-finite",
    },
}
_PACKAGES = dict(zip(COMMAND_GROUPS, ("models", "data", "checks"), strict=True))
COMMANDS = {name: text for group in COMMAND_GROUPS.values() for name, text in group.items()}


def run_command(name: str, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run one command and return its exit status. Bad input is explained without a traceback."""
    name = name.replace("_", "-")
    package = next(_PACKAGES[title] for title, group in COMMAND_GROUPS.items() if name in group)
    command = importlib.import_module(f"openfold.cli.{package}.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=prog, description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(arguments)
    show_notices()
    try:
        return command.run(args)
    except (InputError, OSError) as error:
        if os.environ.get("OPENFOLD_TRACEBACK"):
            raise
        named = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"error: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _overview() -> str:
    lines = ["usage: openfold COMMAND [options]", "", "AlphaFold2, trainable, in PyTorch."]
    for title, group in COMMAND_GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<14}{text}" for name, text in group.items())]
    return "\n".join([*lines, "", "`openfold COMMAND --help` lists a command's options."])


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return 0
    if name.replace("_", "-") not in COMMANDS:
        hint = f"Did you mean {nearest(name, COMMANDS)!r}?"
        print(f"error: unknown command {name!r}. {hint}", file=sys.stderr)
        return 2
    return run_command(name, arguments, prog=f"openfold {name}")
