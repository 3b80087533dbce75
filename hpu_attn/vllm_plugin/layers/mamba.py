"""Mamba-2, as Granite 4.0-H has it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from hpu_attn.ops.recurrent import rules
from hpu_attn.ops.recurrent.states import StateSize
from hpu_attn.vllm_plugin.layers.recurrent import Convolution, RecurrentMixer, sharded_parameter


class Mamba2(RecurrentMixer):
    """Takes the place of vLLM's MambaMixer2, with the same names of weights.

    The heads of a group share B and C. Where there is one group, each tensor rank has a copy of it.
    """

    def __init__(
        self,
        *_: Any,
        hidden_size: int,
        ssm_state_size: int,
        conv_kernel_size: int,
        intermediate_size: int,
        use_conv_bias: bool,
        use_bias: bool,
        n_groups: int,
        num_heads: int,
        head_dim: int,
        rms_norm_eps: float,
        quant_config: Any,
        prefix: str,
        **others: Any,
    ) -> None:
        prefix = prefix.removesuffix(".mixer") + ".mamba"  # Quantizations go by the stored name.
        super().__init__(prefix)
        self._copies = self.ranks if n_groups == 1 else 1
        self._size = StateSize(
            key_heads=self.share_of(n_groups * self._copies, "mamba_n_groups"),
            heads=self.share_of(num_heads, "mamba_n_heads"),
            key_size=ssm_state_size,
            value_size=head_dim,
            conv_width=conv_kernel_size,
        )
        of_groups = n_groups * self._copies * ssm_state_size
        convolved = [intermediate_size, of_groups, of_groups]
        self.in_proj = MergedColumnParallelLinear(
            hidden_size,
            [intermediate_size, *convolved, num_heads],
            bias=use_bias,
            quant_config=quant_config,
            prefix=f"{prefix}.in_proj",
        )
        self.conv1d = Convolution(convolved, conv_kernel_size, use_conv_bias)
        # Granite's loader puts the checkpoint's A_log here, as it is stored.
        self.A = sharded_parameter([num_heads], dtype=torch.float32)
        self.D = sharded_parameter([num_heads], dtype=torch.float32)
        self.dt_bias = sharded_parameter([num_heads], dtype=torch.float32)
        self.norm = _GateThenNorm(intermediate_size, n_groups, rms_norm_eps)
        self.out_proj = RowParallelLinear(
            intermediate_size,
            hidden_size,
            bias=use_bias,
            quant_config=quant_config,
            prefix=f"{prefix}.out_proj",
        )

    @property
    def copies_of_parts(self) -> list[int]:
        """How many tensor ranks hold the same rows, for each part of `in_proj`."""
        return [1, 1, self._copies, self._copies, 1]

    def with_copied_groups(self, name: str, stored: Tensor) -> Tensor:
        """Give a stored tensor the rows of B and C for each rank. `name` is within this module."""
        channels = self._size.heads * self._size.value_size * self.ranks
        first_rows = {"in_proj": 2 * channels, "conv1d": channels}
        first = first_rows.get(name.partition(".")[0])
        if self._copies == 1 or first is None or name.endswith("input_scale"):
            return stored
        middle = first + self._size.key_size
        end = middle + self._size.key_size
        copies_of_b = [stored[first:middle]] * self._copies
        copies_of_c = [stored[middle:end]] * self._copies
        return torch.cat([stored[:first], *copies_of_b, *copies_of_c, stored[end:]])

    def rule(self) -> rules.Rule:
        conv = self.conv1d
        return rules.Mamba2(self._size, conv.weight, conv.bias, -self.A.exp(), self.dt_bias, self.D)

    def forward(self, hidden_states: Tensor) -> Tensor:
        projected, _ = self.in_proj(hidden_states)
        size = self._size
        widths = [size.heads * size.value_size, size.channels, size.heads]
        gate, joined, time_steps = projected.split(widths, -1)
        mixed = self.layer.run(joined, time_steps)
        output, _ = self.out_proj(self.norm(mixed.flatten(1), gate))
        return output


class _GateThenNorm(nn.Module):
    """Multiplies by the SiLU of a gate, and then takes the RMS norm of each group's channels."""

    def __init__(self, channels: int, groups: int, epsilon: float) -> None:
        super().__init__()
        self.weight = sharded_parameter([channels])
        self._group_size = channels // groups
        self._epsilon = epsilon
        # A rank has whole groups, or a part of the only one.
        self.spans_ranks = groups == 1 and get_tp_group().world_size > 1

    def forward(self, mixed: Tensor, gate: Tensor) -> Tensor:
        gated = mixed.float() * functional.silu(gate.float())
        by_group = gated.reshape(-1, min(self._group_size, gated.shape[-1]))
        squares = (by_group * by_group).sum(-1, keepdim=True)
        if self.spans_ranks:
            squares = tensor_model_parallel_all_reduce(squares)
        normed = by_group * torch.rsqrt(squares / self._group_size + self._epsilon)
        return (normed.view_as(gated) * self.weight.float()).to(gate.dtype)
