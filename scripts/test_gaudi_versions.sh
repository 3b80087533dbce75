#!/usr/bin/env bash
# Runs the engine's tests, without a card, on the torch and vLLM that Gaudi software 1.24.1 has.
# Arguments go to pytest; a path among them replaces the default tests. PYTHON names the
# interpreter, and GAUDI_VERSIONS_VENV the folder of the environment.
set -euo pipefail
cd "$(dirname "$0")/.."

torch=2.11.0
vllm=0.26.0
venv=${GAUDI_VERSIONS_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/hpu_attn/torch-$torch-vllm-$vllm}
python=$venv/bin/python

# Succeeds if the step named $1 was last done with the inputs whose checksum is $2.
is_current() { [[ -f $venv/$1.stamp && $(<"$venv/$1.stamp") == "$2" ]]; }

inputs="$torch $vllm $(cksum <scripts/install_vllm.sh)"
if ! is_current vllm "$inputs"; then
    echo "Setting up $venv. It takes several minutes and about 6 GB." >&2
    [[ -x $python ]] || "${PYTHON:-python3}" -m venv "$venv"
    "$python" -m pip install --quiet "torch==$torch"
    scripts/install_vllm.sh "$python" "$vllm"
    echo "$inputs" >"$venv/vllm.stamp"
fi

# The install is editable, so it belongs to one checkout at a time.
inputs="$PWD $(cat pyproject.toml setup.py hpu_attn/csrc/*.{h,cpp} | cksum)"
if ! is_current project "$inputs"; then
    "$python" -m pip install --quiet --no-build-isolation --editable ".[dev]" \
        --constraint <(echo "torch==$torch")
    echo "$inputs" >"$venv/project.stamp"
fi

# The KV pool's tests need a server, which scripts/test.sh may have put into .venv.
export PATH="$venv/bin:$PATH:$PWD/.venv/redis/bin"
"$python" -c 'from importlib.metadata import version as v; print("torch", v("torch"), "vLLM", v("vllm"))'
exec "$python" -m pytest -o testpaths="tests/engine tests/vllm_plugin tests/device tests/comm" "$@"
