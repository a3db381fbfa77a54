"""Turn FASTA or structure files into alignment folders. The same as `openfold align`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("align"))
