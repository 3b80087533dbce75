#!/usr/bin/env bash
# Sets up .venv and runs every check. Arguments go to pytest.
# With none it leaves out the tests of tests/wide.py, and with "all" first it runs those too.
# With "quick" first, it leaves out the slow tests as well.
# With "--device hpu" it runs only the kernel and graph tests, on the card.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # Or each process that a test starts would compile the same modules.
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"

if [[ " $* " =~ " --device"[\ =] ]]; then
    exec pytest tests/attention/{kernels,cache,test_graphs.py} tests/device/graphs "$@"
fi

# The KV pool's tests start a real server on the loopback address.
export PATH="$PATH:$PWD/.venv/redis/bin"
has_redis() { command -v redis-server >/dev/null || command -v valkey-server >/dev/null; }
as_root() { if ((EUID == 0)); then "$@"; else sudo --non-interactive "$@"; fi; }
if ! has_redis && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.venv/redis" \
        --override-channels --channel conda-forge valkey-server ||
        echo "micromamba could not install valkey-server." >&2
fi
if ! has_redis && command -v apt-get >/dev/null; then
    as_root apt-get update --quiet &&
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes redis-server ||
        echo "apt-get could not install redis-server." >&2
fi
if ! has_redis; then
    echo "The tests need redis-server or valkey-server on the PATH. Install one and rerun." >&2
    exit 1
fi

ruff check .
ruff format --check .
lint-imports
case ${1:-} in
"") set -- -m "not wide" ;;
all) shift ;;
quick) set -- -m "not slow and not wide" "${@:2}" ;;
esac
# mypy uses one core, so it runs beside the tests, and its verdict comes after theirs.
types=$(mktemp)
trap 'rm -f "$types"' EXIT
mypy >"$types" 2>&1 &
status=0
# The tests of a file share their engines, so a file stays in one process. Three processes keep two
# cores busy while a test waits for a server.
OMP_NUM_THREADS=1 pytest -n 3 --dist loadfile --no-loadscope-reorder "$@" || status=$?
wait $! || status=$?
cat "$types"
exit $status
