"""Train or fine-tune AlphaFold2. Try `python train_openfold.py --example`."""

import sys

from openfold.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("train"))
