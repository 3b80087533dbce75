#!/usr/bin/env bash
# Installs the last commit from a wheel, an sdist and a git URL, each into a new environment outside
# the checkout, and runs `doctor`, `generate` and a program that follows the manual from each.
# Usage: scripts/check_install.sh [PYTHON]
# The environments borrow torch, vLLM and the build tools from PYTHON, by default that of .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath --no-symlinks "$(command -v "${1:-$root/.venv/bin/python}")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

# Links to every package of PYTHON's but this project, which pip and vLLM would otherwise find there.
mkdir borrowed
find "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    -mindepth 1 -maxdepth 1 ! -iname '*hpu_attn*' ! -name __pycache__ -exec ln -s -t borrowed {} +

git clone --quiet "$root" source
"$python" -m build --no-isolation --outdir dist source >build.log 2>&1 || { cat build.log && exit 1; }

check() {
    local name=$1 source=$2
    "$python" -m venv --without-pip "$name"
    echo "$work/borrowed" >"$(echo "$name"/lib/*/site-packages)/borrowed.pth"
    # With no index, a dependency that is not there already fails instead of being fetched.
    "$name/bin/python" -m pip install --quiet --no-index --no-build-isolation --no-cache-dir "$source"
    "$name/bin/hpu-attn" doctor --device cpu >doctor.log || { cat doctor.log && exit 1; }
    "$name/bin/hpu-attn" generate "The capital of Italy is Rome. The capital of France is" \
        --model openai-community/gpt2 --max-tokens 1 --device cpu --json >result.json
    "$name/bin/python" - "$name" <<'PYTHON'
import json, sys
import hpu_attn

result = json.load(open("result.json"))
found = result["outputs"][0]["text"], result["kernel"]
assert hpu_attn.__file__.startswith(sys.prefix), hpu_attn.__file__
assert found == (" Paris", "fused"), found
print(f"{sys.argv[1]}: doctor passes, and generate gives{found[0]} with the fused kernel")
PYTHON
    "$name/bin/python" source/tests/promises/manual_program.py openai-community/gpt2
}

check wheel dist/*.whl
check sdist dist/*.tar.gz
check git "git+file://$work/source"
