"""The calls on a worker that only some releases of vLLM make, or our patches of them."""

import signal
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerBase

from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.versions.cache_specs import LAYOUT


class AnyReleaseWorker(WorkerBase):
    """Up to 0.27 vLLM asks for `get_kv_cache_spec`. All here but the first serve 0.35."""

    def ignore_signals(self) -> None:
        """The engine ends a worker by closing a pipe, and kills one that stays."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self.get_kv_cache_spec()

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [LAYOUT]

    def synchronize_device(self) -> None:
        DEVICE.runtime.synchronize()

    def probe_forward(self) -> None:
        """An idle engine's deep health check: the device ends its work and returns a number.

        It runs no forward pass, which would need a block and change the counters.
        """
        self.synchronize_device()
        torch.ones(1).to(DEVICE.torch_device).cpu()
