"""The sweep as the model of a card's time predicts it. Nothing here is measured."""

from collections.abc import Iterator

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.model_size import AttentionSize
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.question import Question, sweep_cases
from hpu_attn.tools.bench.results import Row, Timing
from hpu_attn.tools.bench.sweep_rows import sweep_row

_FORCED_PATHS = {"gather": False, "contiguous": True, "auto": None}


def estimate(profile: Profile, question: Question | None = None) -> Iterator[Row]:
    """Plan each case of the sweep on each path, and price one layer's attention."""
    for case in sweep_cases(False, False, question):
        time = layer_time(case, profile, has_fused_sdpa=profile.name != "cpu")
        seconds = {"read": time.card.moving(case.kv_bytes)}
        shapes = {}
        for path, contiguous in _FORCED_PATHS.items():
            shapes[path] = planned_decode(case, time, contiguous)
            seconds[path] = time.of_part(shapes[path])
        timings = {name: Timing.exactly(1000 * value) for name, value in seconds.items()}
        yield sweep_row(case, timings, shapes["auto"].path)


def layer_time(case: Case, profile: Profile, has_fused_sdpa: bool) -> StepTime:
    """Make the model of time for the portable kernel in one layer of this case."""
    layer = case.layer
    value_size = layer.kv_lora_rank or layer.head_size
    size = AttentionSize(
        layers=1,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        value_size=value_size,
        token_bytes=layer.kv_heads * (layer.head_size + value_size) * case.item_size,
        program="fused_sdpa" if has_fused_sdpa and not layer.kv_lora_rank else "plain",
    )
    return StepTime.of_attention(profile, size, case.block_size)


def planned_decode(case: Case, time: StepTime, contiguous: bool | None) -> DecodeShape:
    """Return the shape that the planner gives the case's decode, without padding."""
    seq_lens = [case.context] * case.batch
    batch = read_batch(case.tables(), seq_lens, None, case.span, case.block_size)
    [part] = Planner(time, contiguous).plan(batch).decode
    return part.shape
