"""All that depends on the release of vLLM, and every patch of it."""

from importlib.metadata import PackageNotFoundError, version

from hpu_attn.errors import InputError

SUPPORTED_RELEASES = ("0.26", "0.27")


def check_version() -> None:
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise InputError(
            "This command needs vLLM, which is not installed. In a checkout of hpu_attn, run "
            "scripts/install_vllm.sh with the path of this environment's python."
        ) from None
    if ".".join(installed.split(".")[:2]) not in SUPPORTED_RELEASES:
        raise InputError(
            f"vLLM {installed} is not supported. Install {' or '.join(SUPPORTED_RELEASES)}."
        )
