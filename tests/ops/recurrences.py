"""Random recurrent layers, and their recurrence token by token in float64."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from hpu_attn.device.uploads import uploaded
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import ZERO_STATE, Runs, result_rows
from hpu_attn.ops.recurrent.rules import GatedDeltaNet, Mamba2
from hpu_attn.ops.recurrent.states import StateCache, StateSize

KINDS = ["gated_delta_net", "mamba2"]
SCRATCH = 40  # the last block of the tests' caches
QWEN_27B = StateSize(key_heads=16, heads=48, key_size=128, value_size=128, conv_width=4)
GRANITE_MICRO = StateSize(key_heads=1, heads=64, key_size=128, value_size=64, conv_width=4)
SMALL = StateSize(key_heads=2, heads=6, key_size=8, value_size=12, conv_width=4)


class Layer(NamedTuple):
    """The parameters as a checkpoint has them."""

    kind: str
    size: StateSize
    conv_weight: torch.Tensor
    conv_bias: torch.Tensor | None
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    skip: torch.Tensor

    @classmethod
    def random(cls, kind, size=SMALL):
        """The heads range from one that forgets at once to one that hardly does."""
        return cls(
            kind,
            size,
            conv_weight=torch.randn(size.channels, 1, size.conv_width) / 2,
            conv_bias=torch.randn(size.channels) if kind == "mamba2" else None,
            a_log=torch.linspace(-7, 2, size.heads),
            dt_bias=torch.randn(size.heads),
            skip=torch.randn(size.heads),
        )

    @property
    def num_gates(self):
        return self.size.heads * (1 if self.kind == "mamba2" else 2)

    def rule(self):
        shared = (self.conv_weight, self.conv_bias, -self.a_log.exp(), self.dt_bias)
        if self.kind == "mamba2":
            return Mamba2(self.size, *shared, self.skip)
        return GatedDeltaNet(self.size, *shared)

    def random_tokens(self, count):
        return torch.randn(count, self.size.channels), torch.randn(count, self.num_gates)

    def random_cache(self, blocks):
        size = self.size
        return StateCache(
            torch.randn(blocks, *size.conv_shape), torch.randn(blocks, *size.recurrent_shape)
        )

    def token_by_token(self, inputs, gates, history, state):
        """Return one sequence's results, its last history and its last state."""
        window = torch.cat([history.double(), inputs.double()])
        weight = self.conv_weight[:, 0].double().t()
        bias = 0 if self.conv_bias is None else self.conv_bias.double()
        step = self._mamba2_step if self.kind == "mamba2" else self._delta_step
        state = state.double()
        results = []
        for position, gate in enumerate(gates.double()):
            recent = window[position : position + self.size.conv_width]
            result, state = step(functional.silu((recent * weight).sum(0) + bias), gate, state)
            results.append(result)
        return torch.stack(results), window[len(inputs) :], state

    def expected(self, inputs, gates, cache, runs):
        """Return the results of all tokens, with zeros for those in no run, and the next cache."""
        conv = cache.conv.double()
        recurrent = cache.recurrent.double()
        results = torch.zeros(len(inputs), self.size.heads, self.size.value_size).double()
        for first, length, read, write in np.transpose(runs).tolist():
            before = (conv[read], recurrent[read])
            if read == ZERO_STATE:
                before = map(torch.zeros_like, before)
            rows = slice(first, first + length)
            after = self.token_by_token(inputs[rows], gates[rows], *before)
            results[rows], conv[write], recurrent[write] = after
        return results, StateCache(conv, recurrent)

    def _by_head(self, channels):
        size = self.size
        by_key_head = channels.view(size.key_heads, size.key_size)
        return by_key_head.repeat_interleave(size.heads // size.key_heads, 0)

    def _delta_step(self, channels, gate, state):
        size = self.size
        width = size.key_heads * size.key_size
        query = self._by_head(channels[:width])
        key = self._by_head(channels[width : 2 * width])
        value = channels[2 * width :].view(size.heads, -1)
        query = query / (query.square().sum(1, keepdim=True) + 1e-6).sqrt() / size.key_size**0.5
        key = key / (key.square().sum(1, keepdim=True) + 1e-6).sqrt()
        beta = gate[: size.heads].sigmoid()
        time_step = functional.softplus(gate[size.heads :] + self.dt_bias)
        state = state * (-self.a_log.double().exp() * time_step).exp()[:, None, None]
        delta = (value - (key[:, :, None] * state).sum(1)) * beta[:, None]
        state = state + key[:, :, None] * delta[:, None]
        return (query[:, :, None] * state).sum(1), state

    def _mamba2_step(self, channels, gate, state):
        size = self.size
        width = size.key_heads * size.key_size
        value = channels[: -2 * width].view(size.heads, -1)
        key = self._by_head(channels[-2 * width : -width])
        query = self._by_head(channels[-width:])
        time_step = functional.softplus(gate + self.dt_bias)
        state = state * (-self.a_log.double().exp() * time_step).exp()[:, None, None]
        state = state + key[:, :, None] * (value * time_step[:, None])[:, None]
        return (query[:, :, None] * state).sum(1) + self.skip[:, None] * value, state


def runs_of(*runs):
    """Each run is (first token, length, block to read, block to write)."""
    return Runs._make(np.array(runs, np.int64).reshape(-1, 4).T)


def random_step(rng, longest):
    """Return decodes, prompts and the number of tokens. Gaps between the runs are padding."""
    blocks = iter(rng.permutation(SCRATCH).tolist())
    decodes = []
    prompts = []
    first = 0
    for is_decode in rng.permutation([True, False, False, *(rng.random(4) < 0.5)]):
        first += rng.integers(2)
        write = next(blocks)
        read = rng.choice([write, next(blocks), write if is_decode else ZERO_STATE])
        length = 1 if is_decode else rng.choice([1, 2, longest, *rng.integers(1, longest, 2)])
        (decodes if is_decode else prompts).append((first, length, read, write))
        first += length
    return runs_of(*decodes), runs_of(*prompts), first + 1


def both(decodes, prompts):
    return Runs._make(np.concatenate([decodes, prompts], 1))


def assert_close(actual, expected, tolerance=2e-5):
    error = (actual.double() - expected).abs().max()
    assert error <= tolerance * expected.abs().max()


def assert_same_states(cache, expected, tolerance=2e-5):
    assert_close(cache.recurrent[:SCRATCH], expected.recurrent[:SCRATCH], tolerance)
    assert torch.equal(cache.conv[:SCRATCH].double(), expected.conv[:SCRATCH])


def meta_program(layer, shapes, device):
    """Make a call of these parts in bfloat16, on a device without data. Return its cache too."""
    where = device.torch_device
    plans = [shape.plan(Runs.none(), SCRATCH) for shape in shapes]
    tokens = sum(shape.tokens for shape in shapes)
    inputs = torch.empty(tokens, layer.size.channels, dtype=torch.bfloat16, device=where)
    gates = inputs.new_empty(tokens, layer.num_gates)
    cache = StateCache.zeros(SCRATCH + 1, layer.size, torch.bfloat16, torch.float32, where)
    # Fake tensors cannot be copied to a card, so these are made there.
    on_device = tree_map_only(torch.Tensor, partial(torch.empty_like, device=where), layer)
    kernel = RecurrentKernel(on_device.rule(), device)
    return partial(kernel.run, inputs, gates, cache, *steering(plans, tokens, where)), cache


def steering(plans, num_tokens, device="cpu"):
    """Return the last two arguments of the kernel's `run`."""
    on_host = ([plan.part_index for plan in plans], result_rows(plans, num_tokens))
    return uploaded(on_host, device)
