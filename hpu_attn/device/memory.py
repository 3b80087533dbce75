"""How much memory a device has, and how much a step takes."""

from typing import NamedTuple

from hpu_attn.device.graph_backend import Program


class MemoryState(NamedTuple):
    free: int
    total: int


class Memory:
    """That of a device which has none."""

    def state(self) -> MemoryState:
        """In bytes, now."""
        return MemoryState(0, 0)

    def in_use(self) -> int:
        """The bytes that this process holds."""
        free, total = self.state()
        return total - free

    def peak(self, program: Program) -> int:
        """Run `program`, and return the most bytes that it held beyond those in use before."""
        raise NotImplementedError("This device does not track its peak memory.")

    def usable(
        self, largest_step: Program, utilization: float, least: int, stand_ins: int = 0
    ) -> int:
        """Bytes for the cache and the graphs, given that the cache needs `least` to be of use.

        `stand_ins` are bytes that the program allocates in the cache's stead, and no step needs.
        """
        # Read first: the runtime keeps a step's workspace, which the peak counts already.
        free = self.state().free
        return max(0, int((free - self.peak(largest_step) + stand_ins) * utilization))
