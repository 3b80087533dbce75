"""Adds LoRA to a model's linear layers, over whatever method they multiply by."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers import linear
from vllm.model_executor.models.interfaces import supports_lora
from vllm.model_executor.models.utils import extract_layer_index
from vllm.model_executor.utils import get_packed_modules_mapping

from hpu_attn.config.errors import InputError
from hpu_attn.engine.adapters import Adapters
from hpu_attn.ops.lora import LowRank
from hpu_attn.pool.keys import digest_of
from hpu_attn.vllm_plugin.layers.trial import TRIAL_TOKENS
from hpu_attn.vllm_plugin.lora.files import Factors, read_adapter
from hpu_attn.vllm_plugin.lora.registry import Outcome
from hpu_attn.vllm_plugin.versions.models import names_in
from hpu_attn.vllm_plugin.versions.wrapping import replace

# Not their subclasses, which may divide their weights among the ranks in another way.
_LINEARS = (
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.ReplicatedLinear,
    linear.RowParallelLinear,
)
_LM_HEADS = ("lm_head", "embed_out")


class _Adapted(NamedTuple):
    """Stands in for a layer's `quant_method`, so the update comes before any all-reduce."""

    method: Any
    weights: LowRank
    adapters: Adapters

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self.method.apply(layer, x, bias)
        mask = self.adapters.entry.read()
        return output + self.weights.update(x.reshape(len(mask), -1), mask).view(output.shape)


class _Share(NamedTuple):
    """Which of a checkpoint's module is one part of a layer's output on this rank."""

    layer: int  # among the adapted ones
    part: int
    shape: tuple[int, int]  # of the module's whole weight
    rows: slice
    columns: slice


class AdaptedModel:
    """This rank's adapted layers. It loads adapters to the host, and the engine takes them on."""

    def __init__(
        self, model: Any, layers: Mapping[str, Any], config: VllmConfig, device: torch.device
    ) -> None:
        lora = config.lora_config
        packed = get_packed_modules_mapping(model)
        self._rank = lora.max_lora_rank
        self._dtype = config.model_config.dtype
        self._rename = names_in(model)
        self._is_unused = getattr(model, "is_in_a_tower", None)
        self._text_config = config.model_config.hf_text_config
        self._keys_may_be_values = getattr(self._text_config, "attention_k_eq_v", False)
        self._shares: dict[str, list[_Share]] = {}
        self._left_out: set[str] = set()  # by --lora-target-modules
        self.adapters = Adapters(lora.max_loras, [])
        for name, layer in layers.items():
            parent, _, leaf = name.rpartition(".")
            parts = packed.get(leaf, [])
            if leaf == "qkv_proj" and self._keys_are_values(name):
                parts = ["q_proj", "k_proj", "k_proj"]
            part_names = [f"{parent}.{part}" for part in parts]
            if lora.target_modules and {name, leaf, *parts}.isdisjoint(lora.target_modules):
                self._left_out.update([name, *part_names])
            else:
                self._add(layer, name, part_names, device)

    def load(self, path: str) -> Outcome:
        """It raises nothing: after an error in one rank, the others' answers are out of step."""
        try:
            digest, modules = read_adapter(path, self._rank, self._dtype, self._is_unused)
            adapter = self.adapters.blank()
            unplaced = []
            filled = set[tuple[int, int]]()
            for name, factors in modules.items():
                if not (shares := self._shares_of(name)):
                    unplaced.append(name)
                for share in shares:
                    if share[:2] in filled:
                        raise InputError(f"{name} and another of its modules are the same layer.")
                    filled.add(share[:2])
                    _fill(adapter[share.layer], share, name, factors)
        except InputError as error:
            return Outcome(error=str(error))
        except Exception as error:  # Of the disk or the hub, or for a value of an odd type.
            return Outcome(error=f"{error!r:.300}.")
        if self._keys_may_be_values and any(name.endswith("k_proj") for name in modules):
            # A pool may hold entries under the plain digest whose values lack the adapter.
            digest = digest_of({"adapter": digest, "attention_k_eq_v": True})
        self.adapters.on_host.setdefault(digest, adapter)
        return Outcome(digest, unplaced)

    def _keys_are_values(self, name: str) -> bool:
        """In such a layer of Gemma 4, vLLM holds k_proj twice: for the keys and for the values."""
        if not self._keys_may_be_values:
            return False
        return self._text_config.layer_types[extract_layer_index(name)] == "full_attention"

    def _shares_of(self, module: str) -> list[_Share]:
        """`module` is named as in the adapter. One of another pipeline stage has no shares."""
        leaf = module.rpartition(".")[2]
        if leaf in _LM_HEADS:
            raise InputError(
                f"it changes {module}, and the LM head takes no adapter. Merge the adapter into "
                "the model, and serve that."
            )
        renamed = self._rename([f"{module}.weight"]) or [""]
        name = renamed[0].removesuffix(".weight")
        if name in self._left_out:
            raise InputError(
                f"it changes {module}, which --lora-target-modules leaves out. Add {leaf} there."
            )
        return self._shares.get(name, [])

    def _add(self, layer: Any, name: str, part_names: list[str], device: torch.device) -> None:
        """A checkpoint may have a fused layer as one module, or as one for each part."""
        inputs = layer.input_size
        columns = slice(0, layer.input_size)
        if isinstance(layer, linear.RowParallelLinear):
            columns = _piece(layer.tp_rank, layer.input_size_per_partition)
        parts = _parts(layer)
        index = len(self.adapters.on_device)
        start = 0
        total = sum(size for size, _ in parts)
        for i, (size, rows) in enumerate(parts):
            in_whole = slice(start + rows.start, start + rows.stop)
            whole = _Share(index, i, (total, inputs), in_whole, columns)
            self._shares.setdefault(name, []).append(whole)
            if len(part_names) == len(parts) and part_names != [name]:
                part = whole._replace(shape=(size, inputs), rows=rows)
                self._shares.setdefault(part_names[i], []).append(part)
            start += size
        sizes = columns.stop - columns.start, layer.output_partition_sizes
        stored = LowRank.zeros(self.adapters.slots, self._rank, *sizes, self._dtype, device)
        self.adapters.on_device.append(stored)
        replace(layer, "quant_method", _Adapted(layer.quant_method, stored, self.adapters))


