"""Builds the fused CPU kernel. Everything else is declared in pyproject.toml."""

import platform
from glob import glob

from setuptools import Extension, find_packages, setup

PACKAGE = "hpu_attn.attention.kernels.csrc"
FOLDER = PACKAGE.replace(".", "/")


def kernel_library(name: str, *flags: str) -> Extension:
    """A plain C library for ctypes: with no torch headers, one build serves every torch."""
    openmp = ["-fopenmp"] if platform.system() == "Linux" else []
    # Python's own flags have -fwrapv, which keeps the compiler from simplifying the loops' indices.
    usual = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv"]
    return Extension(
        f"{PACKAGE}.{name}",
        sources=[f"{FOLDER}/{name}.cpp"],
        depends=[*glob(f"{FOLDER}/*.h"), f"{FOLDER}/baseline.cpp"],
        extra_compile_args=[*usual, *openmp, *flags],
        extra_link_args=openmp,
        optional=True,  # Without a compiler the portable kernel still runs.
    )


libraries = [kernel_library("baseline")]
if platform.machine().lower() in ("x86_64", "amd64"):
    libraries.append(kernel_library("avx2", "-mavx2", "-mfma", "-mf16c"))
    avx512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]
    libraries.append(kernel_library("avx512", *avx512))
    libraries.append(kernel_library("avx512_bf16", *avx512, "-mavx512bf16"))
    libraries.append(kernel_library("amx", *avx512, "-mamx-tile", "-mamx-bf16"))

setup(
    packages=[*find_packages(include=["hpu_attn*"]), "hpu_attn.configs"],
    package_dir={"hpu_attn.configs": "configs"},
    package_data={
        "hpu_attn": ["py.typed"],
        "hpu_attn.configs": ["*.yaml"],
        PACKAGE: ["*.h", "*.cpp"],
    },
    ext_modules=libraries,
    options={"build_ext": {"parallel": len(libraries)}},
)
