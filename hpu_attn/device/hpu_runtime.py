"""Habana's runtime: taking a card, and waiting for it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hpu_attn.config.errors import InputError
from hpu_attn.device import habana
from hpu_attn.device.runtime import Runtime

_PROFILES = {"synDeviceGaudi": "gaudi1", "synDeviceGaudi2": "gaudi2", "synDeviceGaudi3": "gaudi3"}


class HpuRuntime(Runtime):
    """Making one and asking for its profile take no card."""

    dist_backend = "hccl"  # Loading the runtime registers it.
    profiler_activities = ("CPU", "HPU")

    def __init__(self) -> None:
        self._runtime = habana.load()
        self.hpu = self._runtime.hpu
        self.lazy: bool = self._runtime.utils.internal.is_lazy()

    def profile_name(self) -> str:
        experimental = self._runtime.utils.experimental
        found = experimental._get_device_type()
        for member, profile in _PROFILES.items():
            if found == getattr(experimental.synDeviceType, member, None):
                return profile
        if not self.hpu.is_available():
            raise InputError(
                "Habana's runtime finds no Gaudi. Check that hl-smi lists one, and that a "
                "container has it mounted."
            )
        raise InputError(
            f"This Gaudi (device type {found}) has no profile. Name one in HPU_ATTN_PROFILE."
        )

    def select(self, local_rank: int) -> None:
        """Rank i takes the i-th of HABANA_VISIBLE_MODULES; without that list, any free card."""
        listed = os.environ.get("HABANA_VISIBLE_MODULES")
        if listed is not None:
            modules = [module.strip() for module in listed.split(",")]
            if not all(map(str.isdecimal, modules)) or local_rank >= len(modules):
                raise InputError(
                    f"HABANA_VISIBLE_MODULES={listed!r} names no card for rank {local_rank}. "
                    "List one module id for each rank, as in 0,1."
                )
        try:
            if listed is not None:
                self.hpu.set_device(local_rank)
            self.hpu.init()
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"Rank {local_rank} cannot take a Gaudi: {str(error).rstrip('.')}. A card serves "
                "one process at a time; see hl-smi, and list free ones in HABANA_VISIBLE_MODULES."
            ) from error

    def launch(self) -> None:
        if self.lazy:
            self._runtime.core.mark_step()

    def synchronize(self) -> None:
        self.launch()
        self.hpu.synchronize()

    def to_host(self, tensors: Sequence[Tensor], copy: bool) -> Callable[[], list[Tensor]]:
        # The copy runs on a stream of its own, and later work does not wait for it. So it must
        # read tensors that nothing else has.
        sources = [x.clone() for x in tensors] if copy else tensors
        self.launch()
        copies = [x.to("cpu", non_blocking=True) for x in sources]
        copied = self.hpu.Event()
        copied.record()

        def wait() -> list[Tensor]:
            copied.synchronize()
            return copies

        return wait

    def host_fallbacks(self) -> dict[str, int]:
        return dict(self.metric("cpu_fallback")["FallbackOps"])

    def metric(self, name: str) -> dict[str, Any]:
        return dict(self.hpu.metrics.metric_global(name).stats())
