"""Taking a device, queueing work on it, and getting results back."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor


class Runtime:
    """That of a device whose operators have finished when they return."""

    dist_backend = "gloo"
    lazy = False  # whether operators queue up until a launch
    profiler_activities: tuple[str, ...] = ("CPU",)  # members of torch.profiler.ProfilerActivity

    def profile_name(self) -> str:
        """The shipped profile that describes this device."""
        return "cpu"

    def select(self, local_rank: int) -> None:
        """Take the card that this process will use."""

    def launch(self) -> None:
        """Start the work queued so far, without waiting for it."""

    def synchronize(self) -> None:
        """Wait for all work to finish."""

    def to_host(self, tensors: Sequence[Tensor], copy: bool) -> Callable[[], list[Tensor]]:
        """Start to copy tensors to the host, as the work queued so far leaves them.

        The result waits for that copy alone. Without `copy`, nothing may write to them later.
        """
        copies = [x.to("cpu", copy=copy) for x in tensors]
        return lambda: copies

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """As `to_host`, for arrays."""
        wait = self.to_host(tensors, copy=True)
        return lambda: [x.numpy() for x in wait()]

    def host_fallbacks(self) -> dict[str, int]:
        """The operators that the device has left to the host so far, and how often."""
        return {}