@contextmanager
def watching_linears(model: Any, config: VllmConfig) -> Iterator[dict[str, Any]]:
    """Collects the layers that an adapter can change, from a trial forward pass within it.

    Those are called with a row for each token, in the model's dtype. So an adapter for a layer that
    the model skips, or whose weight it reads directly, is refused rather than ignored.
    """
    called: dict[str, Any] = {}
    if not config.lora_config:
        yield called
        return
    if not supports_lora(model):
        raise InputError(
            "vLLM's code for it does not support LoRA (--enable-lora). Merge the adapter into the "
            "model, and serve that."
        )
    names = {layer: name for name, layer in model.named_modules() if type(layer) in _LINEARS}

    def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = (*args, *kwargs.values())[0]
        is_plain = isinstance(x, Tensor) and x.dtype == config.model_config.dtype
        if is_plain and x.shape[:-1].numel() == TRIAL_TOKENS:
            called[names[layer]] = layer

    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in names]
    yield called
    for hook in hooks:
        hook.remove()


def _parts(layer: Any) -> list[tuple[int, slice]]:
    """For each part of the layer's output: its size over all ranks, and this rank's rows of it."""
    sizes = layer.output_partition_sizes
    if not isinstance(layer, linear.ColumnParallelLinear):
        return [(size, slice(0, size)) for size in sizes]
    copies = [1] * len(sizes)
    if isinstance(layer, linear.QKVParallelLinear):  # Several ranks may hold one KV head.
        copies[1:] = [layer.num_kv_head_replicas] * 2
    return [
        (size * layer.tp_size // count, _piece(layer.tp_rank // count, size))
        for size, count in zip(sizes, copies, strict=True)
    ]


def _piece(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)


def _fill(target: LowRank, share: _Share, name: str, factors: Factors) -> None:
    a, b = factors
    if (shape := (len(b), a.shape[1])) != share.shape:
        raise InputError(
            f"it gives {name} the shape {shape}, where the model has {share.shape}. Check which "
            "model it was trained on."
        )
    target.a[0, share.part, : len(a)] = a[:, share.columns]
    target.b[share.part][0, : len(a)] = b[share.rows].t()
