"""vLLM's mixture-of-experts layers on our routing and products. vLLM still loads the weights."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hpu_attn.config.errors import InputError
from hpu_attn.device.registry import device_for
from hpu_attn.ops.experts import mix, unquantized_products
from hpu_attn.ops.routing import Routing
from hpu_attn.vllm_plugin.versions import gemma4
from hpu_attn.vllm_plugin.versions.wrapping import overrides

# These routers differ only in which options they have.
_TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_LLAMA_4_ROUTING = "Llama4MoE.custom_routing_function"
_ROUTINGS = (*_TOP_K_ROUTERS, _LLAMA_4_ROUTING, *gemma4.ROUTING_FUNCTIONS)


@cache  # vLLM refuses a second registration.
def register_experts() -> None:
    """Makes every model that this process builds from now on use the two classes below."""
    PluggableLayer.register_oot(Mixture, name=MoERunner.__name__)
    CustomOp.register_oot(UnquantizedExperts, name=UnquantizedFusedMoEMethod.__name__)


@overrides()
class Mixture(MoERunner):
    """vLLM's own finds its layer by name, and such a graph could serve no other layer.

    The quantization method gives `routed_experts` its `products`, once the weights are loaded.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if missing := [name for name, found in _unsupported(self) if found]:
            raise InputError(f"hpu_attn does not support experts with {'; '.join(missing)}.")
        self._routing = _routing_of(self.router)
        config = self.moe_config
        self.sums_ranks = config.tp_size * config.ep_size > 1 and not config.skip_final_all_reduce

    def forward(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        *others: Any,
        **named: Any,
    ) -> Tensor:
        """Every rank has all the tokens, and some of the experts or a part of each."""
        if any(given is not None for given in (*others, *named.values())):
            raise InputError("hpu_attn does not support shared experts with an input of their own.")
        x = hidden_states
        experts = self.routed_experts
        ids, weights = self._routing.choose(router_logits if self.gate is None else self.gate(x)[0])
        result = mix(experts.products, x, ids, weights, experts.apply_router_weight_on_input)
        result = result * self.routed_scaling_factor
        if self.shared_experts is not None:
            result = result + self.shared_experts._layer(x)
        return tensor_model_parallel_all_reduce(result) if self.sums_ranks else result


@overrides()
class UnquantizedExperts(UnquantizedFusedMoEMethod):
    is_monolithic = True

    def process_weights_after_loading(self, layer: Any) -> None:
        biases = (layer.w13_bias.data, layer.w2_bias.data) if self.moe.has_bias else None
        layer.products = unquantized_products(
            layer.w13_weight.data,
            layer.w2_weight.data,
            first_expert(layer),
            biases,
            activation_of(layer),
        )

    def apply_monolithic(self, *args: Any, **kwargs: Any) -> Tensor:
        """Only a layer that is no `Mixture` calls it."""
        raise InputError("hpu_attn does not support its own class of expert layer.")


def first_expert(layer: Any) -> int:
    """The lowest id among this rank's experts, whose ids are consecutive."""
    return 0 if layer.expert_map is None else layer.expert_map.tolist().index(0)


def activation_of(layer: Any) -> str:
    """What gates these routed experts if they have no biases, by its name in `ops.gating`."""
    return "gelu" if layer.moe_config.activation.value == "gelu_tanh" else "silu"


def _routing_name(router: Any) -> str:
    function = getattr(router, "custom_routing_function", None)
    return getattr(function, "__qualname__", type(router).__name__)


def _routing_of(router: Any) -> Routing:
    if _routing_name(router) in gemma4.ROUTING_FUNCTIONS:
        scales = gemma4.expert_scales_of(router.custom_routing_function)
        return Routing(router.top_k, expert_scales=scales)
    if type(router).__name__ not in _TOP_K_ROUTERS:  # Llama 4's
        return Routing(router.top_k, sigmoid=True, renormalize=False)
    return Routing(
        router.top_k,
        sigmoid=router.scoring_func == "sigmoid",
        renormalize=router.renormalize,
        scale=getattr(router, "routed_scaling_factor", 1.0),
        groups=getattr(router, "num_expert_group", 1),
        kept_groups=getattr(router, "topk_group", 1),
        correction=getattr(router, "e_score_correction_bias", None),
    )


def _unsupported(layer: Any) -> Iterator[tuple[str, object]]:
    """Each thing that we lack, and whether the layer has it."""
    config = layer.moe_config
    router = layer.router
    name = _routing_name(router)
    yield f"routing by {name}", name not in _ROUTINGS
    scoring = getattr(router, "scoring_func", "softmax")
    yield f"{scoring} scores", scoring not in ("softmax", "sigmoid")
    yield "routing by token id", getattr(router, "_hash_indices_table", None) is not None
    groups = getattr(router, "num_expert_group", 1)
    uneven = config.num_experts % groups or config.num_experts == groups
    yield f"{groups} groups of {config.num_experts} experts in all", groups > 1 and uneven
    activation = config.activation.value
    biased = config.has_bias
    yield (
        f"{activation} and {'' if biased else 'no '}biases",
        activation not in (["swigluoai"] if biased else ["silu", "gelu_tanh"]),
    )
    yield f"swiglu_limit={config.swiglu_limit}", config.swiglu_limit
    # Some of vLLM's models then expect a result that is scaled down against overflow, and some not.
    scaled_halves = layer.routed_scaling_factor != 1 and config.in_dtype == torch.float16
    yield "a routed_scaling_factor in float16 (use --dtype bfloat16)", scaled_halves
    yield "latent projections", layer.routed_input_transform or layer.routed_output_transform
    fused = layer.shared_expert_gate or getattr(router, "num_fused_shared_experts", 0)
    yield "shared experts among the routed ones", fused
    yield (
        "fewer experts than expert-parallel ranks",
        config.ep_size > config.num_experts,
    )
    device = device_for(next(layer.routed_experts.parameters()).device)
    yield "a first Gaudi, which has no operator for them", device.runtime.profile_name() == "gaudi1"
