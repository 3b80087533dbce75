#!/usr/bin/env bash
# Makes or refreshes .venv. PYTHON names the interpreter.
# With "images" it also installs what images need, and with "dev" the test tools as well.
set -euo pipefail
cd "$(dirname "$0")/.."
exec >&2 # The standard output belongs to the command that comes next.

base=${PYTHON:-python3}
python=.venv/bin/python
extras=${1:-plots,redis}
log=.venv/setup.log
export PIP_DISABLE_PIP_VERSION_CHECK=1
# Python compiles a module when it is first imported, and most never are. To pip, 0 here means skip.
export PIP_COMPILE=0

# Succeeds if the step named $1 was done with the same content of the files that follow.
is_current() { [[ -f .venv/$1.stamp && $(<".venv/$1.stamp") == "$(cat "${@:2}" | cksum)" ]]; }
mark_current() { cat "${@:2}" | cksum >".venv/$1.stamp"; }

has_habana() { "$base" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("habana_frameworks"))'; }

say() { printf '%4d s  %s\n' "$SECONDS" "$1"; }

# Says $1 and runs the rest. Its output goes to the log, whose end is shown if it fails.
step() {
    say "$1"
    if ! "${@:2}" >>"$log" 2>&1; then
        tail -n 30 "$log"
        echo "That step failed. All of its output is in $PWD/$log."
        exit 1
    fi
}

# Compiles these builds of the C++ library side by side. setup.py passes over those that are current.
compile() {
    printf '%s\n' "$@" | xargs -P "$(nproc)" -I{} env HPU_ATTN_CPU_BUILD={} $python setup.py build_ext --inplace
}

# Imports a module on an idle core, so that the first command finds it compiled. It may fail.
prepare() { env -u PYTHONDONTWRITEBYTECODE nice $python -c "import $1" >/dev/null 2>&1 & }

mkdir -p .venv
if ! is_current tools scripts/setup.sh; then
    [[ -x $python ]] || step "Making .venv" "$base" -m venv .venv
    step "Installing the build tools" $python -m pip install --upgrade pip "setuptools>=77.0.3,<81"
    mark_current tools scripts/setup.sh
fi

# The tests try every build that this CPU runs. Anything else needs only the one that it will use.
read -ra builds < <($python hpu_attn/native/builds.py)
if [[ $extras != dev ]]; then
    asked=${HPU_ATTN_CPU_BUILD:-auto}
    [[ " ${builds[*]} " == *" $asked "* ]] && builds=("$asked") || builds=("${builds[0]}")
fi
needed=()
for build in "${builds[@]}"; do
    built=$(compgen -G "hpu_attn/native/csrc/$build.*.so" | head -n 1) || true
    if [[ -z $built || -n $(find setup.py hpu_attn/native/{builds.py,csrc/*.{h,cpp}} -newer "$built") ]]; then
        needed+=("$build")
    fi
done
compiler=
if ((${#needed[@]})) && command -v "${CXX:-c++}" >/dev/null; then
    say "Compiling the CPU's kernel in the background: ${needed[*]}"
    compile "${needed[@]}" >>"$log" 2>&1 &
    compiler=$!
fi

# Images need a torchvision that was built for the installed torch. Habana's images have one.
if [[ $extras == dev || $extras == images ]] && ! is_current torchvision scripts/setup.sh && ! has_habana; then
    step "Installing torch and torchvision" $python -m pip install torch==2.14.1 torchvision==0.29.1
    mark_current torchvision scripts/setup.sh
fi

if ! is_current vllm scripts/install_vllm.sh; then
    if has_habana; then
        # Habana's torch cannot be had from PyPI, so .venv sees the host's packages after its own.
        # --system-site-packages would miss them where the host's Python is itself a venv.
        packages=$($python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        "$base" -c 'import site; print(f"import site; [*map(site.addsitedir, {site.getsitepackages()})]")' \
            >"$packages/habana.pth"
    elif ! $python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
        step "Installing torch" $python -m pip install torch==2.13.0
    fi
    prepare torch._inductor.lowering
    step "Building and installing vLLM" scripts/install_vllm.sh $python
    prepare vllm.entrypoints.llm
    mark_current vllm scripts/install_vllm.sh
fi

if [[ -n $compiler ]]; then
    step "Finishing the CPU's kernel" wait "$compiler"
fi

if ! is_current "$extras" pyproject.toml setup.py; then
    step "Installing hpu_attn[$extras]" $python -m pip install --no-build-isolation --editable ".[$extras]" \
        --constraint <($python -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))')
    mark_current "$extras" pyproject.toml setup.py
    say "The environment is ready"
fi
