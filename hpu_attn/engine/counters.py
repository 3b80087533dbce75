"""What a runner has done so far."""

from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.planner import StepPlan

PATHS = ("gather", "contiguous")
MEANINGS = {
    "blocks_read": "Blocks that decode steps read, holes and padding included.",
    "blocks_sliced": "Of the blocks that decode steps read, those read in place.",
    "blocks_gathered": "Of the blocks that decode steps read, those copied by id.",
    "blocks_in_use": "Blocks that decode steps needed, once per query.",
    "blocks_shared": "Of the blocks that decode steps gathered, those read once for many readers.",
    "forward_passes": "Runs of the model, each of which reads its weights.",
    "tokens": "Tokens computed for requests.",
    "padding_tokens": "Tokens computed to fill buckets.",
    "block_copies": "Blocks copied to keep the span short.",
    "late_compilations": "Compilations after warm-up.",
    "saturated_kv": "Keys and values too large for the FP8 cache, by token, layer and KV head.",
}
NAMES = (*PATHS, *MEANINGS, "last_blocks_read", "last_blocks_in_use")
_INDEX = {name: i for i, name in enumerate(NAMES)}


class StepCounts(NamedTuple):
    """What one step adds to the counters of the same names."""

    tokens: int
    padding_tokens: int
    path: str | None  # of its decodes, if it has any
    blocks_sliced: int
    blocks_gathered: int
    blocks_shared: int
    blocks_in_use: int

    @classmethod
    def of(cls, plan: StepPlan, num_tokens: int) -> "StepCounts":
        num_computed = plan.bucket.tokens if plan.bucket else num_tokens
        return cls(
            tokens=num_tokens,
            padding_tokens=num_computed - num_tokens,
            path=plan.path if plan.decode else None,
            blocks_sliced=sum(part.shape.sliced for part in plan.decode),
            blocks_gathered=sum(part.shape.gathered + part.shape.shared for part in plan.decode),
            blocks_shared=sum(part.blocks_shared for part in plan.decode),
            blocks_in_use=sum(part.blocks_in_use for part in plan.decode),
        )


class Counters:
    def __init__(self, values: Ints | None = None) -> None:
        """`values` has room for each of NAMES, and may be memory that another process reads."""
        self._values = np.zeros(len(NAMES), np.int64) if values is None else values

    def add(self, name: str, amount: int) -> None:
        self._values[_INDEX[name]] += amount

    def set(self, name: str, value: int) -> None:
        self._values[_INDEX[name]] = value

    def count_step(self, step: StepCounts) -> None:
        self.add("tokens", step.tokens)
        self.add("padding_tokens", step.padding_tokens)
        self.add("forward_passes", 1)
        if step.path is None:
            return
        self.add(step.path, 1)
        self.add("blocks_sliced", step.blocks_sliced)
        self.add("blocks_gathered", step.blocks_gathered)
        self.add("blocks_shared", step.blocks_shared)
        self.add("blocks_in_use", step.blocks_in_use)
        self.set("last_blocks_in_use", step.blocks_in_use)
        blocks_read = step.blocks_sliced + step.blocks_gathered
        self.add("blocks_read", blocks_read)
        self.set("last_blocks_read", blocks_read)

    def snapshot(self) -> dict[str, int]:
        return dict(zip(NAMES, self._values.tolist(), strict=True))
