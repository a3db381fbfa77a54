#!/usr/bin/env bash
# Set up .venv, then train the tiny model on the bundled example. Arguments go to the training.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/scripts/setup_env.sh"
unset PYTHONHOME PYTHONPATH
export PATH="$root/.venv/bin:$PATH"
exec python "$root/train_openfold.py" --example "$@"
