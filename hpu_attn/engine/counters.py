"""What a runner has done so far."""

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


class Counters:
    def __init__(self, values: Ints | None = None) -> None:
        """`values` has room for each of NAMES, and may be memory that another process reads."""
        self._values = np.zeros(len(NAMES), np.int64) if values is None else values

    def add(self, name: str, amount: int) -> None:
        self._values[_INDEX[name]] += amount

    def set(self, name: str, value: int) -> None:
        self._values[_INDEX[name]] = value

    def count_step(self, step: StepPlan, tokens: int, padded: bool) -> None:
        self.add("tokens", tokens)
        if padded:
            self.add("padding_tokens", sum(part.shape.tokens for part in step.parts) - tokens)
        if decode := step.decode:
            self.add(step.path, 1)
            self.add("blocks_sliced", sum(part.shape.sliced for part in decode))
            self.add("blocks_gathered", sum(x.shape.gathered + x.shape.shared for x in decode))
            self.add("blocks_shared", sum(part.blocks_shared for part in decode))
            for name, amount in (
                ("blocks_read", sum(part.shape.blocks for part in decode)),
                ("blocks_in_use", sum(part.blocks_in_use for part in decode)),
            ):
                self.add(name, amount)
                self.set(f"last_{name}", amount)

    def snapshot(self) -> dict[str, int]:
        return dict(zip(NAMES, self._values.tolist(), strict=True))
