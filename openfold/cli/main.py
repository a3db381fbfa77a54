"""The `openfold` command. The scripts enter through `run_command`."""

import argparse
import importlib
import io
import os
import select
import sys
from collections.abc import Callable, Sequence

from openfold import __version__
from openfold.errors import InputError, nearest
from openfold.notices import show_notices

COMMAND_GROUPS = {
    "Train and predict": {
        "train": "Train or fine-tune a model; try --example",
        "predict": "Predict structures from FASTA files",
        "evaluate": "Score weights or predicted structures against true ones",
        "compare": "Compare training runs on one page",
        "relax": "Relax a structure with Amber",
        "convert": "Convert weights between formats",
    },
    "Get the data ready": {
        "download": "Fetch training data, weights and databases",
        "split": "Divide structures into training and validation",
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
    return _while_it_is_read(lambda: _run_command(name, argv, prog))


def _while_it_is_read(command: Callable[[], int]) -> int:
    """End quietly, with the status of SIGPIPE, once a reader such as `head` has had enough."""
    try:
        try:
            return command()
        finally:
            _flush()
    except BrokenPipeError:
        if not (unread := _unread_outputs()):
            raise
        for number in unread:  # or Python's own flush at exit would fail again
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
        return 141


def _flush() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError:  # a full disk: Python reports it at exit, with a status that is not 0
        pass


def _unread_outputs() -> list[int]:
    """Those of stdout and stderr that have lost their reader. Any other broken pipe is a fault."""
    outputs = select.poll()
    for number in (1, 2):
        outputs.register(number, select.POLLOUT)
    return [n for n, events in outputs.poll(0) if events & (select.POLLERR | select.POLLHUP)]


def _run_command(name: str, argv: Sequence[str] | None, prog: str | None) -> int:
    from openfold.cli.checks.early import check_arguments

    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, for a locale without Å or α
        sys.stdout.reconfigure(errors="backslashreplace")
    name = name.replace("_", "-")
    package = next(_PACKAGES[title] for title, group in COMMAND_GROUPS.items() if name in group)
    command = importlib.import_module(f"openfold.cli.{package}.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=prog, description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(arguments)
    show_notices()
    try:
        check_arguments(args)
        return command.run(args)
    except (InputError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _unread_outputs():
            raise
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


def _show(text: str) -> int:
    print(text)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name.startswith(("--local-rank=", "--local_rank=")) and arguments:  # a launcher's, for train
        name, arguments = arguments[0], [name, *arguments[1:]]
    if name in ("-h", "--help", "--version"):
        return _while_it_is_read(lambda: _show(__version__ if name == "--version" else _overview()))
    if name.replace("_", "-") not in COMMANDS:
        hint = f"Did you mean {nearest(name, COMMANDS)!r}?"
        print(f"error: unknown command {name!r}. {hint}", file=sys.stderr)
        return 2
    return run_command(name, arguments, prog=f"openfold {name}")
