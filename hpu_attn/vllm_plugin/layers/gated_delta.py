"""Gated DeltaNet, as Qwen3-Next and Qwen3.5 have it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from hpu_attn.ops.recurrent import rules
from hpu_attn.ops.recurrent.states import StateSize
from hpu_attn.vllm_plugin.layers.recurrent import Convolution, RecurrentMixer, sharded_parameter


class GatedDeltaNet(RecurrentMixer):
    """Takes the place of vLLM's QwenGatedDeltaNetAttention, with the same names of weights."""

    def __init__(
        self, config: Any, vllm_config: VllmConfig, prefix: str = "", *_: Any, **others: Any
    ) -> None:
        super().__init__(prefix)
        self._size = StateSize(
            key_heads=self.share_of(config.linear_num_key_heads, "linear_num_key_heads"),
            heads=self.share_of(config.linear_num_value_heads, "linear_num_value_heads"),
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            conv_width=config.linear_conv_kernel_dim,
        )
        # Qwen3-Next stores the rows of each key head together, and Qwen3.5 those of each input.
        self._is_interleaved = config.model_type == "qwen3_next"
        heads = config.linear_num_value_heads
        keys = config.linear_num_key_heads * self._size.key_size
        values = heads * self._size.value_size

        def projection(name: str, parts: list[int]) -> MergedColumnParallelLinear:
            return MergedColumnParallelLinear(
                config.hidden_size,
                [sum(parts)] if self._is_interleaved else parts,
                bias=False,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.{name}",
            )

        self.in_proj_qkvz = projection("in_proj_qkvz", [keys, keys, values, values])
        self.in_proj_ba = projection("in_proj_ba", [heads, heads])
        self.conv1d = Convolution([keys, keys, values], config.linear_conv_kernel_dim, False)
        self.A_log = sharded_parameter([heads], dtype=torch.float32)
        self.dt_bias = sharded_parameter([heads], dtype=torch.float32)
        self.norm = _NormThenGate(self._size.value_size, config.rms_norm_eps)
        self.out_proj = RowParallelLinear(
            values,
            config.hidden_size,
            bias=False,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.out_proj",
        )

    def rule(self) -> rules.Rule:
        decay_rate = -self.A_log.exp()
        return rules.GatedDeltaNet(self._size, self.conv1d.weight, None, decay_rate, self.dt_bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        projected, _ = self.in_proj_qkvz(hidden_states)
        gates, _ = self.in_proj_ba(hidden_states)
        keys = self._size.key_heads * self._size.key_size
        values = self._size.heads * self._size.value_size
        if self._is_interleaved:
            query, key, value, output_gate = self._by_input(projected, [keys, keys, values, values])
            joined = torch.cat([query, key, value], -1)
            gates = torch.cat(self._by_input(gates, [self._size.heads] * 2), -1)
        else:
            joined, output_gate = projected.split([2 * keys + values, values], -1)
        mixed = self.layer.run(joined, gates)
        gated = self.norm(mixed, output_gate.reshape(mixed.shape))
        output, _ = self.out_proj(gated.flatten(1))
        return output

    def _by_input(self, interleaved: Tensor, sizes: list[int]) -> list[Tensor]:
        """Split [tokens, sum(sizes)], in which each key head has its share of every input."""
        by_key_head = interleaved.reshape(len(interleaved), self._size.key_heads, -1)
        shares = by_key_head.split([size // self._size.key_heads for size in sizes], -1)
        return [share.flatten(1) for share in shares]


class _NormThenGate(nn.Module):
    """An RMS norm of each head, whose result is multiplied by the SiLU of a gate."""

    def __init__(self, head_size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(head_size), requires_grad=False)
        self._epsilon = epsilon

    def forward(self, heads: Tensor, gate: Tensor) -> Tensor:
        heads = heads.float()
        normed = heads * torch.rsqrt((heads * heads).mean(-1, keepdim=True) + self._epsilon)
        return (normed * self.weight.float() * functional.silu(gate.float())).to(gate.dtype)
