"""What of vLLM's LoRA configuration this plugin lacks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def lora_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    if not (lora := config.lora_config):
        return
    model = config.model_config
    yield "a --lora-dtype other than the model's", lora.lora_dtype not in ("auto", model.dtype)
    yield "--fully-sharded-loras", lora.fully_sharded_loras
    yield "--specialize-active-lora", lora.specialize_active_lora
    yield "--default-mm-loras", lora.default_mm_loras
    yield "--enable-tower-connector-lora", lora.enable_tower_connector_lora
