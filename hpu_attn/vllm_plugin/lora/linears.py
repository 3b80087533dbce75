"""Adds LoRA to a model's linear layers, over whatever method they multiply by."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers import linear
from vllm.model_executor.models.interfaces import supports_lora

from hpu_attn.config.errors import InputError
from hpu_attn.engine.adapters import Adapters
from hpu_attn.ops.lora import LowRank
from hpu_attn.pool.keys import digest_of
from hpu_attn.vllm_plugin.layers.latent import latent_attentions
from hpu_attn.vllm_plugin.layers.mamba import Mamba2
from hpu_attn.vllm_plugin.layers.trial import TRIAL_TOKENS
from hpu_attn.vllm_plugin.lora.files import Factors, read_adapter
from hpu_attn.vllm_plugin.lora.naming import Naming, StoredModule
from hpu_attn.vllm_plugin.lora.registry import Outcome
from hpu_attn.vllm_plugin.versions.wrapping import replace

# Not their subclasses, which may divide their weights among the ranks in another way.
_LINEARS = (
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.ReplicatedLinear,
    linear.RowParallelLinear,
)
_PLAIN_SUBCLASSES = ("DeepSeekV2FusedQkvAProjLinear", "GateLinear")  # These do not.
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


class _Part(NamedTuple):
    """One part of a layer's output, such as its keys."""

    size: int  # over all ranks
    rows: slice  # that this rank holds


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
        self._rank = lora.max_lora_rank
        self._dtype = config.model_config.dtype
        self._naming = Naming(model, config.model_config.hf_text_config)
        self._is_unused = getattr(model, "is_in_a_tower", None)
        self._shares: dict[str, list[_Share]] = {}
        self._left_out: set[str] = set()  # by --lora-target-modules
        self.adapters = Adapters(lora.max_loras, [])
        absorbed = {latent.expansion: latent for latent in latent_attentions(model)}
        mixers = [module for module in model.modules() if isinstance(module, Mamba2)]
        copies = {mixer.in_proj: mixer.copies_of_parts for mixer in mixers}
        for name, layer in layers.items():
            modules = self._naming.modules_of(name, len(layer.output_partition_sizes))
            names = [module.name for module in modules]
            leaves = [name.rpartition(".")[2] for name in names]
            if lora.target_modules and {name, *leaves}.isdisjoint(lora.target_modules):
                self._left_out.update(names)
                continue
            weights = self._add(layer, _parts(layer, copies.get(layer)), modules, device)
            if layer in absorbed:
                absorbed[layer].adapt(weights, self.adapters.entry)
            else:
                replace(layer, "quant_method", _Adapted(layer.quant_method, weights, self.adapters))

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
                    self._fill(adapter[share.layer], share, name, factors)
        except InputError as error:
            return Outcome(error=str(error))
        except Exception as error:  # Of the disk or the hub, or for a value of an odd type.
            return Outcome(error=f"{error!r:.300}.")
        if self._naming.keys_may_be_values and any(name.endswith("k_proj") for name in modules):
            # A pool may hold entries under the plain digest whose values lack the adapter.
            digest = digest_of({"adapter": digest, "attention_k_eq_v": True})
        self.adapters.on_host.setdefault(digest, adapter)
        return Outcome(digest, unplaced)

    def _shares_of(self, module: str) -> list[_Share]:
        """`module` is named as in the adapter. One of another pipeline stage has no shares."""
        leaf = module.rpartition(".")[2]
        if leaf in _LM_HEADS:
            raise InputError(
                f"it changes {module}, and the LM head takes no adapter. Merge the adapter into "
                "the model, and serve that."
            )
        name = self._naming.in_vllms_form(module)
        if name in self._left_out:
            raise InputError(
                f"it changes {module}, which --lora-target-modules leaves out. Add {leaf} there."
            )
        return self._shares.get(name, [])

    def _add(
        self, layer: Any, parts: list[_Part], modules: list[StoredModule], device: torch.device
    ) -> LowRank:
        """Give the layer's slots, and note which of each module's weight belongs there."""
        columns = slice(0, layer.input_size)
        if isinstance(layer, linear.RowParallelLinear):
            columns = _piece(layer.tp_rank, layer.input_size_per_partition)
        index = len(self.adapters.on_device)
        for module in modules:
            shape = (sum(parts[i].size for i in module.parts), layer.input_size)
            shares = self._shares.setdefault(module.name, [])
            start = 0
            for i in module.parts:
                rows = slice(start + parts[i].rows.start, start + parts[i].rows.stop)
                shares.append(_Share(index, i, shape, rows, columns))
                start += parts[i].size
        sizes = columns.stop - columns.start, layer.output_partition_sizes
        stored = LowRank.zeros(self.adapters.slots, self._rank, *sizes, self._dtype, device)
        self.adapters.on_device.append(stored)
        return stored

    def _fill(self, target: LowRank, share: _Share, name: str, factors: Factors) -> None:
        a, b = factors
        if (shape := (len(b), a.shape[1])) != share.shape:
            raise InputError(
                f"it gives {name} the shape {shape}, where the model has {share.shape}. Check "
                "which model it was trained on."
            )
        b = self._naming.in_vllms_order(name, b)
        target.a[0, share.part, : len(a)] = a[:, share.columns]
        target.b[share.part][0, : len(a)] = b[share.rows].t()


@contextmanager
def watching_linears(model: Any, config: VllmConfig) -> Iterator[dict[str, Any]]:
    """Collects the layers that an adapter can change, from a trial forward pass within it.

    Those are called with a row for each token, in the model's dtype. So an adapter for a layer that
    the model skips, or whose weight it reads directly, is refused rather than ignored. Only latent
    attention applies an adapter to the weight that it has absorbed.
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
    names = {layer: name for name, layer in model.named_modules() if _is_plain(layer)}
    for latent in latent_attentions(model):
        called[names[latent.expansion]] = latent.expansion

    def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = (*args, *kwargs.values())[0]
        dtype = config.model_config.dtype
        has_dtype = isinstance(x, Tensor) and x.dtype == layer.params_dtype == dtype
        if has_dtype and x.shape[:-1].numel() == TRIAL_TOKENS:
            called[names[layer]] = layer

    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in names]
    yield called
    for hook in hooks:
        hook.remove()


def _is_plain(layer: Any) -> bool:
    return type(layer) in _LINEARS or type(layer).__name__ in _PLAIN_SUBCLASSES


def _parts(layer: Any, copies: list[int] | None) -> list[_Part]:
    """`copies` says how many ranks hold the same rows of each part, if the layer does not."""
    sizes = layer.output_partition_sizes
    if not isinstance(layer, linear.ColumnParallelLinear):
        return [_Part(size, slice(0, size)) for size in sizes]
    copies = copies or [1] * len(sizes)
    if isinstance(layer, linear.QKVParallelLinear):  # Several ranks may hold one KV head.
        copies[1:] = [layer.num_kv_head_replicas] * 2
    return [
        _Part(size * layer.tp_size // count, _piece(layer.tp_rank // count, size))
        for size, count in zip(sizes, copies, strict=True)
    ]


def _piece(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)
