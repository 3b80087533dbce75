"""Tiny models in vLLM's engine, with their sampler. Each is judged by transformers' logprobs."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from scripts.bridge_cases.findings import verdicts
from tests.adapters import check_mixed_batch, save_adapter
from tests.attention_kinds import KINDS
from tests.device.on_double.engines import (
    check_logprobs,
    check_mixed_steps,
    engine_on_double,
    mixed_buckets_only,
    prompt_logprobs,
)
from tests.device.on_double.ranks import MixedWorker, two_ranks_on_double
from tests.doubles.bridge_worker import BridgeWorker
from tests.drafters import check_acceptance, save_head
from tests.four_bit import EXPERTS, Int4, check_bfloat16, save_int4, save_mxfp4
from tests.fp8_oracle import CT, QWEN3_MOE, Checkpoint, Format
from tests.gemma4 import save_gemma_4
from tests.hybrids import TWO_LAYERS, save_hybrid
from tests.mixtures import save_mixture
from tests.models import random_prompts, reference_logprobs, reference_model, save_tiny_model
from tests.published import published_glm, published_minimax, save_laguna, save_minimax

BY_LAYER = {"VLLM_SKIP_WARMUP": "true"}
ONE_GRAPH = BY_LAYER | {"VLLM_T_COMPILE_REGIONAL_COMPILATION": "false"}
GATHER = {"VLLM_CONTIGUOUS_PA": "false"}
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
PROMPTS = random_prompts([33, 1], shared=17)  # The first takes two chunks.


def one_rank(save: Callable[[str], str], flags: dict[str, str]) -> None:
    with TemporaryDirectory() as folder:
        model = save(folder)
        with engine_on_double(model, flags, **OPTIONS) as (engine, _):
            check_logprobs(engine, model, PROMPTS)


def two_ranks(save: Callable[[str], str], flags: dict[str, str]) -> None:
    with TemporaryDirectory() as folder:
        model = save(folder)
        with two_ranks_on_double(model, BridgeWorker, flags, **OPTIONS) as engine:
            check_logprobs(engine, model, PROMPTS)
            for of_rank in engine.llm.collective_rpc("verdicts"):
                verdicts.extend(of_rank)
    assert any(verdict.all_reduces for verdict in verdicts), "No graph has an all-reduce."


def mixed_steps(save: Callable[[str], str], flags: dict[str, str]) -> None:
    """Two passes are cut, and one is a whole graph with a decode part and a prompt part."""
    with TemporaryDirectory() as folder, mixed_buckets_only():
        model = save(folder)
        with engine_on_double(model, flags | GATHER, **OPTIONS) as (engine, _):
            check_mixed_steps(engine, model)


class MixedBridgeWorker(BridgeWorker, MixedWorker):
    """Has the buckets that `check_mixed_steps` is written for."""


def mixed_steps_on_two_ranks(flags: dict[str, str]) -> None:
    with TemporaryDirectory() as folder:
        model = save_tiny_model(folder)
        with two_ranks_on_double(model, MixedBridgeWorker, flags | GATHER, **OPTIONS) as engine:
            check_mixed_steps(engine, model)
            for of_rank in engine.llm.collective_rpc("verdicts"):
                verdicts.extend(of_rank)


def bfloat16_llama() -> None:
    """It may stray from float32 twice as far as transformers does in bfloat16."""
    prompt = PROMPTS[0]
    targets = range(len(prompt) - 1), prompt[1:]
    with TemporaryDirectory() as folder:
        model = save_tiny_model(folder)
        with engine_on_double(model, BY_LAYER, **OPTIONS | {"dtype": "bfloat16"}) as (engine, _):
            ours = prompt_logprobs(engine, prompt)
        exact = reference_logprobs(model, prompt)[targets]
        with torch.inference_mode():
            logits = deepcopy(reference_model(model)).bfloat16()(torch.tensor([prompt])).logits
    theirs = logits[0].float().log_softmax(-1)[targets]
    error = (ours - exact).abs().mean()
    allowed = 2 * (theirs - exact).abs().mean()
    assert error <= allowed, f"Logprobs are off by {error:.3f}, where {allowed:.3f} is allowed."


def fp8_weights(form: Format) -> None:
    """The oracle rounds as a Gaudi 2 does."""
    with TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder), form, maximum=240, **QWEN3_MOE)
        options = OPTIONS | checkpoint.arguments
        with engine_on_double(checkpoint.folder, BY_LAYER, **options) as (engine, _):
            checkpoint.check(engine, PROMPTS, count=3)


def as_published(published: Callable[..., Checkpoint]) -> None:
    with TemporaryDirectory() as folder:
        checkpoint = published(Path(folder), maximum=240)
        with engine_on_double(checkpoint.folder, BY_LAYER, **OPTIONS) as (engine, _):
            checkpoint.check(engine, PROMPTS, count=3)


def with_adapter(save: Callable[[str], str]) -> None:
    with TemporaryDirectory() as folder:
        model = save(folder)
        adapter = save_adapter(Path(folder, "adapter"), model, seed=0, scale=0.5)
        options = OPTIONS | {"enable_lora": True, "max_lora_rank": 8}
        with engine_on_double(model, BY_LAYER, **options) as (engine, _):
            check_mixed_batch(engine, model, [adapter], PROMPTS, 3, logprobs=0)


def _laguna(folder: str) -> str:
    model = save_laguna(folder)
    reference_model(model)  # It is kept. Once vLLM has read a Laguna, transformers cannot load one.
    return model


def int4_weights() -> None:
    """A decode gathers its experts, and a prompt widens them all."""
    with TemporaryDirectory() as folder:
        plain = save_mixture(Path(folder, "plain"), "Qwen3-MoE", **EXPERTS)
        twins = save_int4(plain, folder, Int4("gptq"))
        with engine_on_double(twins.stored, BY_LAYER, **OPTIONS) as (engine, _):
            check_logprobs(engine, twins.dequantized, PROMPTS)


def mxfp4_weights(quantization: str, allowed_ratio: float) -> None:
    options = OPTIONS | {"dtype": "bfloat16", "quantization": quantization}
    with TemporaryDirectory() as folder:
        twins = save_mxfp4(folder, num_local_experts=8)
        with engine_on_double(twins.stored, BY_LAYER, **options) as (engine, _):
            check_bfloat16(engine, twins.dequantized, PROMPTS[0], allowed_ratio)


def with_head(name: str, ranks: int = 1) -> None:
    with TemporaryDirectory() as folder:
        head = save_head(folder, name)
        options = OPTIONS | head.arguments
        options |= {"disable_log_stats": False, "enable_prefix_caching": False}
        if ranks == 1:
            with engine_on_double(head.model, BY_LAYER, **options) as (engine, _):
                check_acceptance(engine, head, PROMPTS[0][:35], count=16)
            return
        with two_ranks_on_double(head.model, BridgeWorker, BY_LAYER, **options) as engine:
            check_acceptance(engine, head, PROMPTS[0][:35], count=16)
            for of_rank in engine.llm.collective_rpc("verdicts"):
                verdicts.extend(of_rank)


def _kind(name: str) -> Callable[[str], str]:
    kind, changes = KINDS[name]
    return partial(save_tiny_model, kind=kind, **changes)


_GEMMA_3 = partial(
    save_tiny_model,
    kind="gemma3_text",
    layer_types=["sliding_attention", "full_attention"],
    head_dim=16,
    sliding_window=5,
)
_QWEN3_NEXT = partial(save_hybrid, family="Qwen3-Next", **TWO_LAYERS)
_GRANITE_H = partial(save_hybrid, family="Granite 4.0-H", **TWO_LAYERS)
_GEMMA_4_E2B = partial(save_gemma_4, size="E2B")
_GEMMA_4_26B = partial(save_gemma_4, size="26B-A4B")
CASES = {
    "Llama in bfloat16": bfloat16_llama,
    "whole and cut mixed steps, by layer": partial(mixed_steps, save_tiny_model, BY_LAYER),
    "whole and cut mixed steps, as one graph": partial(mixed_steps, save_tiny_model, ONE_GRAPH),
    "tensor-parallel mixed steps, as one graph": partial(mixed_steps_on_two_ranks, ONE_GRAPH),
    "tensor-parallel Llama, by layer": partial(two_ranks, save_tiny_model, BY_LAYER),
    "tensor-parallel Llama, as one graph": partial(two_ranks, save_tiny_model, ONE_GRAPH),
    "experts": partial(one_rank, partial(save_mixture, family="Qwen3-MoE"), BY_LAYER),
    "experts with biases, and sinks": partial(
        one_rank, partial(save_mixture, family="gpt-oss"), BY_LAYER
    ),
    "FP8 weights, static scales": partial(fp8_weights, Format("fp8", "tensor", "static", kv=True)),
    "FP8 weights, dynamic scales": partial(fp8_weights, Format(CT, "block")),
    "four-bit weights: int4": int4_weights,
    "four-bit weights: MXFP4": partial(mxfp4_weights, "mxfp4", 2),
    # FP8 has four bits fewer than bfloat16.
    "four-bit weights: MXFP4 in FP8": partial(mxfp4_weights, "fp8", 2**4),
    "drafts: tensor-parallel EAGLE-3": partial(with_head, "EAGLE-3", ranks=2),
    "drafts: MTP with recurrent states": partial(with_head, "Qwen3.5"),
    "MLA": partial(one_rank, _kind("DeepSeek V3 with q_lora_rank"), BY_LAYER),
    "windows, by layer": partial(one_rank, _GEMMA_3, BY_LAYER),
    "windows, as one graph": partial(one_rank, _GEMMA_3, ONE_GRAPH),
    "tensor-parallel windows, as one graph": partial(two_ranks, _GEMMA_3, ONE_GRAPH),
    "Gemma 4 with shared caches, by layer": partial(mixed_steps, _GEMMA_4_E2B, BY_LAYER),
    "Gemma 4 with shared caches, as one graph": partial(one_rank, _GEMMA_4_E2B, ONE_GRAPH),
    "Gemma 4 with experts": partial(mixed_steps, _GEMMA_4_26B, BY_LAYER),
    "Laguna": partial(mixed_steps, _laguna, BY_LAYER),
    "GLM-4.5 in FP8": partial(as_published, published_glm),
    "MiniMax-M2 in FP8": partial(as_published, published_minimax),
    "tensor-parallel MiniMax-M2": partial(two_ranks, save_minimax, BY_LAYER),
    "LoRA beside MLA and experts": partial(
        with_adapter, partial(save_mixture, family="DeepSeek V3", q_lora_rank=24)
    ),
    "hybrid with Gated DeltaNet": partial(one_rank, _QWEN3_NEXT, BY_LAYER),
    "tensor-parallel hybrid with Mamba-2": partial(two_ranks, _GRANITE_H, BY_LAYER),
}
