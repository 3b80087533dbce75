"""Prompts, in chunks. Within a chunk all is matrix products, and only the state goes from one to
the next.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.ops.recurrent.planning import ScanIndex
from hpu_attn.ops.recurrent.rules import Rule, Terms
from hpu_attn.ops.recurrent.states import States

_TILE_TOKENS = 2048  # So many are worked on at once, which bounds the temporaries.


class _Chunks(NamedTuple):
    """What follows from a chunk's tokens alone. Each field begins with [chunks, heads].

    From a state S, the chunk's updates are `updates - recall @ S`. Its results are then
    `query @ S + scores @ updates`, and its last state is `decay * S + key @ updates`.
    """

    updates: Tensor  # [chunk_size, value_size]
    recall: Tensor | None  # [chunk_size, key_size], with the delta rule
    query: Tensor  # [chunk_size, key_size]
    scores: Tensor  # [chunk_size, chunk_size]
    key: Tensor  # [key_size, chunk_size]
    decay: Tensor  # [1, 1]


def scan(
    rule: Rule, inputs: Tensor, gates: Tensor, states: States, index: ScanIndex[Tensor]
) -> tuple[Tensor, States]:
    """Return the results, as [padded tokens, heads, value_size], and each run's last state."""
    num_chunks, chunk_size = index.tokens.shape
    before_chunks, after_runs = histories(inputs, states.conv, index)
    state = states.recurrent[0]
    last_states = states.recurrent
    results = []
    chunks_in_tile = max(1, _TILE_TOKENS // chunk_size)
    for first in range(0, num_chunks, chunks_in_tile):
        tile = slice(first, first + chunks_in_tile)
        terms = chunk_terms(
            rule, inputs, gates, before_chunks[tile], index.tokens[tile], index.is_real[tile]
        )
        chunks = _within_chunks(terms, chunk_size, rule.has_delta_rule)
        first_states = states.recurrent.index_select(0, index.chunk_runs[tile])
        result, ends = _across_chunks(chunks, state, first_states, index.is_start[tile])
        results.append(rule.finish(result, terms).to(inputs.dtype))

        state = ends[-1]
        # A run that ends in a later tile takes a wrong state here, and its own there.
        last_chunks = index.last_chunks - first
        ends = ends.index_select(0, last_chunks.clamp(0, len(ends) - 1))
        last_states = torch.where((last_chunks >= 0)[:, None, None, None], ends, last_states)
    return joined(results), States(after_runs, last_states)


def joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate, without copying a lone tensor."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def histories(inputs: Tensor, cached: Tensor, index: ScanIndex[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the convolution's history before each chunk, and that at the end of each run."""
    from_inputs = inputs.index_select(0, index.history_tokens.flatten()).to(cached.dtype)
    from_cache = cached.flatten(0, 1).index_select(0, index.history_rows.flatten())
    rows = torch.where(index.history_is_cached.reshape(-1, 1), from_cache, from_inputs)
    rows = rows.unflatten(0, index.history_rows.shape)
    num_chunks = len(index.tokens)
    return rows[:num_chunks], rows[num_chunks:]


def chunk_terms(
    rule: Rule, inputs: Tensor, gates: Tensor, history: Tensor, tokens: Tensor, is_real: Tensor
) -> Terms:
    """Return the terms of [chunks, chunk_size] tokens. Padding leaves the state as it is."""
    chunk_size = tokens.shape[1]
    latest = inputs.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
    window = torch.cat([history.to(latest.dtype), latest], 1).float()
    taps = [window[:, tap : tap + chunk_size] for tap in range(rule.size.conv_width)]
    convolved = rule.convolve(taps).flatten(0, 1)
    terms = rule.terms(convolved, gates.index_select(0, tokens.flatten()).float())
    is_real = is_real.reshape(-1, 1)
    return Terms(
        query=terms.query,
        key=terms.key,
        value=terms.value,
        log_decay=torch.where(is_real, terms.log_decay, 0),
        strength=torch.where(is_real, terms.strength, 0),
    )


def invert_unit_lower(matrix: Tensor) -> Tensor:
    """Invert the identity plus what lies below the diagonal of each matrix in [n, size, size].

    Each round doubles the size of the inverted blocks on the diagonal, since the inverse of
    [[A, 0], [C, D]] has -inv(D) @ C @ inv(A) in its corner. So every number on the way is an entry
    of the result. A series in the matrix's powers would need fewer products, but for repeated keys
    its terms reach 1e17 before they cancel.
    """
    size = matrix.shape[-1]
    positions = torch.arange(size, device=matrix.device)
    identity = (positions[:, None] == positions).to(matrix.dtype)
    inverse = identity - torch.where(_corners(positions, 1), matrix, 0)
    block_size = 2
    while block_size < size:
        corners = torch.where(_corners(positions, block_size), matrix, 0)
        inverse = torch.baddbmm(inverse, inverse @ corners, inverse, alpha=-1)
        block_size *= 2
    return inverse


def _corners(positions: Tensor, block_size: int) -> Tensor:
    """Mark the lower left quarter of each block of twice this size on the diagonal."""
    blocks = positions // block_size
    return (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)


def _within_chunks(terms: Terms, chunk_size: int, has_delta_rule: bool) -> _Chunks:
    key_heads = terms.key.shape[1]

    def by_head(tensor: Tensor) -> Tensor:
        """Turn [tokens, heads, size] into [chunks, key_heads, heads of each, chunk_size, size]."""
        by_chunk = tensor.unflatten(0, (-1, chunk_size)).transpose(1, 2)
        return by_chunk.unflatten(1, (key_heads, -1))

    query = by_head(terms.query)
    key = by_head(terms.key)
    strength = by_head(terms.strength[..., None])
    log_decay = by_head(terms.log_decay[..., None]).cumsum(3)  # since the chunk's start
    from_start = log_decay.exp()
    to_end = (log_decay[..., -1:, :] - log_decay).exp()
    positions = torch.arange(chunk_size, device=key.device)
    # Above the diagonal the differences are positive, and may overflow.
    between = torch.where(positions[:, None] >= positions, (log_decay - log_decay.mT).exp(), 0)

    updates = (by_head(terms.value) * strength).flatten(1, 2)
    recall = None
    if has_delta_rule:
        # Each update depends on those before it in the chunk, by a triangular system.
        overlaps = (key @ key.mT * strength * between).flatten(1, 2)
        inverse = invert_unit_lower(overlaps.flatten(0, 1)).view(overlaps.shape)
        updates = inverse @ updates
        recall = inverse @ (key * (strength * from_start)).flatten(1, 2)
    return _Chunks(
        updates=updates,
        recall=recall,
        query=(query * from_start).flatten(1, 2),
        scores=(query @ key.mT * between).flatten(1, 2),
        key=(key * to_end).flatten(1, 2).mT,
        decay=from_start[..., -1:, :].flatten(1, 2),
    )


def _across_chunks(
    chunks: _Chunks, state: Tensor, first_states: Tensor, is_start: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the results, as [tokens, heads, value_size], and the state after each chunk."""
    from_states = []
    all_updates = []
    ends = []
    for i in range(len(first_states)):
        state = torch.where(is_start[i], first_states[i], state)
        from_states.append(state)
        updates = chunks.updates[i]
        if chunks.recall is not None:
            updates = torch.baddbmm(updates, chunks.recall[i], state, alpha=-1)
        all_updates.append(updates)
        state = torch.baddbmm(state * chunks.decay[i], chunks.key[i], updates)
        ends.append(state)
    from_state = chunks.query.flatten(0, 1) @ torch.cat(from_states)
    result = torch.baddbmm(from_state, chunks.scores.flatten(0, 1), torch.cat(all_updates))
    by_chunk = (len(first_states), -1)
    result = result.unflatten(0, by_chunk).transpose(1, 2).flatten(0, 1)
    return result, torch.cat(ends).unflatten(0, by_chunk)
