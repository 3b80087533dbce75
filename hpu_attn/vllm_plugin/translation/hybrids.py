"""What of vLLM's configuration this plugin lacks for a model with recurrent layers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def missing_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    model = config.model_config
    if not model.is_hybrid:
        return
    if not config.cache_config.enable_prefix_caching:  # Only that keeps states between blocks.
        feature = "the KV pool (--kv-pool) with a hybrid model without prefix caching"
        yield feature, config.kv_transfer_config
