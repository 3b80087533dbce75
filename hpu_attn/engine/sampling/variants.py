"""Which stages of the sampler a step runs."""

from typing import NamedTuple

from hpu_attn.engine.sampling.config import SamplerConfig
from hpu_attn.engine.sampling.params import SamplingParams

NARROW_TOP_K = 128  # Up to this top_k, the filters look at the largest logits alone.


class Variant(NamedTuple):
    """A stage changes no row that did not ask for it, so a step may run more than it needs.

    With no stage, the step is greedy.
    """

    grammar: bool = False
    constraints: bool = False  # logit bias, allowed tokens, bad words and minimum length
    penalties: bool = False
    random: bool = False
    min_p: bool = False
    narrow_top_k: bool = False  # with any top_p that follows it
    wide_top_k: bool = False  # This and the next each search the whole vocabulary for a cutoff.
    wide_top_p: bool = False  # a top_p that follows no narrow top_k
    logprobs: bool = False
    all_logprobs: bool = False

    @classmethod
    def of_request(cls, params: SamplingParams, config: SamplerConfig) -> "Variant":
        random = not params.is_greedy
        has_top_k = random and 0 < params.top_k < config.vocab_size
        narrow_top_k = has_top_k and params.top_k <= NARROW_TOP_K
        return cls(
            constraints=bool(
                params.logit_bias
                or params.allowed_token_ids
                or params.bad_words
                or params.held_back_token_ids
            ),
            penalties=bool(
                params.presence_penalty
                or params.frequency_penalty
                or params.repetition_penalty != 1
            ),
            random=random,
            min_p=random and params.min_p > 0,
            narrow_top_k=narrow_top_k,
            wide_top_k=has_top_k and not narrow_top_k,
            wide_top_p=random and params.top_p < 1 and not narrow_top_k,
            logprobs=params.wants_logprobs,
            all_logprobs=not params.logprob_token_ids
            and config.needs_all_logprobs(params.logprobs),
        )

    @classmethod
    def from_bits(cls, bits: int) -> "Variant":
        return cls(*(bool(bits >> i & 1) for i in range(len(cls._fields))))

    @property
    def shifts_logits(self) -> bool:
        return self.constraints or self.penalties

    @property
    def has_filters(self) -> bool:
        return self.min_p or self.narrow_top_k or self.wide_top_k or self.wide_top_p

    def to_bits(self) -> int:
        return sum(stage << i for i, stage in enumerate(self))

    def covers(self, other: "Variant") -> bool:
        """Whether this variant runs every stage that `other` does."""
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


def graph_variants(config: SamplerConfig) -> tuple[Variant, ...]:
    """The variants that cover every step. The first that covers a step is the cheapest for it."""
    greedy_with_everything = Variant(
        grammar=True,
        constraints=True,
        penalties=True,
        logprobs=True,
        all_logprobs=config.needs_all_logprobs(config.max_logprobs),
    )
    narrow = Variant(random=True, min_p=True, narrow_top_k=True)
    narrow_with_everything = Variant.from_bits(narrow.to_bits() | greedy_with_everything.to_bits())
    return (
        Variant(),
        Variant(random=True),
        narrow,
        narrow._replace(wide_top_p=True),
        greedy_with_everything,
        narrow_with_everything,
        narrow_with_everything._replace(wide_top_k=True, wide_top_p=True),
    )
