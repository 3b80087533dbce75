"""Measures the weights and collectives of one of vLLM's models, for the model of a card's time.

The tensor ranks derive their buckets from the result, so it counts only what is the same on all.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.cost.expert_gathering import (
    most_gathered_biased_tokens,
    most_gathered_int4_tokens,
    most_gathered_tokens,
)
from hpu_attn.cost.model_size import ExpertsSize, ModelSize, Weights
from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.vllm_plugin.layers.experts import Mixture
from hpu_attn.vllm_plugin.layers.gpt_oss_experts import GptOssExpertsMethod
from hpu_attn.vllm_plugin.layers.int4_layers import Int4Linears
from hpu_attn.vllm_plugin.layers.mamba import Mamba2
from hpu_attn.vllm_plugin.layers.recurrent import RecurrentMixer
from hpu_attn.vllm_plugin.translation.pooling import is_pooling

# MiniMax normalises its queries and keys over all ranks' heads, with one all-reduce for the two.
_NORM_OVER_RANKS = "MiniMaxText01RMSNormTP"
# How often a Gaudi is taken to move a widened weight. One of int4 is written and then read.
_INT4_PASSES = 2
# Habana's operator takes some 170 us for each of gpt-oss's experts on a Gaudi 2, in the tables of
# thediymaker/gaudi-cookbook's docs/kernels/mxfp4-moe.md. That is as long as so many passes take.
_MXFP4_PASSES = 7


def measure(model: Any, config: VllmConfig) -> ModelSize:
    """Give the size without attention and states.

    Call it before all-reduces are fused or linears packed.
    """
    modules = list(model.modules())
    dtype = config.model_config.dtype
    tensor_ranks = config.parallel_config.tensor_parallel_size
    layers = sum(isinstance(module, Attention | RecurrentMixer) for module in modules)
    linears = [module for module in modules if isinstance(module, LinearBase | nn.Linear)]
    lm_head = Weights()
    sent_bytes = 0
    if get_pp_group().is_last_rank:
        heads = [] if is_pooling(config.model_config) else [_lm_head(modules)]
        lm_head = _weights_of(heads, dtype.itemsize)
    else:
        sent = model.make_empty_intermediate_tensors(1, dtype, "meta").tensors
        sent_bytes = sum(tensor.nbytes for tensor in sent.values())
    return ModelSize(
        attention=(),
        layers=max(layers, 1),
        linears=_weights_of(linears, dtype.itemsize),
        lm_head=lm_head,
        experts=_experts(modules, dtype.itemsize),
        hidden_bytes=config.model_config.get_hidden_size() * dtype.itemsize,
        tensor_ranks=tensor_ranks,
        # A layer that sums its attention and its MLP at once, as Falcon's does, has no such module.
        all_reduces=max(_all_reduces(modules), layers) if tensor_ranks > 1 else 0,
        sent_bytes=sent_bytes,
    )


def _weights_of(layers: Sequence[Any], itemsize: int) -> Weights:
    """Where only some of the layers multiply in FP8, most of the parameters decide."""
    packed = [layer for layer in layers if _is_int4(layer)]
    plain = [layer for layer in layers if not _is_int4(layer)]
    shapes = [(layer.quant_method.rows, layer.quant_method.columns) for layer in packed]
    in_int4 = sum(rows * columns for rows, columns in shapes)
    parameters = in_int4 + sum(layer.weight.numel() for layer in plain)
    shapes += [layer.weight.shape for layer in plain]
    stored_bytes = sum(layer.weight.nbytes for layer in plain) + sum(map(_packed_bytes, packed))
    is_gaudi = bool(packed) and has_fused_layers(packed[0].weight.device)
    in_fp8 = sum(layer.weight.numel() for layer in layers if _multiplies_in_fp8(layer))
    return Weights(
        parameters=parameters,
        stored_bytes=stored_bytes,
        in_fp8=2 * in_fp8 > parameters,
        activation_bytes=sum(map(sum, shapes)) * itemsize,
        widening_bytes=_INT4_PASSES * in_int4 * itemsize if is_gaudi else 0,
    )


def _is_int4(layer: Any) -> bool:
    return isinstance(getattr(layer, "quant_method", None), Int4Linears)


def _packed_bytes(layer: nn.Module) -> int:
    """Those of its four-bit weights, with their scales and zero points."""
    parameters = layer.named_parameters(recurse=False)
    return sum(tensor.nbytes for name, tensor in parameters if "weight" in name)


def _multiplies_in_fp8(layer: Any) -> bool:
    method = getattr(layer, "quant_method", None)
    if isinstance(method, GptOssExpertsMethod):
        return method.fp8_maximum is not None
    scheme = getattr(method, "scheme", None)
    return scheme is not None and scheme.input_maximum is not None


def _lm_head(modules: Sequence[nn.Module]) -> nn.Module:
    """A model with tied weights may have only its embedding, which is its largest table."""
    heads = [module for module in modules if isinstance(module, ParallelLMHead)]
    tables = [module for module in modules if isinstance(module, VocabParallelEmbedding)]
    return max(heads or tables, key=lambda table: table.weight.numel())


def _all_reduces(modules: Sequence[Any]) -> int:
    count = sum(type(module).__name__ == _NORM_OVER_RANKS for module in modules) // 2
    count += sum(isinstance(module, Mamba2) and module.norm.spans_ranks for module in modules)
    for module in modules:
        if isinstance(module, RowParallelLinear):
            count += module.reduce_results and module.tp_size > 1
        elif isinstance(module, Mixture):
            count += module.sums_ranks
        elif type(module) is VocabParallelEmbedding:
            count += 1
    return count


def _experts(modules: Sequence[nn.Module], itemsize: int) -> ExpertsSize | None:
    """The first layer of experts stands for all."""
    mixtures: list[Any] = [module for module in modules if isinstance(module, Mixture)]
    if not mixtures:
        return None
    config = mixtures[0].moe_config
    top_k = mixtures[0].router.top_k
    routed = mixtures[0].routed_experts
    stored = routed.w2_weight.dtype
    is_gaudi = has_fused_layers(routed.w2_weight.device)
    inner = config.intermediate_size_per_partition
    parameters = 3 * inner * config.hidden_dim
    stored_bytes = parameters * stored.itemsize
    passes = 0
    if not stored.is_floating_point:
        stored_bytes = _packed_bytes(routed) // len(routed.w2_weight)
        passes = _MXFP4_PASSES if config.has_bias else _INT4_PASSES
    expert = Weights(
        parameters=parameters,
        stored_bytes=stored_bytes,
        in_fp8=stored == FP8 and _multiplies_in_fp8(routed),
        activation_bytes=(3 * inner + 2 * config.hidden_dim) * itemsize,
        widening_bytes=passes * parameters * itemsize if is_gaudi else 0,
    )
    held = ceil_div(config.num_experts, config.ep_size)  # Some ranks may hold one fewer.
    runs_every_expert = is_gaudi and config.has_bias and stored.itemsize > 1
    widens_every_expert = is_gaudi and stored == torch.int32
    gathered_tokens = 0
    if runs_every_expert:
        gathered_tokens = most_gathered_biased_tokens(top_k, held)
    elif widens_every_expert:
        gathered_tokens = most_gathered_int4_tokens(top_k, held)
    elif is_gaudi and stored == FP8:
        gathered_tokens = most_gathered_tokens(top_k, held)
    return ExpertsSize(
        layers=len(mixtures),
        total=config.num_experts,
        held=held,
        top_k=top_k,
        expert=expert,
        most_gathered_tokens=gathered_tokens,
        runs_every_expert=runs_every_expert,
        widens_every_expert=widens_every_expert,
    )
