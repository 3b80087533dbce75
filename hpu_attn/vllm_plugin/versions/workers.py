"""The calls on a worker that only some releases of vLLM make, or our patches of them."""

import signal
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerBase

from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.cache_specs import LAYOUT
from hpu_attn.vllm_plugin.versions.wrapping import overrides


def _unknown_to_vllm() -> list[str]:
    """The methods below that the installed release does not know."""
    names = []
    if not since("0.30"):
        names += ["get_supported_kv_cache_layouts", "synchronize_device"]
    if since("0.35"):
        names += ["get_kv_cache_spec"]
    else:
        names += ["get_kv_cache_layer_configs", "probe_forward"]
    return names


@overrides(adds=["ignore_signals", *_unknown_to_vllm()])
class AnyReleaseWorker(WorkerBase):
    """Before 0.35 vLLM asks for `get_kv_cache_spec`, and from then on for the layers' configs."""

    def ignore_signals(self) -> None:
        """The engine ends a worker by closing a pipe, and kills one that stays."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        raise NotImplementedError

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
