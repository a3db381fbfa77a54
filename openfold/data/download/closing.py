"""What a download says at its end: what failed, and the commands that come next."""

import shlex
import shutil
import sys
from pathlib import Path

from openfold.data.download.archives import search_arguments
from openfold.data.download.layout import Layout

_FAILURES_SHOWN = 10


def describe_failures(failures: list[str]) -> str:
    lines = failures[:_FAILURES_SHOWN]
    if len(failures) > len(lines):
        lines.append(f"and {len(failures) - len(lines)} more")
    return "\n  ".join(["The download is incomplete:", *lines]) + (
        "\nThe same command resumes it. --mirror names another server, and --parts leaves one out."
    )


def print_next_steps(root: Path, is_complete: bool = True) -> None:
    """Only what is whole gets a command, so these hold after a failure too."""
    if is_complete:
        print(f"\nEverything is in {root}.")
    beside_python = Path(sys.executable).with_name("openfold")
    on_path = shutil.which("openfold") == str(beside_python)
    program = "openfold" if on_path or not beside_python.exists() else str(beside_python)
    if flags := search_arguments(root):
        print("\nTo align your own sequences:")
        print(_shell_command([program, "align", "sequences.fasta", "my_alignments", *flags]))
    if arguments := Layout(root).training_arguments():
        if not is_complete:
            print("\nThe training set is whole, although other files are missing (see the error).")
        print("\nTo train:")
        print(_shell_command([program, "train", *arguments]), flush=True)


def _shell_command(words: list[str]) -> str:
    """One flag to a line."""
    breaks = (("\\\n    " if word.startswith("--") else "") + shlex.quote(word) for word in words)
    return "  " + " ".join(breaks)
