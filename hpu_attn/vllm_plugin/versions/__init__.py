"""All that depends on the release of vLLM, and every patch of it."""

import os
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from hpu_attn.config.errors import InputError

# Any patch version of these is accepted.
TESTED_VERSIONS = ("0.26.0", "0.27.1", "0.30.0", "0.35.0", "0.36.0")


def check_version() -> None:
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise InputError(
            "This command needs vLLM, which is not installed. In a checkout of hpu_attn, run "
            "scripts/install_vllm.sh with the path of this environment's python."
        ) from None
    is_on_trial = installed == os.environ.get("HPU_ATTN_TRY_VLLM")  # as by scripts/test_vllm.sh
    if _release(installed) not in map(_release, TESTED_VERSIONS) and not is_on_trial:
        *earlier, newest = TESTED_VERSIONS
        raise InputError(
            f"vLLM {installed} is not supported. hpu_attn is tested with {', '.join(earlier)} and "
            f"{newest}. Install one with scripts/install_vllm.sh PYTHON VERSION."
        )


@cache
def since(release: str) -> bool:
    """Whether the installed vLLM is of this release, such as "0.30", or of a later one.

    Code names the first accepted release that has a change, which may have come in one before it.
    """
    return [*map(int, _release(version("vllm")))] >= [*map(int, _release(release))]


def _release(version: str) -> list[str]:
    return version.split(".")[:2]
