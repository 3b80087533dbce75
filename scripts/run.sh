#!/usr/bin/env bash
# Runs `hpu-attn` with these arguments, setting up .venv first if need be.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE # The setup leaves it to Python to compile the modules that are used.
"$root/scripts/setup.sh"
exec "$root/.venv/bin/hpu-attn" "$@"
