#!/usr/bin/env python3
"""Say how much memory a run needs. The same as `openfold plan`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("plan"))
