"""What the modules that replace vLLM's Gated DeltaNet and Mamba-2 have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.utils import set_weight_attrs

from hpu_attn.config.errors import InputError
from hpu_attn.engine.groups.recurrent import RecurrentLayer
from hpu_attn.ops.recurrent.rules import Rule


class RecurrentMixer(nn.Module, ABC):
    """The projections and the norm around one of the engine's recurrent layers."""

    layer: RecurrentLayer

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.ranks = get_tp_group().world_size
        # vLLM's attention layers are listed there too, so the list has the model's order.
        get_current_vllm_config().compilation_config.static_forward_context[prefix] = self

    @abstractmethod
    def rule(self) -> Rule:
        """Make the recurrence from this rank's weights."""

    def build_layer(self, dtype: torch.dtype) -> None:
        """Call it once the weights are loaded. `dtype` is the model's."""
        self.layer = RecurrentLayer(self.rule(), conv_dtype=dtype)

    def share_of(self, count: int, field: str) -> int:
        """Give how many of the heads or groups that this field counts are on each tensor rank."""
        if count % self.ranks:
            raise InputError(
                f"--tensor-parallel-size {self.ranks} does not divide its {field} of {count}."
            )
        return count // self.ranks


class Convolution(nn.Module):
    """Holds the weights of a causal convolution, which the engine's layer applies."""

    def __init__(self, parts: Sequence[int], width: int, has_bias: bool) -> None:
        """`parts` are the numbers of channels, over all ranks, of the inputs that it joins."""
        super().__init__()
        self.weight = sharded_parameter(parts, 1, width)
        self.bias = sharded_parameter(parts) if has_bias else None


def sharded_parameter(
    parts: Sequence[int], *other_axes: int, dtype: torch.dtype | None = None
) -> nn.Parameter:
    """Make a parameter whose first axis has this rank's share of each of these parts."""
    rows = sum(parts) // get_tp_group().world_size
    parameter = nn.Parameter(torch.empty(rows, *other_axes, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": partial(_load_shares, parts)})
    return parameter


def _load_shares(parts: Sequence[int], parameter: Tensor, stored: Tensor) -> None:
    expected = [sum(parts), *parameter.shape[1:]]
    if list(stored.shape) != expected:
        raise InputError(
            f"A recurrent layer in its checkpoint has a tensor of shape {[*stored.shape]}, where "
            f"its configuration gives {expected}."
        )
    group = get_tp_group()
    shares = [part.chunk(group.world_size)[group.rank_in_group] for part in stored.split([*parts])]
    parameter.data.copy_(torch.cat(shares))
