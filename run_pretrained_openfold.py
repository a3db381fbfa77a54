"""Predict structures from FASTA files. The same as `openfold predict`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("predict"))
