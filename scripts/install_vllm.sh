#!/usr/bin/env bash
# Installs official vLLM, without its GPU kernels, beside the torch that PYTHON already has.
# Usage: scripts/install_vllm.sh PYTHON [VERSION]. docs/serving.md lists the tested versions.
set -euo pipefail
python=$(command -v "${1:?Give the python to install into.}")
version=${2:-0.30.0}
case $version in
# These set no upper bound themselves. The families are checked with 5.14, and before 0.30 vLLM
# cannot read how 5.15 describes Gemma 4's layers.
0.26.* | 0.27.* | 0.30.*) transformers="transformers<5.15" ;;
# vLLM's own range holds: from 5.18 to 5.27 for 0.36.
[0-9]*.[0-9]*.[0-9]*) transformers=transformers ;;
*) echo "Give a version of vLLM in full, such as 0.30.0, not '$version'." >&2 && exit 2 ;;
esac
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
install "$work"/vllm-*.whl "$transformers"

# On torch 2.10 and 2.11 `import vllm` patches a class that Habana's fork lacks, and so would fail.
# That patch serves only vLLM's own compiler.
"$python" - <<'PYTHON'
import re
from importlib.util import find_spec
from pathlib import Path

dynamo = Path(find_spec("torch").origin).parent / "_dynamo/convert_frame.py"
overrides = Path(find_spec("vllm").origin).parent / "env_override.py"
source = overrides.read_text()
if "class GraphCaptureOutput" not in dynamo.read_text() and "import GraphCaptureOutput" in source:
    block = r"^if .*\n((?:    .*\n|\n)*    from \S+ import GraphCaptureOutput\n)"
    source, count = re.subn(block, r"if False:  # This torch lacks the class.\n\1", source, flags=re.M)
    if count != 1:
        raise SystemExit(f"{overrides} imports GraphCaptureOutput, which this torch lacks.")
    overrides.write_text(source)
PYTHON
