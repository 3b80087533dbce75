"""The server that buckets are made for."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpu_attn.attention.buckets import covering
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import StepTime


@dataclass(frozen=True)
class Target:
    limits: Limits
    time: StepTime
    contiguous: bool | None = None  # VLLM_CONTIGUOUS_PA
    defrag: bool | None = None  # VLLM_DEFRAG

    @property
    def runs_model(self) -> bool:
        """Whether there are forward passes. The library has only attention."""
        return self.time.card.model.linears.parameters > 0

    def covering_decodes(self, widths: Sequence[int]) -> list[DecodeShape]:
        profile = self.time.card.profile
        return covering.covering_decodes(self.limits, self.contiguous, profile, widths)

    def covering_decode_parts(self) -> list[DecodeShape]:
        return covering.covering_decode_parts(self.limits, self.contiguous, self.time.card.profile)

    def bounding_sizes(self) -> list[int]:
        return covering.bounding_sizes(self.limits, self.time.card.profile.tile_tokens)
