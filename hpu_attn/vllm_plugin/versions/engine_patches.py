"""Has every process of an engine apply its patches, though vLLM offers no hook there."""

from typing import Any

from vllm.config import VllmConfig

from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.translation.pooling import is_pooling
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.wrapping import apply


def install(config: VllmConfig) -> None:
    """Patch this process, and every one that unpickles the configuration.

    vLLM calls none of the platform's hooks there before it takes requests.
    """
    config.additional_config["hpu_attn_patches"] = _patch_process()


def start_front_end(processor: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    metrics.export(vllm_config)
    if vllm_config.lora_config:
        apply(When.LORA_IS_ENABLED)
    if is_pooling(vllm_config.model_config):
        apply(When.POOLING_IS_SERVED)


def start_async_engine(*args: Any, **kwargs: Any) -> None:
    apply(When.ASYNC_ENGINE_STARTS)


class _Patched(str):
    """It patches the process that unpickles it. It is a string, since vLLM hashes it as JSON."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_process, ()


def _patch_process() -> _Patched:
    apply(When.EVERY_PROCESS_STARTS)
    apply(When.ENGINE_IS_CONFIGURED)
    return _Patched("installed")
