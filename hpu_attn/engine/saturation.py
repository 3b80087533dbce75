"""Brings the device's count of what FP8 caches have clamped to the host, without a stall."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.options import Options

logger = logging.getLogger(__name__)

_STEPS_PER_COPY = 32


class Saturation:
    """A copy of the count is read many steps after it was started, when it has long arrived."""

    def __init__(self, options: Options, counters: Counters) -> None:
        # All caches add to this one tensor, so one copy serves.
        with torch.inference_mode(False):
            self.count = torch.zeros(1, dtype=torch.int32, device=options.device.torch_device)
        self._can_saturate = options.cache_dtype == FP8
        self._runtime = options.device.runtime
        self._counters = counters
        self._copy: Callable[[], list[np.ndarray]] | None = None
        self._steps = 0
        self._last_read = 0

    def after_step(self) -> None:
        self._steps += 1
        if self._can_saturate and self._steps % _STEPS_PER_COPY == 0:
            self._read_copy()
            self._copy = self._runtime.download([self.count])

    def catch_up(self) -> None:
        """Wait for the device, and count all that it has done. This is for an idle engine."""
        if self._can_saturate:
            self._copy = self._runtime.download([self.count])
            self._read_copy()

    def _read_copy(self) -> None:
        if self._copy is None:
            return
        [count] = self._copy()
        self._copy = None
        if count.item() and not self._last_read:
            logger.warning(
                "Some keys or values were too large for the FP8 cache, and were clamped. If "
                "hpu_attn:saturated_kv_total keeps rising, use --kv-cache-dtype auto."
            )
        # The device counts in 32 bits, which wrap around.
        self._counters.add("saturated_kv", (count.item() - self._last_read) % 2**32)
        self._last_read = count.item()
