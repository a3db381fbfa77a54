#!/usr/bin/env python3
"""Measure speed and memory. The same as `openfold benchmark`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("benchmark"))
