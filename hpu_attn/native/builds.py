"""The builds of the C++ library. `setup.py` reads this file too, so it imports nothing of ours."""

import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Build(NamedTuple):
    compiler_flags: list[str]
    cpu_flags: set[str]  # as Linux names them


_AVX2 = Build(["-mavx2", "-mfma", "-mf16c"], {"avx2", "fma", "f16c"})
_AVX512 = Build(
    [*_AVX2.compiler_flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    _AVX2.cpu_flags | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
)
_X86_BUILDS = {
    "amx": Build(
        [*_AVX512.compiler_flags, "-mamx-tile", "-mamx-bf16"],
        _AVX512.cpu_flags | {"amx_tile", "amx_bf16"},
    ),
    "avx512_bf16": Build(
        [*_AVX512.compiler_flags, "-mavx512bf16"], _AVX512.cpu_flags | {"avx512_bf16"}
    ),
    "avx512": _AVX512,
    "avx2": _AVX2,
}
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

# Those for this architecture, the fastest first.
BUILDS = (_X86_BUILDS if _IS_X86 else {}) | {"baseline": Build([], set())}


@cache
def builds_for_this_cpu() -> tuple[str, ...]:
    """Name the builds whose instructions this CPU has, the fastest first."""
    flags = _cpu_flags()
    return tuple(name for name, build in BUILDS.items() if build.cpu_flags <= flags)


def _cpu_flags() -> set[str]:
    if platform.system() != "Linux":
        return set()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return set(next((line.split() for line in lines if line.startswith("flags")), []))


if __name__ == "__main__":  # for scripts/setup.sh
    print(*builds_for_this_cpu())
