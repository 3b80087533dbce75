"""The format of a recording of a server's steps: JSON lines, which are only appended.

Each run begins with a header, which describes the server. Every other line is one step, and stands
alone, so several servers may write to one file. The larger the file, the fewer steps get a line.
"""

from typing import Annotated, Literal

import msgspec
import numpy as np

from hpu_attn.attention.buckets.fitting.bounds import MOST_BLOCKS_IN_A_STEP
from hpu_attn.attention.buckets.fitting.samples import Sample, Step
from hpu_attn.attention.buckets.stored_limits import StoredLimits
from hpu_attn.config.errors import InputError
from hpu_attn.config.fields import Count, Positive
from hpu_attn.cost.model_size import ModelSize

# Version 2 lacks the header's model and mode, and 1 also its profile and flags.
FORMAT_VERSION = 3
MOST_BYTES = 64 << 20
HALVINGS = 32  # of the share of steps that get a line, on the way to MOST_BYTES

Phase = Literal["decode", "prompt"]


class Header(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    limits: StoredLimits
    window: Positive | None
    contiguous: bool | None = None  # VLLM_CONTIGUOUS_PA
    defrag: bool | None = None  # VLLM_DEFRAG
    profile: dict[str, object] | None = None  # what a profile's file would hold
    model: ModelSize | None = None
    lazy: bool = False  # PT_HPU_LAZY_MODE


class Sequences(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    contexts: Annotated[list[Count], msgspec.Meta(min_length=1)]
    queries: list[Positive]
    parents: list[Count] = []
    common: list[Count] = []

    @classmethod
    def of(cls, sample: Sample) -> "Sequences":
        sequences = cls(contexts=sample.contexts.tolist(), queries=sample.queries.tolist())
        if sample.common.any():
            sequences.parents = sample.parents.tolist()
            sequences.common = sample.common.tolist()
        return sequences

    def sample(self, weight: float) -> Sample:
        contexts = np.array(self.contexts)
        queries = np.array(self.queries)
        if not self.common:
            return Sample.unshared(weight, contexts, queries)
        return Sample(weight, contexts, queries, np.array(self.parents), np.array(self.common))

    def check(self, block_size: int) -> None:
        lengths = {len(self.contexts), len(self.queries)}
        if self.parents or self.common:
            lengths |= {len(self.parents), len(self.common)}
        if len(lengths) > 1:
            raise InputError("its lists differ in length.")
        has_later_parent = any(parent >= max(i, 1) for i, parent in enumerate(self.parents))
        if any(self.common[:1]) or has_later_parent:
            raise InputError("a sequence shares blocks with one that does not come before it.")
        blocks = sum(self.contexts) // block_size
        if blocks > MOST_BLOCKS_IN_A_STEP:
            raise InputError(
                f"its contexts take {blocks} blocks, above the limit of {MOST_BLOCKS_IN_A_STEP}."
            )


class StepLine(Sequences, kw_only=False):
    """Before format 3, a step with decodes and prompts had a line for each."""

    phase: Phase
    weight: Annotated[int, msgspec.Meta(ge=1, le=2**HALVINGS)]
    decodes: Sequences | None = None  # beside the prompts

    def step(self, weight: float) -> Step:
        nothing = Sample.empty(weight)
        if self.phase == "decode":
            return Step(self.sample(weight), nothing)
        return Step(self.decodes.sample(weight) if self.decodes else nothing, self.sample(weight))
