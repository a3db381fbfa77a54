"""Audit a training set; the same as `openfold check-data`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("check_data"))
