"""What a profile's cost model predicts for the sweep. Nothing here is measured."""

from collections.abc import Iterator

from hpu_attn.bench.decode import sweep_cases, sweep_row
from hpu_attn.bench.results import Row, Timing
from hpu_attn.bench.workload import BLOCK_SIZE
from hpu_attn.planning.planner import Planner
from hpu_attn.planning.tables import read_batch
from hpu_attn.profiles import Profile


def estimate(profile: Profile) -> Iterator[Row]:
    """The costs are relative, so the cheaper kind of block is taken to arrive at full bandwidth."""
    cheapest = min(profile.gathered_block_cost, profile.sliced_block_cost)
    for case in sweep_cases(on_cpu=False):
        tables = case.tables()
        batch = read_batch(
            tables, [case.context] * case.batch, None, int(tables.max()) + 1, BLOCK_SIZE
        )
        ms = {"read": case.kv_bytes / profile.bandwidth_gb_s / 1e6}
        for path, forced in (("gather", False), ("contiguous", True), ("auto", None)):
            planner = Planner(profile, forced)
            [part] = planner.plan(batch).decode
            ms[path] = ms["read"] * planner.cost(part.shape) / (cheapest * tables.size)
        yield sweep_row(case, {name: Timing(time, time, time) for name, time in ms.items()})
