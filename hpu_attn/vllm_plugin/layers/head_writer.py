"""Makes of a draft head's module one that only stores its K and V. The two share their weights."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from torch import Tensor, nn

from hpu_attn.engine.groups.paged import AttentionLayer


class _Storing(nn.Module):
    """Stands in for vLLM's Attention."""

    def __init__(self, layer: AttentionLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Tensor:
        layer = self.layer
        by_head = (len(key), layer.num_kv_heads, -1)
        layer.store(key.reshape(by_head), value.reshape(by_head))
        return query.new_zeros(len(key), layer.num_heads * (layer.kv_lora_rank or layer.head_size))


class _NoProjection(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def forward(self, attended: Tensor) -> tuple[Tensor, None]:
        return attended.new_zeros(len(attended), self._width), None


class _NoMlp(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states


def writer_of(head: nn.Module, attention: Any) -> nn.Module:
    """`attention` is the head's one Attention. What follows it in its layer is left out."""
    [layer] = [module for module in head.modules() if hasattr(module, "self_attn")]
    projection = layer.get_submodule("self_attn.o_proj")
    stand_ins = {
        attention: _Storing(attention.impl.layer),
        projection: _NoProjection(projection.output_size),  # type: ignore[arg-type]
        layer.get_submodule("mlp"): _NoMlp(),
    }
    return _with_stand_ins(head, stand_ins)


def _with_stand_ins(module: nn.Module, stand_ins: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Copy only the modules that hold one of them."""
    if module in stand_ins:
        return stand_ins[module]
    if stand_ins.keys().isdisjoint(module.modules()):
        return module
    twin = copy(module)
    twin._modules = dict(module._modules)
    for name, child in module.named_children():
        twin._modules[name] = _with_stand_ins(child, stand_ins)
    return twin
