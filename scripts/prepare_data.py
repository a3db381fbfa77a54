"""Fill the feature cache ahead of time; the same as `openfold prepare-data`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("prepare_data"))
