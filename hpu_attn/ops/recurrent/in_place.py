"""The CPU's form of both parts, which updates each recurrent state where it lies.

A CPU reads an index at no cost, and copying the states out and back would take longer than the
arithmetic. The loops that read an index are operators, so that a graph records each as one step.
"""

import torch
from torch import Tensor

from hpu_attn.device.custom_ops import define_operator
from hpu_attn.ops.recurrent.decode import decode_terms
from hpu_attn.ops.recurrent.planning import ZERO_STATE, AdvancingIndex, ScanIndex, StateDecodeIndex
from hpu_attn.ops.recurrent.rules import Rule, Terms
from hpu_attn.ops.recurrent.scan import Decays, causal, chunk_taps, chunk_terms, histories
from hpu_attn.ops.recurrent.states import StateCache

_TILE_NUMBERS = 2**19  # So many inputs are worked on at once, which stay in the CPU's caches.
_MOST_TOKENS = 32  # A longer chunk is cut, since the work within it grows with its square.


def advance_in_place(
    rule: Rule, inputs: Tensor, gates: Tensor, cache: StateCache, index: AdvancingIndex[Tensor]
) -> Tensor:
    """Run one part, and return its results as [the part's tokens, heads, value_size]."""
    history = cache.conv.index_select(0, index.read_blocks)
    if isinstance(index, ScanIndex):
        result, history = _scan(rule, inputs, gates, history, cache.recurrent, index)
    else:
        result, history = _decode(rule, inputs, gates, history, cache.recurrent, index)
    cache.conv.index_copy_(0, index.write_blocks, history)
    return result


def _decode(
    rule: Rule,
    inputs: Tensor,
    gates: Tensor,
    history: Tensor,
    stored: Tensor,
    index: StateDecodeIndex[Tensor],
) -> tuple[Tensor, Tensor]:
    terms, history = decode_terms(rule, inputs, gates, history, index.tokens)
    result = _decode_rows(
        stored, index.read_blocks, index.write_blocks, *terms, rule.has_delta_rule
    )
    return rule.finish(result, terms).to(inputs.dtype), history


