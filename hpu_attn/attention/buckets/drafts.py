"""The buckets of a drafter's own passes."""

from dataclasses import replace

from hpu_attn.attention.buckets.design import budgets, in_order, target_of
from hpu_attn.attention.buckets.fitting.fit import default_fit
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.settings import Settings

# A drafter takes a small part of a step, so it gets one graph for so many of the model's.
_DECODES_SHARE = 4
_OTHERS_SHARE = 5
_PARTS_SHARE = 16


def drafter_buckets(limits: Limits, settings: Settings, time: StepTime, prompts: bool) -> Buckets:
    """They all gather. `prompts` says whether the drafter computes those, as a draft model does."""
    decode_budget, prompt_budget = budgets(target_of(limits, settings, time), settings)
    target = Target(replace(limits, even_drafts=True), time, contiguous=False)
    budget = max(decode_budget // _DECODES_SHARE, 1)
    fit = default_fit(target, budget)
    decode = fit.decodes(budget, only_widest=True)
    if prompts:
        others = fit.beside_decodes(max(prompt_budget // _OTHERS_SHARE, 3))
        cut = [*others.cut, PassShape(limits.max_num_batched_tokens)]
        return in_order(others._replace(decode=decode, cut=cut), time)
    # These serve the rare decode that no whole graph holds.
    parts = fit.decode_parts(max(prompt_budget // _PARTS_SHARE, 1))
    cut_passes = [PassShape(min(limits.max_num_seqs, limits.max_num_batched_tokens))]
    return in_order(Buckets(decode=decode, cut=cut_passes, decode_parts=parts), time)
