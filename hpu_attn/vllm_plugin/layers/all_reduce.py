"""Joins each all-reduce of a tensor-parallel layer with the residual and the norm after it."""

from itertools import pairwise
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hpu_attn.comm.all_reduce import all_reduce_norm, all_reduce_norm_fp8
from hpu_attn.vllm_plugin.layers.fp8_linears import Fp8Linears
from hpu_attn.vllm_plugin.versions.models import pre_norm_stacks
from hpu_attn.vllm_plugin.versions.wrapping import replace

_READERS = {"input_layernorm": "self_attn.qkv_proj", "post_attention_layernorm": "mlp.gate_up_proj"}


class AllReduceNorm(nn.Module):
    """Stands in for an RMSNorm whose input has not been summed over the ranks yet."""

    def __init__(self, norm: nn.Module, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight: Tensor = norm.weight  # type: ignore[assignment]
        self._eps: float = norm.variance_epsilon  # type: ignore[assignment]
        self._group = group
        self._fp8_max: float | None = None

    def round_to_fp8(self, scale: Tensor, maximum: float) -> None:
        """From now on the result is divided by `scale`, and in FP8."""
        self.scale = scale
        self._fp8_max = maximum

    def forward(self, partial: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        inputs = partial, residual, self.weight, self._eps, self._group
        if self._fp8_max:
            return all_reduce_norm_fp8(*inputs, scale=self.scale, fp8_max=self._fp8_max)
        return all_reduce_norm(*inputs)


def fuse_all_reduces(model: nn.Module, across_layers: bool) -> int:
    """Move each all-reduce that a residual and RMSNorm follow into that norm. Returns how many.

    Without `across_layers`, a layer's last all-reduce stays in that layer. hpu_backend crashes on
    a graph that begins with an all-reduce, as that of the next layer would.
    """
    if get_tp_group().world_size == 1:
        return 0
    body = getattr(model, "model", None)
    known = pre_norm_stacks()
    # Not a subclass, which may do more between the two.
    if not (layers := [x for x in getattr(body, "layers", ()) if type(x) in known.values()]):
        return 0
    sites = [(layer.self_attn.o_proj, layer, "post_attention_layernorm") for layer in layers]
    # Another body may read a layer's output itself, as MiMo's does instead of calling its norm.
    if across_layers and type(body) in known:
        sites += [(one.mlp.down_proj, after, "input_layernorm") for one, after in pairwise(layers)]
        if get_pp_group().is_last_rank:
            sites.append((layers[-1].mlp.down_proj, body, "norm"))
    for projection, owner, name in sites:
        # vLLM adds a bias on one rank only, so the sum is right.
        replace(projection, "reduce_results", False)
        replace(owner, name, AllReduceNorm(getattr(owner, name), get_tp_group().device_group))
    return len(sites)


def round_in_all_reduces(model: nn.Module) -> int:
    """Let each fused all-reduce give FP8 where its one reader has a static scale. Returns how many.

    Call it after `fuse_all_reduces`, and only if nothing else, such as LoRA, reads those inputs.
    """
    count = 0
    for layer in model.modules():
        for name, path in _READERS.items():
            if isinstance(norm := getattr(layer, name, None), AllReduceNorm):
                reader: Any = layer.get_submodule(path)
                if isinstance(reader.quant_method, Fp8Linears) and reader.input_scale is not None:
                    norm.round_to_fp8(reader.input_scale, reader.quant_method.scheme.maximum)
                    count += 1
    return count


def copy_summed_embeddings(model: nn.Module) -> None:
    """Let nothing but a copy read the embedding's all-reduce, for a step compiled as one graph.

    hpu_backend waits for an all-reduce just before the last recipe that reads it, and crashes if an
    earlier one does too. The embedding is read by the first norm, and again as the residual.
    """
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and module.tp_size > 1:
            module.register_forward_hook(lambda module, inputs, output: output.clone())
