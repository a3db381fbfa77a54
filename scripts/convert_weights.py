"""Convert weights between safetensors, .pt and .npz. The same as `openfold convert`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("convert"))
