"""Advances the states of many sequences by one token each."""

import torch
from torch import Tensor

from hpu_attn.ops.recurrent.planning import StateDecodeIndex
from hpu_attn.ops.recurrent.rules import Rule, Terms
from hpu_attn.ops.recurrent.states import States


def decode(
    rule: Rule, inputs: Tensor, gates: Tensor, states: States, index: StateDecodeIndex[Tensor]
) -> tuple[Tensor, States]:
    """Return each row's result, as [rows, heads, value_size], and its next state."""
    terms, conv = decode_terms(rule, inputs, gates, states.conv, index.tokens)
    result, recurrent = _step(terms, states.recurrent, rule.has_delta_rule)
    return rule.finish(result, terms).to(inputs.dtype), States(conv, recurrent)


def decode_terms(
    rule: Rule, inputs: Tensor, gates: Tensor, history: Tensor, tokens: Tensor
) -> tuple[Terms, Tensor]:
    """Return the terms of these tokens, and the convolution's next history."""
    latest = inputs.index_select(0, tokens).to(history.dtype)
    window = torch.cat([history, latest[:, None]], 1)
    convolved = rule.convolve(window.float().unbind(1))
    return rule.terms(convolved, gates.index_select(0, tokens).float()), window[:, 1:]


def _step(terms: Terms, state: Tensor, has_delta_rule: bool) -> tuple[Tensor, Tensor]:
    """One product reads the old state for both the key and the query."""
    key_heads = terms.key.shape[1]
    by_key_head = (key_heads, -1)
    state = state.unflatten(1, by_key_head)  # [rows, key_heads, heads of each, key, value]
    key = terms.key[:, :, None]
    query = terms.query[:, :, None]
    value = terms.value.unflatten(1, by_key_head)
    decay = terms.log_decay.exp().unflatten(1, by_key_head)[..., None]
    strength = terms.strength.unflatten(1, by_key_head)[..., None]

    if has_delta_rule:
        probes = torch.cat([query, key], 2)[:, :, None]
        from_state, recalled = (probes @ state * decay[..., None]).unbind(3)
        value = value - recalled
    else:
        from_state = (query[:, :, None] @ state).squeeze(3) * decay
    update = value * strength
    result = from_state + (query * key).sum(-1, keepdim=True) * update
    # This is elementwise, so a compiler can fuse it. As a product it would be written out.
    state = state * decay[..., None] + key[..., None] * update[..., None, :]
    return result.flatten(1, 2), state.flatten(1, 2)
