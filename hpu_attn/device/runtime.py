"""Taking a device, queueing work on it, and getting results back."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor


class Runtime:
    """That of a device whose operators have finished when they return."""

    dist_backend = "gloo"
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

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Start to copy tensors to the host, as the work queued so far leaves them.

        The result waits for that copy alone.
        """
        copies = [x.to("cpu", copy=True) for x in tensors]
        return lambda: [x.numpy() for x in copies]

    def host_fallbacks(self) -> dict[str, int]:
        """The operators that the device has left to the host so far, and how often."""
        return {}
