#!/usr/bin/env bash
# Fetch training data, weights and databases: `openfold download`, also from a fresh clone.
#   bash scripts/download_all_data.sh DIR [--dry-run] [--chains FILE] [--parts NAME...]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Use the active environment if OpenFold is installed there, and else set up .venv.
python=python3
if ! "$python" -P -c 'import openfold.data.download.runner' 2>/dev/null; then
    bash "$root/scripts/setup_env.sh"
    unset PYTHONHOME PYTHONPATH
    python="$root/.venv/bin/python"
fi
exec "$python" -P -m openfold download "$@"
