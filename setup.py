"""Builds the CPU's C++ library. Everything else is declared in pyproject.toml."""

import os
import platform
from contextlib import suppress
from glob import glob
from pathlib import Path
from runpy import run_path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "hpu_attn.native.csrc"
FOLDER = PACKAGE.replace(".", "/")
BUILDS = "hpu_attn/native/builds.py"
SOURCES = [*glob(f"{FOLDER}/*.h"), *glob(f"{FOLDER}/*.cpp"), BUILDS, "setup.py"]
builds = run_path(BUILDS)


def library(name: str, flags: list[str]) -> Extension:
    """A plain C library for ctypes: with no torch headers, one build serves every torch."""
    openmp = ["-fopenmp"] if platform.system() == "Linux" else []
    # Python's own flags have -fwrapv, which keeps the compiler from simplifying the loops' indices.
    usual = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv"]
    return Extension(
        f"{PACKAGE}.{name}",
        sources=[f"{FOLDER}/{name}.cpp"],
        depends=SOURCES,
        extra_compile_args=[*usual, *openmp, *flags],
        extra_link_args=openmp,
        optional=True,  # Without a compiler the portable kernel still runs.
    )


class BuildLibraries(build_ext):
    """A wheel gets every build. A checkout gets the one that will run, unless it has it already."""

    def run(self) -> None:
        if self.inplace:
            self._remove_outdated()
            runnable = builds["builds_for_this_cpu"]()
            asked = os.environ.get("HPU_ATTN_CPU_BUILD", "").strip().lower()
            name = f"{PACKAGE}.{asked if asked in runnable else runnable[0]}"
            is_built = Path(self.get_ext_fullpath(name)).exists()
            self.extensions = [x for x in self.extensions if x.name == name and not is_built]
        super().run()

    def _remove_outdated(self) -> None:
        last_change = max(map(os.path.getmtime, SOURCES))
        for built in Path(FOLDER).glob("*.so"):
            with suppress(FileNotFoundError):  # Another build may run beside this one.
                if built.stat().st_mtime < last_change:
                    built.unlink()


libraries = [library(name, build.compiler_flags) for name, build in builds["BUILDS"].items()]
setup(
    packages=[*find_packages(include=["hpu_attn*"]), "hpu_attn.configs"],
    package_dir={"hpu_attn.configs": "configs"},
    package_data={
        "hpu_attn": ["py.typed"],
        "hpu_attn.configs": ["*.yaml"],
        PACKAGE: ["*.h", "*.cpp"],
    },
    ext_modules=libraries,
    cmdclass={"build_ext": BuildLibraries},
    options={"build_ext": {"parallel": len(libraries)}},
)
