"""Measures the weights and collectives of one of vLLM's models, for the model of a card's time.

The tensor ranks derive their buckets from the result, so it counts only what is the same on all.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.cost.expert_gathering import most_gathered_biased_tokens, most_gathered_tokens
from hpu_attn.cost.model_size import ExpertsSize, ModelSize, Weights
from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.vllm_plugin.layers.experts import Mixture
from hpu_attn.vllm_plugin.layers.mamba import Mamba2
from hpu_attn.vllm_plugin.layers.recurrent import RecurrentMixer
from hpu_attn.vllm_plugin.translation.pooling import is_pooling

# MiniMax normalises its queries and keys over all ranks' heads, with one all-reduce for the two.
_NORM_OVER_RANKS = "MiniMaxText01RMSNormTP"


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
    parameters = sum(layer.weight.numel() for layer in layers)
    in_fp8 = sum(layer.weight.numel() for layer in layers if _multiplies_in_fp8(layer))
    return Weights(
        parameters=parameters,
        stored_bytes=sum(layer.weight.nbytes for layer in layers),
        in_fp8=2 * in_fp8 > parameters,
        activation_bytes=sum(sum(layer.weight.shape) for layer in layers) * itemsize,
    )


def _multiplies_in_fp8(layer: Any) -> bool:
    scheme = getattr(getattr(layer, "quant_method", None), "scheme", None)
    return scheme is not None and scheme.input_maximum is not None


def _lm_head(modules: Sequence[nn.Module]) -> nn.Module:
    """A model with tied weights may have only its embedding, which is its largest table."""
    heads = [module for module in modules if isinstance(module, ParallelLMHead)]
    tables = [module for module in modules if isinstance(module, VocabParallelEmbedding)]
    return max(heads or tables, key=lambda table: table.weight.numel())


def _all_reduces(modules: Sequence[Any]) -> int:
    count = sum(type(module).__name__ == _NORM_OVER_RANKS for module in modules) // 2
    count += sum(isinstance(module, Mamba2) for module in modules)  # Its norm is over all ranks.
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
    matrices = [routed.w13_weight, routed.w2_weight]  # Each is [experts, rows, columns].
    parameters = sum(matrix.shape[1] * matrix.shape[2] for matrix in matrices)
    stored_itemsize = routed.w2_weight.element_size()
    expert = Weights(
        parameters=parameters,
        stored_bytes=parameters * stored_itemsize,
        in_fp8=stored_itemsize == 1 and _multiplies_in_fp8(routed),
        activation_bytes=sum(matrix.shape[1] + matrix.shape[2] for matrix in matrices) * itemsize,
    )
    held = ceil_div(config.num_experts, config.ep_size)  # Some ranks may hold one fewer.
    is_gaudi = has_fused_layers(routed.w2_weight.device)
    gathered_tokens = 0
    if is_gaudi and config.has_bias:
        gathered_tokens = most_gathered_biased_tokens(top_k, held)
    elif is_gaudi and stored_itemsize == 1:
        gathered_tokens = most_gathered_tokens(top_k, held)
    return ExpertsSize(
        layers=len(mixtures),
        total=config.num_experts,
        held=held,
        top_k=top_k,
        expert=expert,
        most_gathered_tokens=gathered_tokens,
        runs_every_expert=is_gaudi and config.has_bias,
    )
