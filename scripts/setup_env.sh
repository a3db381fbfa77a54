#!/usr/bin/env bash
# Make .venv in the repository and install the pinned packages, unless that is already done.
#   bash scripts/setup_env.sh          what training and prediction need
#   bash scripts/setup_env.sh dev      also the extras, and the tools that test and lint
# Set PYTHON to choose the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Packages of another environment would count as installed here.
unset PYTHONHOME PYTHONPATH

fail() { echo "error: $*" >&2; exit 1; }

case "${1:-}" in
    "") requirements="requirements.txt" ;;
    dev) requirements="requirements-dev.txt" ;;
    *) fail "usage: bash scripts/setup_env.sh [dev]" ;;
esac

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

find_python() {
    local candidates=(python3 python python3.13 python3.12 python3.11) candidate
    [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if is_recent "$candidate"; then echo "$candidate"; return; fi
    done
    fail "Python 3.11 or newer is needed (tried: ${candidates[*]}). Set PYTHON to its path."
}

stamp=".venv/installed-$requirements"
wanted="$(pwd -P) $(cat requirements*.txt setup.py | cksum)"
if is_recent .venv/bin/python && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
    exit 0
fi

if ! is_recent .venv/bin/python || [ ! -e .venv/bin/pip ]; then
    python=$(find_python)
    echo "Creating .venv with $("$python" --version)" >&2
    "$python" -m venv --clear .venv ||
        fail "cannot create .venv. On Debian and Ubuntu: apt install python3-venv"
fi

echo "Installing $requirements into .venv; this takes a few minutes the first time" >&2
install=(.venv/bin/python -m pip install --quiet --disable-pip-version-check --use-pep517)
# DeepSpeed comes as source. Built in isolation and without its operators, it needs no compiler.
DS_BUILD_OPS=0 "${install[@]}" -r "$requirements" >&2
"${install[@]}" --no-deps --no-build-isolation -e . >&2
echo "$wanted" > "$stamp"
echo "$wanted" > .venv/installed-requirements.txt
