"""Runs a token and its drafts without changing the state, which later takes the accepted ones.

A state cannot take a token back. But what each token would add to it is small beside the state, so
that is kept until the step's drafts are judged.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.ops.recurrent.planning import StateDraftsIndex
from hpu_attn.ops.recurrent.rules import Rule
from hpu_attn.ops.recurrent.scan import Decays, chunk_taps
from hpu_attn.ops.recurrent.states import Pending, States


class _ByHead(NamedTuple):
    """Lays tensors out as [rows, key_heads, heads of each, queries, size]."""

    key_heads: int

    def __call__(self, tensor: Tensor) -> Tensor:
        """`tensor` is [rows, queries, heads or key_heads, size]."""
        return tensor.transpose(1, 2).unflatten(1, (self.key_heads, -1))


def try_drafts(
    rule: Rule, inputs: Tensor, gates: Tensor, states: States, index: StateDraftsIndex[Tensor]
) -> tuple[Tensor, Pending]:
    """Return the results, as [rows * queries, heads, value_size], and what `accept` needs."""
    tokens = index.tokens
    queries = tokens.shape[1]
    convolved = rule.convolve(chunk_taps(inputs, states.conv, tokens))
    terms = rule.terms(convolved.flatten(0, 1), gates.index_select(0, tokens.flatten()).float())
    by_head = _ByHead(rule.size.key_heads)
    key = by_head(terms.key.unflatten(0, tokens.shape))
    query = by_head(terms.query.unflatten(0, tokens.shape))
    value = by_head(terms.value.unflatten(0, tokens.shape))
    strength = by_head(terms.strength.unflatten(0, tokens.shape)[..., None])
    log_decay = terms.log_decay.unflatten(0, tokens.shape)
    decays = Decays.of(by_head(log_decay[..., None]))

    # One product reads the state for all tokens, and for both the queries and the keys.
    probes = torch.cat([query, key], 3) if rule.has_delta_rule else query
    from_state = probes @ states.recurrent.unflatten(1, (by_head.key_heads, -1))
    scores = probes @ key.mT
    if rule.has_delta_rule:
        value = value - from_state[..., queries:, :] * decays.from_start
        overlaps = scores[..., queries:, :] * decays.between
    from_state = from_state[..., :queries, :] * decays.from_start
    scores = scores[..., :queries, :] * decays.between

    # The tokens go one by one, so that a NaN in a draft reaches no token before it.
    updates: list[Tensor] = []
    results = []
    for i in range(queries):
        token = slice(i, i + 1)
        update = value[..., token, :]
        if rule.has_delta_rule and updates:
            update = update - overlaps[..., token, :i] @ torch.cat(updates, 3)
        updates.append(update * strength[..., token, :])
        results.append(scores[..., token, : i + 1] @ torch.cat(updates, 3))
    result = _by_token(from_state + torch.cat(results, 3)).flatten(0, 1)

    latest = inputs.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
    pending = Pending(
        inputs=latest.to(states.conv.dtype),
        key=terms.key.unflatten(0, tokens.shape),
        update=_by_token(torch.cat(updates, 3)),
        log_decay=log_decay,
    )
    return rule.finish(result, terms).to(inputs.dtype), pending


def accept(states: States, pending: Pending, counts: Tensor) -> States:
    """Return the states after each row's first `counts` tokens."""
    rows, queries, key_heads, _ = pending.key.shape
    by_head = _ByHead(key_heads)
    # Select, not multiply: a rejected draft may hold NaN.
    is_kept = (torch.arange(queries, device=counts.device) < counts[:, None])[..., None, None]
    key = by_head(torch.where(is_kept, pending.key, 0))
    update = by_head(torch.where(is_kept, pending.update, 0))
    decays = Decays.of(by_head(torch.where(is_kept, pending.log_decay[..., None], 0)))
    added = key.mT @ (update * decays.to_end)
    state = states.recurrent.unflatten(1, (key_heads, -1))
    state = state * decays.from_start[..., -1:, :] + added

    history = states.conv.shape[1]
    window = torch.cat([states.conv, pending.inputs], 1)
    firsts = torch.arange(rows, device=counts.device) * (history + queries) + counts
    latest = firsts[:, None] + torch.arange(history, device=counts.device)
    conv = window.flatten(0, 1).index_select(0, latest.flatten()).unflatten(0, latest.shape)
    return States(conv, state.flatten(1, 2))


def _by_token(by_head: Tensor) -> Tensor:
    """Give [rows, queries, heads, size]."""
    return by_head.flatten(1, 2).transpose(1, 2)
