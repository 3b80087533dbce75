#!/usr/bin/env bash
# Runs the engine's tests on any version of vLLM, in an environment of its own, without a card.
# Usage: scripts/test_vllm.sh VERSION [ARGUMENTS OF PYTEST]
# A path among the arguments replaces the default tests. PYTHON names the interpreter, TORCH the
# version of torch, and VENV the folder of the environment.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # Or each process that a test starts would compile the same modules.

if [[ ! ${1:-} =~ ^[0-9]+\.[0-9]+\.[0-9]+[a-z0-9.]*$ ]]; then
    echo "Give a version of vLLM first, such as 0.36.0, not '${1:-}'." >&2
    exit 2
fi
vllm=$1
shift
case $vllm in
0.26.*) torch=${TORCH:-2.11.0} ;; # as in Gaudi software 1.24.1
*) torch=${TORCH:-2.14.1} ;; # as in scripts/setup.sh, for torchvision
esac
venv=${VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/hpu_attn/torch-$torch-vllm-$vllm}
python=$venv/bin/python

# Succeeds if the step named $1 was last done with the inputs whose checksum is $2.
is_current() { [[ -f $venv/$1.stamp && $(<"$venv/$1.stamp") == "$2" ]]; }

inputs="$torch $vllm $(cksum <scripts/install_vllm.sh)"
if ! is_current vllm "$inputs"; then
    echo "Setting up $venv. It takes several minutes and up to 6 GB." >&2
    [[ -x $python ]] || "${PYTHON:-python3}" -m venv "$venv"
    "$python" -m pip install --quiet "torch==$torch"
    scripts/install_vllm.sh "$python" "$vllm"
    echo "$inputs" >"$venv/vllm.stamp"
fi

# The install is editable, so it belongs to one checkout at a time.
inputs="$PWD $(cat pyproject.toml setup.py hpu_attn/native/csrc/*.{h,cpp} | cksum)"
if ! is_current project "$inputs"; then
    "$python" -m pip install --quiet --no-build-isolation --editable ".[dev]" \
        --constraint <(echo "torch==$torch")
    echo "$inputs" >"$venv/project.stamp"
fi

# The KV pool's tests need a server, which scripts/test.sh may have put into .venv.
export PATH="$venv/bin:$PATH:$PWD/.venv/redis/bin"
export HPU_ATTN_TRY_VLLM=$vllm # The plugin then accepts it, even if it is not yet tested.
"$python" -c 'from importlib.metadata import version as v; print("torch", v("torch"), "vLLM", v("vllm"))'
folders="tests/engine tests/vllm_plugin tests/scripts tests/tools/on_vllm tests/device tests/comm"
exec "$python" -m pytest -o testpaths="$folders" "$@"
