"""The families that `scripts/sweep` has held against transformers. Any other is refused."""

from typing import TYPE_CHECKING

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.differences import ignored_fields
from hpu_attn.vllm_plugin.versions.corrections import note_correction

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def _causal(names: str) -> frozenset[str]:
    return frozenset(f"{name}ForCausalLM" for name in names.split())


# The multimodal checkpoints that are served, and vLLM's class for the text model of each.
TEXT_ARCHITECTURES = {
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "Gemma4ForConditionalGeneration": "Gemma4ForCausalLM",
    "Glm4vMoeForConditionalGeneration": "Glm4MoeForCausalLM",
    "Idefics3ForConditionalGeneration": "LlamaForCausalLM",
    "Llama4ForConditionalGeneration": "Llama4ForCausalLM",
    "Mistral3ForConditionalGeneration": "MistralForCausalLM",
    "PixtralForConditionalGeneration": "MistralForCausalLM",  # Mistral 3 in Mistral's own format
    "Qwen2VLForConditionalGeneration": "Qwen2ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2ForCausalLM",
    "Qwen3VLForConditionalGeneration": "Qwen3ForCausalLM",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration": "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
    "SmolVLMForConditionalGeneration": "LlamaForCausalLM",
}
# The text models whose recurrent layers are ours. No flag lets another hybrid through.
HYBRIDS = _causal("GraniteMoeHybrid Qwen3_5 Qwen3_5Moe Qwen3Next")
# These hold with --model-impl transformers too.
BY_EITHER_CODE = _causal(
    "Apertus Arcee BitNet Cohere Cohere2 Cwm Ernie4_5 Exaone4 Gemma Gemma2 Gemma3 Glm Glm4 "
    "GPTBigCode Granite Helium HunYuanDenseV1 Jais2 Llama Ministral Ministral3 Mistral NanoChat "
    "Olmo Olmo2 Olmo3 OPT Persimmon Phi Phi3 Qwen2 Qwen3 SeedOss SmolLM3 Starcoder2 VaultGemma"
) | {"CTRLLMHeadModel"}
BY_DEFAULT_CODE = _causal(
    "Afmoe Bloom Cohere2Moe DeepseekV2 DeepseekV3 Ernie4_5_Moe ExaoneMoe Falcon FlexOlmo Gemma4 "
    "Glm4Moe Glm4MoeLite GPTJ GPTNeoX GptOss GraniteMoe GraniteMoeShared HunYuanMoEV1 HyperCLOVAX "
    "Laguna Llama4 Mellum MiniCPM3 MiniMaxM2 Mixtral Mpt MPT Nemotron Olmoe Qwen2Moe Qwen3Moe "
    "StableLm"
) | {"GPT2LMHeadModel", *HYBRIDS, *TEXT_ARCHITECTURES}
VERIFIED = BY_EITHER_CODE | BY_DEFAULT_CODE

_ANYWAY = (
    "HPU_ATTN_ALLOW_UNVERIFIED_MODEL=true turns this check off; the model may then give wrong "
    "tokens or fail to load."
)


def is_of_hybrid_family(model: "ModelConfig") -> bool:
    name = model.architectures[0]
    return TEXT_ARCHITECTURES.get(name, name) in HYBRIDS


def needs_one_stage(model: "ModelConfig") -> bool:
    """A later stage cannot read an earlier one's cache, and vLLM drops its per-layer inputs."""
    fields = ("num_kv_shared_layers", "hidden_size_per_layer_input")
    return any(getattr(model.hf_text_config, name, None) for name in fields)


def check_family(model: "ModelConfig", allows_unverified: bool) -> None:
    name = model.architectures[0]
    ignored = ignored_fields(TEXT_ARCHITECTURES.get(name, name), model.hf_text_config)
    if ignored and model.model_impl != "transformers":
        # Where vLLM's own code has served it wrong, that code may have filled the KV pool.
        note_correction(model, ", ".join(ignored))
    if allows_unverified:
        return
    if name not in VERIFIED:
        raise InputError(
            f"{name} is not served, since it has not been shown to give transformers' results. "
            f"docs/models.md lists the families that have. {_ANYWAY}"
        )
    if model.model_impl == "transformers" and name not in BY_EITHER_CODE:
        raise InputError(
            f"{name} is not served with --model-impl transformers, where it has not been shown to "
            "give transformers' results. Leave that flag out."
        )
    if ignored and not model.using_transformers_backend():
        way_out = "Use --model-impl transformers." if _has_other_code(model) else _ANYWAY
        raise InputError(
            f"{name} cannot be served with {' and '.join(ignored)} in its configuration, which "
            f"vLLM's code would not follow. {way_out}"
        )


def _has_other_code(model: "ModelConfig") -> bool:
    return model.architectures[0] in BY_EITHER_CODE and not model.quantization