def _scan(
    rule: Rule,
    inputs: Tensor,
    gates: Tensor,
    history: Tensor,
    stored: Tensor,
    index: ScanIndex[Tensor],
) -> tuple[Tensor, Tensor]:
    num_chunks, chunk_size = index.tokens.shape
    history = torch.where(index.is_fresh[:, None, None], 0, history)
    before_chunks, after_runs = histories(inputs, history, index)
    size = rule.size
    chunks_in_tile = max(1, _TILE_NUMBERS // (chunk_size * size.channels))
    state_shape = (size.key_heads, size.key_size, size.heads // size.key_heads, size.value_size)
    state = torch.empty(state_shape, dtype=torch.float32)
    is_end = index.last_chunks[index.chunk_runs] == torch.arange(num_chunks)
    chunk_reads = index.read_blocks.masked_fill(index.is_fresh, ZERO_STATE)[index.chunk_runs]
    chunk_writes = index.write_blocks[index.chunk_runs]
    steering = torch.stack([index.is_real[:, 0], index.is_start, is_end, chunk_reads, chunk_writes])
    results = inputs.new_empty(num_chunks, chunk_size, size.heads, size.value_size)
    for first in range(0, num_chunks, chunks_in_tile):
        tile = slice(first, first + chunks_in_tile)
        tokens = index.tokens[tile]
        convolved = _convolve(rule, chunk_taps(inputs, before_chunks[tile], tokens))
        terms = chunk_terms(rule, convolved, gates, tokens, index.is_real[tile])
        result = _scan_chunks(stored, state, steering[:, tile], *terms, rule.has_delta_rule)
        results[tile] = rule.finish(result, terms).unflatten(0, tokens.shape)
    return results.flatten(0, 1), after_runs


def _convolve(rule: Rule, taps: list[Tensor]) -> Tensor:
    """Do what `Rule.convolve` does without temporaries, by an operator that suits no Gaudi."""
    total = taps[0] * rule.conv_weight[0]
    for tap, weight in zip(taps[1:], rule.conv_weight[1:], strict=True):
        total.addcmul_(tap, weight)
    return rule.activate(total)


def _run_decode_rows(
    stored: Tensor,
    read_blocks: Tensor,
    write_blocks: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    has_delta_rule: bool,
) -> Tensor:
    heads_of_each = value.shape[1] // key.shape[1]
    key = key.repeat_interleave(heads_of_each, 1)[:, :, None]
    query = query.repeat_interleave(heads_of_each, 1)[:, :, None]
    decay = log_decay.exp()[..., None, None]
    strength = strength[..., None, None]
    updates = value[:, :, None] * strength
    recall = key * strength
    result = torch.empty_like(updates)
    blocks = zip(read_blocks.tolist(), write_blocks.tolist(), strict=True)
    for row, (read, write) in enumerate(blocks):
        state = stored[write].float()  # This is a copy only if the cache has another dtype.
        if read != write:
            state.copy_(stored[read])
        state.mul_(decay[row])
        if has_delta_rule:
            updates[row].baddbmm_(recall[row], state, alpha=-1)
        state.addcmul_(key[row].mT, updates[row])
        torch.bmm(query[row], state, out=result[row])
        if stored.dtype != state.dtype:
            stored[write] = state
    return result.squeeze(2)


def _run_scan_chunks(
    stored: Tensor,
    state: Tensor,
    steering: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    has_delta_rule: bool,
) -> Tensor:
    """`state` carries a run from one call to the next, in the layout that `_scan_chunk` names."""
    stored = stored.unflatten(1, (len(state), -1)).transpose(2, 3)
    result = value.new_empty(value.shape)
    chunk_size = len(value) // steering.shape[1]
    for i, (is_real, is_start, is_end, read, write) in enumerate(steering.t().tolist()):
        if not is_real:
            result[i * chunk_size :] = 0
            break
        if is_start and read == ZERO_STATE:
            state.zero_()
        elif is_start:
            state.copy_(stored[read])
        stop = (i + 1) * chunk_size
        for first in range(i * chunk_size, stop, _MOST_TOKENS):
            rows = slice(first, min(first + _MOST_TOKENS, stop))
            terms = Terms(query[rows], key[rows], value[rows], log_decay[rows], strength[rows])
            _scan_chunk(terms, state, has_delta_rule, result[rows])
        if is_end:
            stored[write] = state
    return result


def _scan_chunk(terms: Terms, state: Tensor, has_delta_rule: bool, result: Tensor) -> None:
    """Advance a state of [key_heads, key_size, heads of each, value_size], and write `result`.

    In that layout all heads of one key head meet its keys and queries in one product.
    """
    key_heads, _, heads_of_each, value_size = state.shape
    chunk_size = len(result)

    def by_head(tensor: Tensor) -> Tensor:
        """Turn [chunk_size, heads, size] into [key_heads, heads of each, chunk_size, size]."""
        return tensor.transpose(0, 1).unflatten(0, (key_heads, -1))

    key = terms.key.transpose(0, 1)
    probes = terms.query.transpose(0, 1)
    if has_delta_rule:
        probes = torch.cat([probes, key], 1)
    from_state = (probes @ state.flatten(2)).unflatten(2, (-1, value_size)).transpose(1, 2)
    overlaps = (probes @ key.mT)[:, None]
    from_start, to_end, between = Decays.of(by_head(terms.log_decay[..., None]).contiguous())
    strength = by_head(terms.strength[..., None]).contiguous()

    updates = state.new_empty(key_heads, heads_of_each, chunk_size, value_size)
    if has_delta_rule:
        recalled = from_state[:, :, chunk_size:]
        torch.addcmul(by_head(terms.value), from_start, recalled, value=-1, out=updates)
        system = (overlaps[:, :, chunk_size:] * between).mul_(strength)
        inverse = torch.linalg.solve_triangular(
            system, torch.diag_embed(strength[..., 0]), upper=False, unitriangular=True
        )
        updates = inverse @ updates
    else:
        torch.mul(by_head(terms.value), strength, out=updates)
    within = (causal(overlaps[:, :, :chunk_size]) * between) @ updates
    torch.addcmul(within, from_start, from_state[:, :, :chunk_size], out=by_head(result))

    decayed = within.view(key_heads, chunk_size, heads_of_each, value_size)  # Its memory is free.
    torch.mul(updates, to_end, out=decayed.transpose(1, 2))
    state.mul_(from_start[:, None, :, -1])
    state.flatten(2).baddbmm_(key.mT, decayed.flatten(2))


def _fake_result(*arguments: Tensor) -> Tensor:
    value = arguments[5]
    return value.new_empty(value.shape)


_decode_rows = define_operator("decode_states", _run_decode_rows, _fake_result, ["stored"])
_scan_chunks = define_operator("scan_chunks", _run_scan_chunks, _fake_result, ["stored", "state"])
