"""Runs the recurrent layers' scan and decode on the card, against a float64 loop on the host."""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import (
    ZERO_STATE,
    Runs,
    ScanShape,
    StateDecodeShape,
    StatePlan,
    result_rows,
)
from hpu_attn.ops.recurrent.rules import GatedDeltaNet, Mamba2, Rule
from hpu_attn.ops.recurrent.states import StateCache, StateSize
from hpu_attn.tools.doctor.trials import Mode

_SIZE = StateSize(key_heads=2, heads=4, key_size=128, value_size=128, conv_width=4)
_PROMPT_TOKENS = 150  # They fill two chunks and part of a third.
_SCRATCH_BLOCK = 2


def check_recurrence(mode: Mode, kind: type[Rule]) -> str:
    """One graph scans a prompt into a cache of NaN, and another decodes from that state."""
    generator = torch.Generator().manual_seed(0)
    tokens = _PROMPT_TOKENS + 1
    gates_per_head = 2 if kind is GatedDeltaNet else 1
    inputs = torch.randn(tokens, _SIZE.channels, generator=generator).bfloat16()
    gates = torch.randn(tokens, gates_per_head * _SIZE.heads, generator=generator).bfloat16()
    expected = _token_by_token(_rule(kind, torch.device("cpu")), inputs, gates)

    where = mode.device.torch_device
    kernel = RecurrentKernel(_rule(kind, where), mode.device)
    cache = StateCache.zeros(_SCRATCH_BLOCK + 1, _SIZE, torch.bfloat16, torch.float32, where)
    cache.conv.fill_(torch.nan)
    cache.recurrent.fill_(torch.nan)

    def compare(name: str, plan: StatePlan, rows: slice) -> str:
        on_host = (plan.part_index, result_rows([plan], len(inputs[rows])))
        index, order = tree_map_only(
            np.ndarray, lambda array: mode.upload(torch.from_numpy(array)), on_host
        )

        def run(inputs: Tensor, gates: Tensor) -> list[Tensor]:
            return [kernel.run(inputs, gates, cache, [index], order)]

        return mode.compare(run, [inputs[rows], gates[rows]], {name: expected[rows]})

    prompt = _run(_PROMPT_TOKENS, read_block=ZERO_STATE, write_block=0)
    scan = ScanShape.of(prompt, _SIZE.history).plan(prompt, _SCRATCH_BLOCK)
    # It writes another block than it reads, since the capture of a graph runs it too.
    decode = StateDecodeShape(rows=1).plan(_run(1, read_block=0, write_block=1), _SCRATCH_BLOCK)
    of_prompt = compare("for a prompt", scan, slice(_PROMPT_TOKENS))
    of_decode = compare("for the decode after a prompt", decode, slice(_PROMPT_TOKENS, None))
    return f"{of_prompt} for a prompt, and {of_decode} for a decode"


def _run(length: int, read_block: int, write_block: int) -> Runs:
    return Runs(
        first_tokens=np.array([0]),
        lengths=np.array([length]),
        read_blocks=np.array([read_block]),
        write_blocks=np.array([write_block]),
    )


def _rule(kind: type[Rule], where: torch.device) -> Rule:
    """Its heads range from one that hardly forgets to one that does so within a few tokens."""
    generator = torch.Generator().manual_seed(1)
    conv_weight = (torch.randn(_SIZE.channels, _SIZE.conv_width, generator=generator) / 2).to(where)
    decay_rate = (-torch.logspace(-3, 0, _SIZE.heads)).to(where)
    dt_bias = torch.randn(_SIZE.heads, generator=generator).to(where)
    if kind is GatedDeltaNet:
        return GatedDeltaNet(_SIZE, conv_weight, None, decay_rate, dt_bias)
    conv_bias = torch.randn(_SIZE.channels, generator=generator).to(where)
    skip = torch.randn(_SIZE.heads, generator=generator).to(where)
    return Mamba2(_SIZE, conv_weight, conv_bias, decay_rate, dt_bias, skip)


def _token_by_token(rule: Rule, inputs: Tensor, gates: Tensor) -> Tensor:
    padded = torch.cat([torch.zeros(_SIZE.conv_shape), inputs.float()])
    taps = [padded[first : first + len(inputs)] for first in range(_SIZE.conv_width)]
    terms = rule.terms(rule.convolve(taps), gates.float())
    queries = terms.query.double().repeat_interleave(_SIZE.heads // _SIZE.key_heads, 1)
    keys = terms.key.double().repeat_interleave(_SIZE.heads // _SIZE.key_heads, 1)
    state = torch.zeros(_SIZE.recurrent_shape, dtype=torch.float64)
    results = []
    for token, (query, key) in enumerate(zip(queries, keys, strict=True)):
        state *= terms.log_decay[token].double().exp()[:, None, None]
        update = terms.value[token].double()
        if rule.has_delta_rule:
            update -= torch.einsum("hk,hkv->hv", key, state)
        state += torch.einsum("hk,hv->hkv", key, update * terms.strength[token, :, None])
        results.append(torch.einsum("hk,hkv->hv", query, state))
    return rule.finish(torch.stack(results), terms)
