"""Installs our changes to vLLM's front end and engine, which the platform cannot yet import."""

from functools import cache, partial
from typing import Any

from vllm.config import SchedulerConfig, VllmConfig
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine

from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.translation import controls
from hpu_attn.vllm_plugin.versions import lora, models, processes, request_errors, since
from hpu_attn.vllm_plugin.versions.scheduler import corrected
from hpu_attn.vllm_plugin.versions.server import draining, health
from hpu_attn.vllm_plugin.versions.wrapping import precede, replace, wrap


def install(config: VllmConfig) -> None:
    """Patch this process, and every one that unpickles the configuration.

    vLLM calls none of the platform's hooks there before it takes requests.
    """
    config.additional_config["hpu_attn_patches"] = _patch_process()


class _Patched(str):
    """A string, since vLLM hashes the configuration as JSON."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_process, ()


@cache
def _patch_process() -> _Patched:
    models.adapt_choice_of_classes()
    wrap(SchedulerConfig, "get_scheduler_cls", lambda choose, self: corrected(choose(self)))
    request_errors.install()
    processes.install()
    draining.install()
    health.install()
    _check_controls()
    _patch_lora()
    precede(InputProcessor, "__init__", _start_front_end)
    precede(AsyncLLM, "__init__", lambda *args, **kwargs: _patch_http_server())
    return _Patched("installed")


def _check_controls() -> None:
    for engine in (AsyncLLM, LLMEngine):
        precede(engine, "sleep", controls.check_sleep)
        precede(engine, "collective_rpc", controls.check_rpc)
        precede(engine, "start_profile", controls.check_profiler)
        precede(engine, "stop_profile", controls.check_profiler)
    if since("0.27"):
        _refuse_call(AsyncLLM, "checkpoint_prepare")
    if since("0.35"):
        _refuse_call(AsyncLLM, "compute_weight_checksums")
        _refuse_call(AsyncLLM, "release_kv_cache_memory")
        _refuse_call(LLMEngine, "release_kv_cache_memory")


def _refuse_call(engine: type, name: str) -> None:
    precede(engine, name, partial(controls.refuse_memory_call, name))


def _patch_lora() -> None:
    wrap(EngineCore, "add_request", lora.add_request)
    for method in (lora.add_lora, lora.remove_lora, lora.pin_lora, lora.list_loras):
        replace(EngineCore, method.__name__, method)
    replace(kv_cache_utils, "_gen_lora_extra_hash_keys", lora.hash_keys)
    if since("0.35"):
        # vLLM would refuse an id that has stood for other files. Our caches go by the weights.
        replace(LLMEngine, "_register_lora", lambda *args: None)


@cache
def _patch_lora_routes() -> None:
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    wrap(OpenAIServingModels, "load_lora_adapter", lora.load_route)
    wrap(OpenAIServingModels, "unload_lora_adapter", lora.unload_route)


@cache
def _patch_http_server() -> None:
    """Only a process that may serve HTTP pays for importing the routes."""
    from hpu_attn.vllm_plugin.versions.server import access, lifecycle, messages, responses

    access.install()
    lifecycle.install()
    messages.install()
    responses.install()


def _start_front_end(processor: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    metrics.export(vllm_config)
    if vllm_config.lora_config:
        _patch_lora_routes()
