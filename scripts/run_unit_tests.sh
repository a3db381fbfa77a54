#!/usr/bin/env bash
# Set up .venv, then run the tests on the available cores. Arguments go to pytest:
#   bash scripts/run_unit_tests.sh -m "not slow"
#   bash scripts/run_unit_tests.sh -n 0 tests/model
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash scripts/setup_env.sh dev
unset PYTHONHOME PYTHONPATH
export PATH="$PWD/.venv/bin:$PATH"

# The cores that this job may use, not those of the whole node. Each worker loads PyTorch and
# some start ranks of their own, so more than 8 would mostly cost memory.
workers=$(python -c '
import os
cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
print(min(cores or 1, 8))')
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
exec python -m pytest -n "$workers" --dist worksteal "$@"
