"""Counts the models on vllm-gaudi's validated list that hpu_attn accepts.

Usage: python scripts/count_peer_models.py PATH_OF_VLLM_GAUDI

For each model, an engine on the CPU starts a tiny stand-in of its architecture with dummy weights,
and generates two tokens. Where the model's own configuration is in the local Hugging Face cache
(`hf download NAME config.json`), the checks at start-up must pass that too. Nothing is fetched.
"""

import argparse
import os
import re
import tempfile
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import CONFIG_MAPPING

from hpu_attn.errors import InputError
from hpu_attn.vllm_plugin.launch import offline_engine

ARGUMENTS = {"language_model_only": True, "skip_tokenizer_init": True, "max_model_len": 64}
ENGINE = {"load_format": "dummy", "max_num_seqs": 1, "num_gpu_blocks_override": 8}
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = EXPERTS | {"norm_topk_prob": True}
HUNYUAN_EXPERTS = EXPERTS | {"moe_topk": 2, "use_mixed_mlp_moe": True, "num_shared_expert": 1}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8, MXFP4 = {"quantization_config": BLOCKS}, {"quantization_config": {"quant_method": "mxfp4"}}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 128}
GEMMA4 |= {"hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}
GEMMA4_SHARED = GEMMA4 | {"layer_types": GEMMA4["layer_types"] * 2, "num_hidden_layers": 4}
GEMMA4_SHARED |= {"num_kv_shared_layers": 2}
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 256, "no_rope_layers": [1, 0]}

# A pattern of names, transformers' model type, the architecture, and its settings. The first match
# counts. These are written from knowledge of the families, not read from their files. A
# multimodal model whose configuration needs its own code has Llama's.
STAND_INS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("Ovis2", "llama", "Ovis", {}),
    ("ERNIE-4.5-VL", "llama", "Ernie4_5_VLMoeForConditionalGeneration", {}),
    ("DeepSeek-OCR", "llama", "DeepseekOCRForCausalLM", {}),
    ("MiniMax-M3", "llama", "MiniMaxM3SparseForConditionalGeneration", {}),
    ("MiniMax-M2", "minimax_m2", "MiniMaxM2ForCausalLM", LOCAL_EXPERTS | FP8),
    ("gemma-4-.*A4B", "gemma4", "Gemma4ForConditionalGeneration", GEMMA4_EXPERTS),
    ("gemma-4-E4B", "gemma4", "Gemma4ForConditionalGeneration", GEMMA4_SHARED),
    ("gemma-4", "gemma4", "Gemma4ForConditionalGeneration", GEMMA4),
    ("gpt-oss.*bf16", "gpt_oss", "GptOssForCausalLM", LOCAL_EXPERTS),
    ("gpt-oss", "gpt_oss", "GptOssForCausalLM", LOCAL_EXPERTS | MXFP4),
    ("granite-4.0-h", "granitemoehybrid", "GraniteMoeHybridForCausalLM", LOCAL_EXPERTS),
    ("granite-3.1", "granite", "GraniteForCausalLM", {}),
    ("granite-(20|34)b-code", "gpt_bigcode", "GPTBigCodeForCausalLM", {"num_key_value_heads": 1}),
    ("Hunyuan-A13B", "hunyuan_v1_moe", "HunYuanMoEV1ForCausalLM", HUNYUAN_EXPERTS),
    ("Hunyuan-7B", "hunyuan_v1_dense", "HunYuanDenseV1ForCausalLM", {}),
    ("Llama-4", "llama4", "Llama4ForConditionalGeneration", LLAMA4),
    ("Llama|Bielik|granite-.b-code", "llama", "LlamaForCausalLM", {}),
    ("Mistral-Large-3", "mistral3", "PixtralForConditionalGeneration", {"model_type": "mistral4"}),
    ("Mixtral", "mixtral", "MixtralForCausalLM", LOCAL_EXPERTS),
    ("Mistral-", "mistral", "MistralForCausalLM", {}),
    (r"Qwen3\.[56]", "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", EXPERTS),
    (
        "Qwen3-VL.*A22B.*FP8",
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        QWEN3_MOE | FP8,
    ),
    ("Qwen3-VL.*A22B", "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", QWEN3_MOE),
    ("Qwen3-VL", "qwen3_vl", "Qwen3VLForConditionalGeneration", {}),
    ("Qwen3-.*A3B", "qwen3_moe", "Qwen3MoeForCausalLM", QWEN3_MOE),
    ("Qwen3-", "qwen3", "Qwen3ForCausalLM", {}),
    ("Qwen2.5-VL", "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", {}),
    ("Qwen2", "qwen2", "Qwen2ForCausalLM", {}),
]


def validated_models(checkout: Path) -> list[str]:
    page = (checkout / "docs/getting_started/validated_models.md").read_text()
    return re.findall(r"^\| \[.*?\]\(https://huggingface\.co/(.*?)\)", page, re.MULTILINE)


@cache
def refusal_of_stand_in(row: int) -> str | None:
    _, kind, architecture, settings = deepcopy(STAND_INS[row])
    outer = {name: settings.pop(name) for name in {"quantization_config"} & settings.keys()}
    config, settings = CONFIG_MAPPING[kind], SIZES | settings
    if "text_config" in config.sub_configs:
        settings = {"text_config": settings}
    with tempfile.TemporaryDirectory() as folder:
        config(architectures=[architecture], **settings, **outer).save_pretrained(folder)
        try:
            with offline_engine(folder, "cpu", **ARGUMENTS, **ENGINE) as engine:
                engine.generate([{"prompt_token_ids": [3, 4, 5]}], max_tokens=2, ignore_eos=True)
        except InputError as error:
            if torch.distributed.is_initialized():  # The next engine would inherit its groups.
                from vllm.distributed import cleanup_dist_env_and_memory

                cleanup_dist_env_and_memory()
            return str(error)
    return None


def refusal_of_configuration(file: str) -> str | None:
    from vllm import EngineArgs

    try:
        EngineArgs(str(Path(file).parent), **ARGUMENTS).create_engine_config()
    except ValueError as error:  # vLLM's own refusals too, as of a configuration's remote code
        return " ".join(str(error).split())
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of vllm-gaudi")
    names = validated_models(parser.parse_args().checkout)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # A worker's refusal then reaches us.
    accepted = configured = 0
    for name in names:
        rows = [i for i, row in enumerate(STAND_INS) if re.search(row[0], name, re.IGNORECASE)]
        refusal = refusal_of_stand_in(rows[0]) if rows else "This script has no stand-in for it."
        evidence = "architecture"
        if isinstance(file := try_to_load_from_cache(name, "config.json"), str):
            refusal, evidence = refusal or refusal_of_configuration(file), "configuration"
            configured += 1
        accepted += not refusal
        print(f"{'refused' if refusal else 'accepted':8} by {evidence}: {name}. {refusal or ''}")
    print(f"{accepted} of {len(names)} accepted; {configured} judged by their own configuration.")


if __name__ == "__main__":
    main()
