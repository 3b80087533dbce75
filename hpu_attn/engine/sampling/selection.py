"""From processed logits to one token for each row.

The vocabulary is cut into groups, and a row picks a group and then a token in it. That is exact,
and it needs a random number for each group and for each token of one group, not for every token.
"""

import torch
from torch import Tensor

from hpu_attn.device.integers import select
from hpu_attn.engine.sampling import rng

# These stand in for the token of a row that has none. vLLM uses -1 for a draft not yet known.
NO_TOKEN_LEFT = -2
LOGITS_NOT_FINITE = -3
FAILURES = {
    NO_TOKEN_LEFT: "No token is left: the request's constraints together ban every one. Relax its "
    "structured output, allowed_token_ids, bad_words, logit_bias or min_tokens.",
    LOGITS_NOT_FINITE: "The request's logits are not finite. Check the model's weights, and "
    "whether its numbers overflow with this --dtype, --kv-cache-dtype or logit_bias.",
}

_GROUP_SIZE = 128


def greedy_tokens(logits: Tensor) -> Tensor:
    """Give each row's argmax as [rows, 1], or a flag if it is all -inf or holds a NaN or +inf."""
    # On the CPU, amax is several times as fast as argmax.
    groups = _grouped(logits, -torch.inf)
    maxima = groups.amax(2)
    group = _argmax(maxima)
    tokens = group * _GROUP_SIZE + _argmax(_members(groups, group))
    tokens = select(maxima.amax(1, keepdim=True) > -torch.inf, tokens, NO_TOKEN_LEFT)
    # A sum carries NaN on any device, which a maximum need not.
    return select(logits.sum(1, keepdim=True) < torch.inf, tokens, LOGITS_NOT_FINITE)


def random_tokens(logits: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """Sample [rows, 1] tokens from the softmax, by the Gumbel-max trick at both levels.

    An inverse CDF would need fewer numbers. But logits round differently from batch to batch, and
    that moves every later boundary of a CDF, whereas here it decides only a near tie.
    """
    groups = _grouped(logits.softmax(1), 0.0)
    uniform = rng.uniform(keys, positions, _GROUP_SIZE + groups.shape[1])
    # A device's log may round to 0 near 1, and a banned token's 0 / 0 would be NaN.
    exponential = (-uniform.log()).clamp(min=2.0**-25)
    group = _argmax(groups.sum(2) / exponential[:, _GROUP_SIZE:])
    return group * _GROUP_SIZE + _argmax(_members(groups, group) / exponential[:, :_GROUP_SIZE])


def _grouped(values: Tensor, padding: float) -> Tensor:
    rows, vocab_size = values.shape
    if missing := -vocab_size % _GROUP_SIZE:
        values = torch.cat([values, values.new_full((rows, missing), padding)], 1)
    return values.reshape(rows, -1, _GROUP_SIZE)


def _members(groups: Tensor, group: Tensor) -> Tensor:
    """Pick group [rows, 1] from groups [rows, groups, size]."""
    rows, count, _ = groups.shape
    firsts = torch.arange(rows, dtype=torch.int32, device=groups.device) * count
    return groups.flatten(0, 1).index_select(0, firsts + group.squeeze(1))


def _argmax(values: Tensor) -> Tensor:
    # The bridge does not say which index a row of NaN gives.
    return values.argmax(1, keepdim=True).int().clamp(0, values.shape[1] - 1)
