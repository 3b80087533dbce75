"""Sweeps one family: its tiny model, and then each variant that changes transformers' result."""

import tempfile
from dataclasses import dataclass, field

import torch

from scripts.sweep.sizes import POSITIONS
from scripts.sweep.trial import BOUND, Outcome, hold, logprobs_of, random_tokens, refusal_of
from scripts.sweep.variants import variants_of

_ADVICE = "Use --model-impl transformers"
_TOKENS = random_tokens(POSITIONS)


@dataclass
class Result:
    model_type: str
    architecture: str
    base: Outcome
    variants: dict[str, Outcome] = field(default_factory=dict)

    def faults(self):
        outcomes = {"the tiny model": self.base} | self.variants
        return {name: outcome for name, outcome in outcomes.items() if outcome.is_fault}


def sweep(family, choose=list, **arguments):
    """`choose` picks from the list of variants, and `arguments` go to vLLM."""
    arguments["language_model_only"] = family.is_multimodal
    with tempfile.TemporaryDirectory() as folder:
        family.save_config(folder)
        if refusal := refusal_of(folder, **arguments):  # It may have no tiny form to build.
            return Result(family.model_type, family.architecture, refusal)
        oracle = family.load(family.save(folder))
        result = Result(family.model_type, family.architecture, hold(folder, oracle, **arguments))
    if result.base.verdict == "served":
        base = logprobs_of(oracle, _TOKENS)
        for variant in choose(list(variants_of(family))):
            if outcome := _outcome_of(family, variant, base, arguments):
                result.variants[variant.name] = outcome
    return result


def _outcome_of(family, variant, base, arguments):
    """None if transformers rejects the variant, or computes the same for it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            logprobs = logprobs_of(family.build(variant.settings), _TOKENS)
            is_same = logprobs.shape == base.shape and torch.allclose(logprobs, base, 0, BOUND / 10)
            if (is_same and not variant.may_be_idle) or logprobs.isnan().any():
                return None
            oracle = family.load(family.save(folder, variant.settings))
            logprobs_of(oracle, _TOKENS)
        except Exception:
            return None
        outcome = hold(folder, oracle, **arguments)
        if outcome.verdict == "refused" and _ADVICE in outcome.detail:
            advised = hold(folder, oracle, **arguments | {"model_impl": "transformers"})
            if advised.verdict != "served":
                return Outcome("failed", f"The advice does not work: {advised}")
        return outcome
