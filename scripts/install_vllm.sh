#!/usr/bin/env bash
# Installs official vLLM, without its GPU kernels, beside the torch that PYTHON already has.
# Usage: scripts/install_vllm.sh PYTHON [VERSION]
set -euo pipefail
python=$(command -v "${1:?Give the python to install into.}")
version=${2:-0.27.1}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# No dependency may replace torch: on a Gaudi it is Habana's.
"$python" -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' >"$work/torch"
install() { "$python" -m pip install --quiet --constraint "$work/torch" "$@"; }

install "setuptools>=77.0.3,<81" setuptools-scm setuptools-rust wheel packaging jinja2 numpy
# With cargo off the PATH the optional Rust front end is not built. The override keeps "+empty" out
# of the version, which pip would take for a mismatch.
PATH="$(dirname "$python"):/usr/bin:/bin" VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    "$python" -m pip wheel --quiet --no-build-isolation --no-deps --no-binary vllm \
    --wheel-dir "$work" "vllm==$version"
# vLLM sets no upper bound itself. From 5.15, transformers describes Gemma 4's layers in a way that
# vLLM 0.26 and 0.27 cannot read.
install "$work"/vllm-*.whl "transformers<5.15"
