"""The options of vLLM's mixture of experts that this plugin refuses."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpu_attn.ops.biased_experts import ALPHA, LIMIT
from hpu_attn.vllm_plugin.versions.options import guesses_experts

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def missing_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    parallel = config.parallel_config
    backend = config.kernel_config.moe_backend
    yield "load balancing of experts (--enable-eplb)", parallel.enable_eplb
    if config.model_config.is_moe:
        guessed = guesses_experts(config.model_config)
        yield "experts in transformers' code for a model (use --model-impl vllm)", guessed
        if config.model_config.using_transformers_backend():  # vLLM's experts replace its own.
            activation = getattr(config.model_config.hf_text_config, "hidden_act", "silu")
            yield f"experts with hidden_act={activation}", activation not in ("silu", "swish")
        placement = parallel.expert_placement_strategy
        yield f"--expert-placement-strategy {placement}", placement != "linear"
        yield f"--moe-backend {backend}", backend != "auto"
    if (text := config.model_config.hf_text_config).model_type == "gpt_oss":
        # vLLM does not hand these to the layer, which has the published models' values.
        for name, fixed in (("swiglu_alpha", ALPHA), ("swiglu_limit", LIMIT)):
            given = getattr(text, name, fixed)
            yield f"gpt-oss with {name}={given} (only {fixed})", given != fixed
