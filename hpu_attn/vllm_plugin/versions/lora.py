"""Our changes to vLLM for LoRA. The engine core loads a request's adapter before it is queued.

So a bad adapter fails its request and not a step, and the KV cache can go by the adapter's content.
"""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from msgspec.structs import asdict
from vllm.lora.request import LoRARequest

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.lora.registry import REFUSAL, Registry
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides(adds=["digest"])
class _Loaded(LoRARequest):
    digest: str = ""


def digest_of_adapter(request: Any) -> str | None:
    """`request` is the scheduler's, or its copy for the workers."""
    return getattr(request.lora_request, "digest", None)


def hash_keys(request: Any) -> list[Any]:
    """What the prefix cache adds to a block's hash. No `cache_salt` can equal a tuple."""
    return [("adapter", digest_of_adapter(request))] if request.lora_request else []


def accept_any_id(*args: Any) -> None:
    """The front end need not remember which files an id has stood for."""


# In the engine core


def add_request(
    add: Callable[..., None], core: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    # More input for a session goes on with the adapter that the session began with.
    if (lora := request.lora_request) and request.request_id not in core.scheduler.requests:
        try:
            digest = _load(core, lora, again=lora.load_inplace)
        except InputError as error:
            add(core, request, *args, **kwargs)
            return core.scheduler.fail(request.request_id, str(error))
        request.lora_request = _Loaded(**asdict(lora) | {"digest": digest})
        request.block_hashes.clear()
        request.update_block_hashes()
    return add(core, request, *args, **kwargs)


def add_lora(core: Any, lora_request: LoRARequest) -> bool:
    _load(core, lora_request, again=True)
    return True


def remove_lora(core: Any, lora_id: int) -> bool:
    return _registry(core).remove(lora_id)


def pin_lora(core: Any, lora_id: int) -> bool:
    return _registry(core).pin(lora_id)


def list_loras(core: Any) -> set[int]:
    return _registry(core).ids()


def _load(core: Any, lora: LoRARequest, again: bool) -> str:
    if getattr(lora, "tensorizer_config_dict", None):  # From 0.35 there is no such field.
        raise InputError(f"{REFUSAL.format(lora.name)}: hpu_attn does not support tensorizer.")
    return _registry(core).load(lora.lora_int_id, lora.name, lora.path, again)


def _registry(core: Any) -> Registry:
    if not (config := core.vllm_config.lora_config):
        raise InputError("LoRA is off. Start with --enable-lora.")
    if not hasattr(core, "adapter_registry"):
        requests = core.scheduler.requests
        core.adapter_registry = Registry(
            core.model_executor.collective_rpc,
            lambda: set(filter(None, map(digest_of_adapter, requests.values()))),
            config.max_cpu_loras,
        )
    return core.adapter_registry


# In the OpenAI server


async def load_route(load: Callable[..., Any], models: Any, request: Any, **kwargs: Any) -> Any:
    """Answer an adapter that is refused with a 400."""
    result = await load(models, request, **kwargs)
    refusal = REFUSAL.format(request.lora_name)
    if isinstance(result, str):  # Or each later request would have the files read again.
        models.lora_requests[request.lora_name].load_inplace = False
    elif refusal in (error := result.error).message:
        error.message = error.message[error.message.index(refusal) :]
        error.type = "BadRequestError"
        error.code = HTTPStatus.BAD_REQUEST.value
    return result


async def unload_route(unload: Callable[..., Any], models: Any, request: Any) -> Any:
    """Also take the adapter out of the engine."""
    lora = models.lora_requests.get(request.lora_name)
    result = await unload(models, request)
    if lora and isinstance(result, str):
        await models.engine_client.remove_lora(lora.lora_int_id)
    return result
