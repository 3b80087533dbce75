"""The part of our scheduler that holds the running requests to --max-loras adapters."""

from typing import Any

from vllm.v1.request import Request

from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter
from hpu_attn.vllm_plugin.versions.sessions import SessionScheduler
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace


@overrides(adds=["_lacks_a_slot"])
class AdapterScheduler(SessionScheduler):
    """vLLM counts ids, though one id can stand for two sets of weights.

    Some releases also count only those of the step at hand. A running request may sit a step out,
    as in a pipeline, so they admit one adapter too many, and an assertion then ends the engine.
    """

    lora_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._slots = self.lora_config.max_loras if self.lora_config else 0
        replace(self, "lora_config", None)  # This turns vLLM's own count off.

    def _lacks_a_slot(self, request: Request) -> bool:
        if not (self._slots and (digest := digest_of_adapter(request))):
            return False
        running_adapters = set(map(digest_of_adapter, self.running))
        return len(running_adapters - {None, digest}) >= self._slots
