#!/usr/bin/env bash
# Sets up .venv and runs every check. Arguments go to pytest.
# With "--device hpu" it runs only the kernel and graph tests, on the card.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

if [[ " $* " =~ " --device"[\ =] ]]; then
    exec pytest tests/kernels tests/cache tests/warmup "$@"
fi

ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
