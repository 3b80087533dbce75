"""The sweep as the cost meter and a profile predict it. Nothing here is measured."""

from collections.abc import Iterator

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.step_time import FUSED_SDPA, PLAIN_OPERATORS
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.counts import kv_bytes, layer_cost
from hpu_attn.tools.bench.decode import sweep_row
from hpu_attn.tools.bench.question import Question, sweep_cases
from hpu_attn.tools.bench.results import Row, Timing
from hpu_attn.tools.bench.workload import stored_dtype

_COPY = 2  # The meter has a gather read its blocks and write them.
_TYPICAL = DecodeShape(64, 1024, 0)  # A profile's two costs are taken to be of such a step.


def estimate(
    profile: Profile, settings: Settings, question: Question | None = None
) -> Iterator[Row]:
    """A time is the meter's bytes at the profile's bandwidth, but for the fetch.

    The meter cannot know how much of a gather's copy the card's compiler spares, and the profile
    does. So in place of that copy, the dearer kind of block pays the profile's surcharge.
    """
    cheapest = min(profile.gathered_block_cost, profile.sliced_block_cost)
    typical = layer_cost(_TYPICAL)[0].bytes_moved / kv_bytes("llama3-8b", _TYPICAL.blocks)
    if_sliced = typical * (profile.sliced_block_cost / cheapest - 1)
    if_gathered = typical * (profile.gathered_block_cost / cheapest - 1) - _COPY
    for case in sweep_cases(False, False, question):
        priced = {"read": float(case.kv_bytes)}
        figures = {}
        shapes = {}
        precision = settings.precision(case.layer.model_type)
        if precision == Precision.FLOAT32:  # In the default mode torch.compile rounds that level.
            precision = Precision.EXACT
        for path, forced in (("gather", False), ("contiguous", True), ("auto", None)):
            shape = shapes[path] = _planned(case, profile, forced)
            cost, _ = layer_cost(shape, case.layer, precision, stored_dtype(case), case.block_size)
            fetch = shape.sliced * if_sliced + (shape.gathered + shape.shared) * if_gathered
            priced[path] = cost.bytes_moved + fetch * case.block_size * case.token_bytes
            if forced is not None:
                figures[f"{path}_bytes"] = cost.bytes_moved / case.kv_bytes
        ms = {name: count / profile.bandwidth_gb_s / 1e6 for name, count in priced.items()}
        timings = {name: Timing(time, time, time) for name, time in ms.items()}
        row = sweep_row(case, timings, shapes["auto"].path)
        row.figures.update(figures)
        yield row


def _planned(case: Case, profile: Profile, contiguous: bool | None) -> DecodeShape:
    lengths = [case.context] * case.batch
    batch = read_batch(case.tables(), lengths, None, case.span, case.block_size)
    costs = PLAIN_OPERATORS if case.layer.kv_lora_rank else FUSED_SDPA
    [part] = Planner(profile, contiguous, None, costs).plan(batch).decode
    return part.shape
