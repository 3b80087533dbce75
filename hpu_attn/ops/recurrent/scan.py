"""Scans prompts by matrix products. Only the state goes from one chunk of tokens to the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.ops.recurrent.planning import ScanIndex
from hpu_attn.ops.recurrent.rules import Rule, Terms
from hpu_attn.ops.recurrent.states import States

_TILE_TOKENS = 2048  # So many are worked on at once, which bounds the temporaries.


class Decays(NamedTuple):
    """How much of the state is left from one point of a chunk to another."""

    from_start: Tensor  # [..., chunk_size, 1]: from before the chunk to each token
    to_end: Tensor  # [..., chunk_size, 1]: from each token to the last
    between: Tensor  # [..., chunk_size, chunk_size]: from a column's token to a row's; else 1

    @classmethod
    def of(cls, log_decay: Tensor) -> "Decays":
        """`log_decay` is [..., chunk_size, 1]."""
        positions = torch.arange(log_decay.shape[-2], device=log_decay.device)
        # Each span is summed by itself. A difference of two running sums would lose the small
        # decays that follow a large one.
        between = torch.where(positions[:, None] > positions, log_decay, 0).cumsum(-2).exp()
        return cls(log_decay.cumsum(-2).exp(), between[..., -1, :, None], between)


class _Chunks(NamedTuple):
    """What follows from a chunk's tokens alone. Each field begins with [chunks, heads].

    From a state S, the chunk's results are `reader @ S + results`, and its last state is
    `transition @ S + added`.
    """

    reader: Tensor  # [chunk_size, key_size]
    results: Tensor  # [chunk_size, value_size]
    transition: Tensor  # [key_size, key_size]. Without the delta rule it is a factor, as [1, 1].
    added: Tensor  # [key_size, value_size]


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
        tokens = index.tokens[tile]
        convolved = rule.convolve(chunk_taps(inputs, before_chunks[tile], tokens))
        terms = chunk_terms(rule, convolved, gates, tokens, index.is_real[tile])
        result, state, run_ends = _scan_tile(rule, terms, state, states.recurrent, index, tile)
        results.append(result.to(inputs.dtype))
        if first:
            has_ended = index.last_chunks < first
            run_ends = torch.where(has_ended[:, None, None, None], last_states, run_ends)
        last_states = run_ends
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


def chunk_taps(inputs: Tensor, history: Tensor, tokens: Tensor) -> list[Tensor]:
    """Return what `Rule.convolve` takes, for [chunks, chunk_size] tokens."""
    chunk_size = tokens.shape[1]
    latest = inputs.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
    window = torch.cat([history.to(latest.dtype), latest], 1).float()
    return [window[:, tap : tap + chunk_size] for tap in range(history.shape[1] + 1)]


def chunk_terms(
    rule: Rule, convolved: Tensor, gates: Tensor, tokens: Tensor, is_real: Tensor
) -> Terms:
    """Return the terms of [chunks, chunk_size] tokens. Padding leaves the state as it is."""
    terms = rule.terms(convolved.flatten(0, 1), gates.index_select(0, tokens.flatten()).float())
    is_real = is_real.reshape(-1, 1)
    return Terms(
        query=terms.query,
        key=terms.key,
        value=terms.value,
        log_decay=torch.where(is_real, terms.log_decay, 0),
        strength=torch.where(is_real, terms.strength, 0),
    )


def causal(scores: Tensor) -> Tensor:
    """Zero what lies above the diagonal, where a query would meet a later key."""
    positions = torch.arange(scores.shape[-1], device=scores.device)
    return torch.where(positions[:, None] >= positions, scores, 0)


def invert_unit_lower(matrix: Tensor) -> Tensor:
    """Invert the identity plus what lies below the diagonal of each matrix in [n, size, size].

    Each round doubles the size of the inverted blocks on the diagonal, since the inverse of
    [[A, 0], [C, D]] has -inv(D) @ C @ inv(A) in its corner. Those entries are final, and so they
    are small. A series in the matrix's powers is exact only on paper: for repeated keys its terms
    reach 1e17 before they cancel.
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


def _scan_tile(
    rule: Rule,
    terms: Terms,
    state: Tensor,
    run_states: Tensor,
    index: ScanIndex[Tensor],
    tile: slice,
) -> tuple[Tensor, Tensor, Tensor]:
    """Go on from `state`, or from one of `run_states` where a run starts.

    Returns:
        The results, as [tokens, heads, value_size]; the state after the tile; and each run's last
        state, which is right for the runs that end in this tile.
    """
    is_start = index.is_start[tile]
    num_chunks = len(is_start)
    chunks = _within_chunks(terms, num_chunks, rule.has_delta_rule)
    first_states = run_states.index_select(0, index.chunk_runs[tile])
    starts = []
    ends = []
    for i in range(num_chunks):
        state = torch.where(is_start[i], first_states[i], state)
        starts.append(state)
        if rule.has_delta_rule:
            state = torch.baddbmm(chunks.added[i], chunks.transition[i], state)
        else:
            state = chunks.added[i] + chunks.transition[i] * state
        ends.append(state)
    result = torch.baddbmm(
        chunks.results.flatten(0, 1), chunks.reader.flatten(0, 1), joined(starts)
    )
    result = result.unflatten(0, (num_chunks, -1)).transpose(1, 2).flatten(0, 1)
    last_chunks = (index.last_chunks - tile.start).clamp(0, num_chunks - 1)
    run_ends = joined(ends).unflatten(0, (num_chunks, -1)).index_select(0, last_chunks)
    return rule.finish(result, terms), state, run_ends


def _within_chunks(terms: Terms, num_chunks: int, has_delta_rule: bool) -> _Chunks:
    key_heads, key_size = terms.key.shape[1:]

    def by_head(tensor: Tensor) -> Tensor:
        """Turn [tokens, heads, size] into [chunks, key_heads, heads of each, chunk_size, size]."""
        by_chunk = tensor.unflatten(0, (num_chunks, -1)).transpose(1, 2)
        return by_chunk.unflatten(1, (key_heads, -1))

    query = by_head(terms.query)
    key = by_head(terms.key)
    strength = by_head(terms.strength[..., None])
    from_start, to_end, between = Decays.of(by_head(terms.log_decay[..., None]))
    scores = causal(query @ key.mT) * between
    decayed_keys = (key * to_end).mT
    reader = query * from_start
    transition = from_start[..., -1:, :]

    if has_delta_rule:
        # Each update depends on those before it, by a triangular system. From a state S, the
        # solution is `updates - recall @ S`.
        system = key @ key.mT * strength * between
        inverse = invert_unit_lower(system.flatten(0, 2)).view(system.shape) * strength.mT
        updates = inverse @ by_head(terms.value)
        recall = (inverse * from_start.mT) @ key
        positions = torch.arange(key_size, device=key.device)
        reader = reader - scores @ recall
        transition = torch.where(positions[:, None] == positions, transition, 0)
        transition = transition - decayed_keys @ recall
    else:
        updates = by_head(terms.value) * strength
    return _Chunks(
        reader=reader.flatten(1, 2),
        results=(scores @ updates).flatten(1, 2),
        transition=transition.flatten(1, 2),
        added=(decayed_keys @ updates).flatten(1, 2),
    )
