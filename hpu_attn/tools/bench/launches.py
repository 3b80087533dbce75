"""What it costs to start one graph."""

from collections.abc import Iterator

from hpu_attn.tools.bench.harness import Harness
from hpu_attn.tools.bench.probes import LAUNCHES, time_launch
from hpu_attn.tools.bench.results import Row


def launch(harness: Harness) -> Iterator[Row]:
    """One of many queued graphs that do next to nothing, beside the profile's figure."""
    row = Row({"queued": LAUNCHES}, {"launch": time_launch(harness)})
    yield row.with_estimates({"launch": harness.profile.launch_us * 1e-6})
