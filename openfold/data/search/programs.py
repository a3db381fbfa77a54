"""Finding and running the external search programs."""

import shutil
import subprocess
from pathlib import Path

from openfold.errors import InputError


class QueryError(InputError):
    """A search failed, perhaps for one of its sequences, so the others are worth another try."""


def find_program(program: str, flag: str, package: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise InputError(
            f"Cannot run '{program}'. Install {package} (for example: apt install {package}), "
            f"or give the program's path with {flag}."
        )
    return path


def run_program(*command: str | int | float | Path) -> None:
    """Run without a shell. A failure is reported with the program's last words."""
    arguments = [str(argument) for argument in command]
    result = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        last_words = "\n".join(result.stdout.strip().splitlines()[-10:])
        raise InputError(
            f"{Path(arguments[0]).name} failed with status {result.returncode}:\n{last_words}"
        )
