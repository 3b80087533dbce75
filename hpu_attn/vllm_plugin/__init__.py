"""vLLM's entry points. vLLM imports this module on every host, so it stays light."""

import os
from importlib.util import find_spec

PLATFORM = "hpu_attn.vllm_plugin.platform.HpuAttnPlatform"


def register_platform() -> str | None:
    """Take over when asked to, or on a Gaudi host that has no other plugin for it.

    A misspelt HPU_ATTN_DEVICE counts as asking. vLLM would swallow an error raised here, so the
    platform reports it instead.
    """
    asked = bool(os.environ.get("HPU_ATTN_DEVICE", "").strip())
    unclaimed_gaudi = find_spec("habana_frameworks") and not find_spec("vllm_gaudi")
    return PLATFORM if asked or unclaimed_gaudi else None


def register_drop_in() -> None:
    """Put our `flat_pa` into the Gaudi plugin that is present, if HPU_ATTN_DROP_IN says so."""
    if os.environ.get("HPU_ATTN_DROP_IN", "").strip():
        from hpu_attn.compat.drop_in import install

        install()
