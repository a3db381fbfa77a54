"""Rerun a step that training skipped, and name the module where it stops being finite."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("replay"))
