"""Which modules of a checkpoint, and so of an adapter, make up one of vLLM's linear layers."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.models.utils import extract_layer_index
from vllm.model_executor.utils import get_packed_modules_mapping

from hpu_attn.vllm_plugin.versions.models import names_in

_PARTS_OF_MODULE = {"in_proj_qkv": 3}  # Qwen3.5's. Any other module is one part of a fused layer.
# transformers renames these modules of some checkpoints as it loads them, and vLLM does not.
_STORED_NAMES = {".mlp.gate.": ".block_sparse_moe.gate.", ".shared_experts.": ".shared_expert."}


class StoredModule(NamedTuple):
    name: str  # in vLLM's form, but not joined with the layer's other modules
    parts: range  # of the layer's output


class Naming:
    def __init__(self, model: Any, text_config: Any) -> None:
        self._packed = get_packed_modules_mapping(model)
        self._rename = names_in(model)
        weight_names = " ".join(name for name, _ in model.named_parameters())
        self._stored_names = {
            loaded: stored for loaded, stored in _STORED_NAMES.items() if stored in weight_names
        }
        self._text_config = text_config
        self.keys_may_be_values = getattr(text_config, "attention_k_eq_v", False)
        self._reordering_model: Any = next(
            (inner for inner in model.modules() if hasattr(inner, "permute_qk_weight_for_rotary")),
            None,
        )

    def modules_of(self, layer_name: str, num_parts: int) -> list[StoredModule]:
        """A checkpoint may have a fused layer as one module, or as one for each part."""
        parent, _, leaf = layer_name.rpartition(".")
        leaves = self._packed.get(leaf, [])
        if leaf == "qkv_proj" and self._keys_are_values(layer_name):
            leaves = ["q_proj", "k_proj", "k_proj"]
        separate = []
        start = 0
        for part_leaf in leaves:
            stop = start + _PARTS_OF_MODULE.get(part_leaf, 1)
            separate.append(StoredModule(f"{parent}.{part_leaf}", range(start, stop)))
            start = stop
        whole = StoredModule(layer_name, range(num_parts))
        if start != num_parts or leaves == [leaf]:
            return [whole]
        return [whole, *separate]

    def in_vllms_form(self, module: str) -> str:
        """`module` is named as in an adapter. The result is empty if vLLM leaves it out."""
        renamed = self._rename([f"{module}.weight"]) or [""]
        name = renamed[0]
        for loaded, stored in self._stored_names.items():
            name = name.replace(loaded, stored)
        return name.removesuffix(".weight")

    def in_vllms_order(self, module: str, rows: Tensor) -> Tensor:
        """vLLM reorders the rows of Llama 4's queries and keys as it loads them."""
        if self._reordering_model is None:
            return rows
        _, reordered = self._reordering_model.permute_qk_weight_for_rotary(f"{module}.weight", rows)
        return reordered

    def _keys_are_values(self, name: str) -> bool:
        """In such a layer of Gemma 4, vLLM holds k_proj twice: for the keys and for the values."""
        if not self.keys_may_be_values:
            return False
        return self._text_config.layer_types[extract_layer_index(name)] == "full_attention"
