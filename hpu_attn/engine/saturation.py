"""Brings the device's count of what FP8 caches have clamped to the host, without a stall."""

import logging
from collections.abc import Callable

import numpy as np
from torch import Tensor

from hpu_attn.device.runtime import Runtime
from hpu_attn.engine.counters import Counters

logger = logging.getLogger(__name__)

_STEPS_PER_COPY = 32


class Saturation:
    """A copy of the count is read many steps after it was started, when it has long arrived."""

    def __init__(self, count: Tensor, runtime: Runtime, counters: Counters) -> None:
        self._count = count
        self._runtime = runtime
        self._counters = counters
        self._copy: Callable[[], list[np.ndarray]] | None = None
        self._steps = 0
        self._last_read = 0

    def after_step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_COPY == 0:
            self._read_copy()
            self._copy = self._runtime.download([self._count])

    def catch_up(self) -> None:
        """Wait for the device, and count all that it has done. This is for an idle engine."""
        self._copy = self._runtime.download([self._count])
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
