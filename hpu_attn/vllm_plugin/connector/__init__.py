"""vLLM's KV connector for the pool."""

from hpu_attn.vllm_plugin.connector.hooks import PoolConnector

__all__ = ["PoolConnector"]
