#!/usr/bin/env bash
# Runs `hpu-attn` with these arguments, setting up .venv first if need be.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/hpu-attn" "$@"
