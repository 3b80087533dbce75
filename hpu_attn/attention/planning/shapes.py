"""The shapes that a step is padded to, and the counts that follow from a shape alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape

Shape = DecodeShape | PrefillShape  # of a part, which is one call of the attention kernel


class Workload(Enum):
    """What a model's steps hold."""

    GENERATION = auto()  # chunks of prompts, and decodes
    PROMPTS = auto()  # only chunks of prompts, as for a decoder that embeds or scores them
    ENCODING = auto()  # only whole inputs, which have no blocks


@dataclass(frozen=True, order=True)
class EncoderShape(PrefillShape):
    """Rows of whole inputs, in which each query may meet every key."""

    context: int = 0

    @property
    def pairs(self) -> int:
        return self.rows * self.queries**2

    def __str__(self) -> str:
        return f"bidirectional attention of {self.rows} x {self.queries} tokens"


@dataclass(frozen=True)
class PassShape:
    """All that decides which graph runs a forward pass.

    A whole graph holds the `parts` of attention. A pass without any is cut at each attention layer,
    where the step's parts run from graphs of their own.
    """

    tokens: int  # that go through the linear layers
    parts: tuple[Shape, ...] = ()

    @classmethod
    def of(cls, part: Shape) -> "PassShape":
        """Make the pass whose tokens are those of one part."""
        return cls(part.tokens, (part,))

    @property
    def decode(self) -> DecodeShape | None:
        """The part that takes the step's decodes."""
        for part in self.parts:
            if isinstance(part, DecodeShape) and part.entries:
                return part
        return None

    @property
    def prompt(self) -> Shape | None:
        """The part that takes its prompts: a prefill, or a decode whose blocks are all shared."""
        return next((part for part in self.parts if part != self.decode), None)

    @property
    def is_cut(self) -> bool:
        return not self.parts

    @property
    def is_one_part(self) -> bool:
        """Whether the tokens lie as in its part. Otherwise they lie as in the step."""
        return len(self.parts) == 1 and self.parts[0].tokens == self.tokens

    def __str__(self) -> str:
        if self.is_one_part:
            return str(self.parts[0])
        if self.is_cut:
            return f"pass of {self.tokens} tokens, cut at attention"
        return f"pass of {self.tokens} tokens with a {' and a '.join(map(str, self.parts))}"


class Buckets(NamedTuple):
    """The shapes that are warmed up. Each list begins with its cheapest.

    The library runs no model, and so has only the last two lists.
    """

    decode: Sequence[DecodeShape] = ()  # whole graphs for steps that only decode
    mixed: Sequence[PassShape] = ()  # whole graphs for other steps
    cut: Sequence[PassShape] = ()  # for the steps that no whole graph serves well
    decode_parts: Sequence[DecodeShape] = ()  # attention's own graphs
    prompt_parts: Sequence[Shape] = ()

    @property
    def parts(self) -> list[Shape]:
        return list(dict.fromkeys([*self.decode_parts, *self.prompt_parts]))

    @property
    def num_graphs(self) -> int:
        return self.decode_graphs + self.prompt_graphs

    @property
    def decode_graphs(self) -> int:
        """The graphs that count toward the budget for decodes."""
        return len(self.decode or self.decode_parts)

    @property
    def prompt_graphs(self) -> int:
        """All other graphs."""
        parts = self.parts if self.decode else self.prompt_parts
        return len(self.mixed) + len(self.cut) + len(parts)


def blocks_of(shape: Shape, block_size: int) -> int:
    """Count the blocks that this shape reads, padding included."""
    if isinstance(shape, DecodeShape):
        return shape.blocks
    return shape.rows * ceil_div(shape.context + shape.queries, block_size)
