"""Score weights or predicted structures against true ones; the same as `openfold evaluate`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("evaluate"))
