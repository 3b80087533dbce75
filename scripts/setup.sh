#!/usr/bin/env bash
# Makes or refreshes .venv. PYTHON names the interpreter.
# With "images" it also installs what images need, and with "dev" the test tools as well.
set -euo pipefail
cd "$(dirname "$0")/.."
exec >&2 # The standard output belongs to the command that comes next.

base=${PYTHON:-python3}
python=.venv/bin/python
extras=${1:-plots,redis}

# Succeeds if the step named $1 was done with the same content of the files that follow.
is_current() { [[ -f .venv/$1.stamp && $(<".venv/$1.stamp") == "$(cat "${@:2}" | cksum)" ]]; }
mark_current() { cat "${@:2}" | cksum >".venv/$1.stamp"; }

has_habana() { "$base" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("habana_frameworks"))'; }

if [[ ! -x $python ]]; then
    echo "Setting up .venv. The first time takes a few minutes."
    "$base" -m venv .venv
fi

# Images need a torchvision that was built for the installed torch. Habana's images have one.
if [[ $extras == dev || $extras == images ]] && ! is_current torchvision scripts/setup.sh && ! has_habana; then
    $python -m pip install --quiet torch==2.14.1 torchvision==0.29.1
    mark_current torchvision scripts/setup.sh
fi

if ! is_current vllm scripts/install_vllm.sh; then
    if has_habana; then
        # Habana's torch cannot be had from PyPI, so .venv sees the host's packages after its own.
        # --system-site-packages would miss them where the host's Python is itself a venv.
        packages=$($python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        "$base" -c 'import site; print(f"import site; [*map(site.addsitedir, {site.getsitepackages()})]")' \
            >"$packages/habana.pth"
    elif ! $python -m pip show --quiet torch 2>/dev/null; then
        $python -m pip install --quiet torch==2.13.0
    fi
    scripts/install_vllm.sh $python
    mark_current vllm scripts/install_vllm.sh
fi

sources=(pyproject.toml setup.py hpu_attn/native/csrc/*.{h,cpp})
can_build_now() { ! compgen -G 'hpu_attn/native/csrc/*.so' >/dev/null && command -v c++ >/dev/null; }
if ! is_current "$extras" "${sources[@]}" || can_build_now; then
    $python -m pip install --quiet --no-build-isolation --editable ".[$extras]" \
        --constraint <($python -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))')
    mark_current "$extras" "${sources[@]}"
fi
