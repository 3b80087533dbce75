"""A recurrent layer beside transformers' own, without the projections that both have."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpu_attn.config.errors import InputError
from hpu_attn.device.uploads import uploaded
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import CHUNK_SIZE, Runs, ScanShape, StateDecodeShape
from hpu_attn.ops.recurrent.rules import GatedDeltaNet, Mamba2, Rule
from hpu_attn.ops.recurrent.states import StateCache, StateSize
from hpu_attn.tools.bench.harness import Harness, check_result
from hpu_attn.tools.bench.results import Row

_QWEN = StateSize(key_heads=16, heads=48, key_size=128, value_size=128, conv_width=4)
_GRANITE = StateSize(key_heads=1, heads=64, key_size=128, value_size=64, conv_width=4)
_QUICK = StateSize(key_heads=2, heads=4, key_size=16, value_size=16, conv_width=4)
_CONTEXT = 4  # tokens of each sequence that come before the timed ones
_TOLERANCE = 1e-4


class _Step(NamedTuple):
    sequences: int
    tokens: int  # of each


class _Given(nn.Module):
    """Stands in for a projection."""

    result: Tensor

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.result


class _NoNorm(nn.Module):
    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return hidden_states


class TransformersLayer:
    """Runs transformers' module from its convolution up to its gated norm. `rule` is ours."""

    def __init__(self, module: Any, rule: Rule, num_gates: int) -> None:
        self.rule = rule
        self.num_gates = num_gates
        self._module = module
        for name, _ in list(module.named_children()):
            if name.startswith("in_proj"):
                setattr(module, name, _Given())
        module.norm = _NoNorm()
        module.out_proj = nn.Identity()

    @classmethod
    def gated_delta_net(cls, size: StateSize) -> "TransformersLayer":
        from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

        config = qwen.Qwen3_5TextConfig(
            hidden_size=1,
            num_attention_heads=1,
            linear_num_key_heads=size.key_heads,
            linear_num_value_heads=size.heads,
            linear_key_head_dim=size.key_size,
            linear_value_head_dim=size.value_size,
            linear_conv_kernel_dim=size.conv_width,
        )
        module = qwen.Qwen3_5GatedDeltaNet(config, layer_idx=0)
        return cls(module, GatedDeltaNet(size, *_parameters(module)), 2 * size.heads)

    @classmethod
    def mamba2(cls, size: StateSize) -> "TransformersLayer":
        from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite

        config = granite.GraniteMoeHybridConfig(
            hidden_size=size.heads * size.value_size // 2,
            mamba_n_groups=size.key_heads,
            mamba_n_heads=size.heads,
            mamba_d_state=size.key_size,
            mamba_d_head=size.value_size,
            mamba_d_conv=size.conv_width,
        )
        module = granite.GraniteMoeHybridMambaLayer(config, layer_idx=0)
        return cls(module, Mamba2(size, *_parameters(module), module.D), size.heads)

    def new_cache(self) -> Any:
        from transformers.cache_utils import Cache, LinearAttentionLayer

        return Cache(layers=[LinearAttentionLayer()])

    def prepare(self, inputs: Tensor, gates: Tensor, cache: Any) -> Callable[[], Tensor]:
        """`inputs` and `gates` are [sequences, tokens, size]. The call gives one row a token."""
        size = self.rule.size
        module = self._module
        norm_gate = inputs.new_zeros(*inputs.shape[:2], size.heads * size.value_size)
        if self.rule.has_delta_rule:
            module.in_proj_qkv.result = inputs
            module.in_proj_z.result = norm_gate
            module.in_proj_b.result, module.in_proj_a.result = gates.chunk(2, 2)
        else:
            module.in_proj.result = torch.cat([norm_gate, inputs, gates], 2)
            # Its work and memory for each token grow with this, which Granite sets to 256.
            module.chunk_size = min(inputs.shape[1], CHUNK_SIZE)
        return lambda: module(norm_gate, cache).reshape(-1, size.heads, size.value_size)


def recurrent(harness: Harness) -> Iterator[Row]:
    """Gated DeltaNet and Mamba-2 between their projections, beside transformers' code."""
    if not harness.on_cpu or not find_spec("transformers"):
        raise InputError("The recurrent suite needs transformers, and --device cpu.")
    torch.manual_seed(0)
    decodes = [_Step(1, 1), _Step(8, 1), _Step(32, 1)]
    cases = [
        ("qwen3.5-27b", TransformersLayer.gated_delta_net, _QWEN, [64, 256, 2048]),
        ("granite-4.0-h-micro", TransformersLayer.mamba2, _GRANITE, [64, 256]),
    ]
    for model, make_layer, size, prompts in cases:
        steps = [*decodes, *(_Step(1, tokens) for tokens in prompts)]
        if harness.quick:
            size = _QUICK
            steps = [_Step(2, 1), _Step(1, 70)]
        layer = make_layer(size)
        for step in steps:
            with torch.inference_mode():
                ms = harness.race(checked_rivals(harness, layer, step.sequences, step.tokens))
            case = {"model": model, "dtype": "float32", **step._asdict()}
            yield Row.with_ratios(case, ms, "transformers/ours")


def checked_rivals(
    harness: Harness, layer: TransformersLayer, sequences: int, tokens: int
) -> dict[str, Callable[[], Tensor]]:
    """Give both sides a context and then the step, twice, so that its states are checked too."""
    size = layer.rule.size
    kernel = RecurrentKernel(layer.rule, harness.device)
    our_cache = StateCache.zeros(sequences + 1, size, torch.float32, torch.float32, "cpu")
    their_cache = layer.new_cache()
    blocks = np.arange(sequences)
    for length in (_CONTEXT, tokens, tokens):
        inputs = torch.randn(sequences, length, size.channels)
        gates = torch.randn(sequences, length, layer.num_gates)
        runs = Runs(blocks * length, np.full(sequences, length), blocks, blocks)
        shape = StateDecodeShape(sequences) if length == 1 else ScanShape.of(runs, size.history)
        plan = shape.plan(runs, scratch_block=sequences)
        parts = [uploaded(plan.part_index, harness.device.torch_device)]
        ours = partial(kernel.run, inputs.flatten(0, 1), gates.flatten(0, 1), our_cache, parts)
        theirs = layer.prepare(inputs, gates, their_cache)
        result = ours()[torch.from_numpy(plan.token_indices >= 0)]
        check_result(f"The {shape}", result, theirs(), _TOLERANCE)
    return {"ours": ours, "transformers": theirs}


def _parameters(module: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Give the heads memories from one token to a thousand, and return what both rules take."""
    module.A_log.data = torch.linspace(-7, 0, len(module.A_log))
    return module.conv1d.weight, module.conv1d.bias, -module.A_log.exp(), module.dt_bias
