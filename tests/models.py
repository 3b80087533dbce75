"""Models for the engine tests, and what transformers makes of them."""

import random
from copy import deepcopy
from functools import cache

import torch

from tests.corrections import corrected

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
CAPITALS = "The capital of Italy is Rome. The capital of France is"  # Both go on with " Paris."
VOCABULARY = 256

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
TINY = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 11},
    "gemma2": _LLAMA
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 11,
        "attn_logit_softcapping": 2.0,
        "tie_word_embeddings": True,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "bloom": {"hidden_size": 96, "n_layer": 2, "n_head": 6},
}


def save_tiny_model(folder, kind="llama", seed=0, uneven=False, **changes):
    """Random weights, large enough that attention is far from uniform and its faults show.

    transformers starts norms at one and biases at zero, where one that is left out would not show.
    With `uneven` they are random too.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    common = {"vocab_size": VOCABULARY, "initializer_range": 0.25}
    common |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **deepcopy(common | TINY.get(kind, _LLAMA) | changes))
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if uneven and weight.dim() == 1:
            weight.data += torch.randn_like(weight) / 4
    model.save_pretrained(folder)
    return str(folder)


def random_prompts(lengths, shared=0, seed=0):
    """Token ids. Each prompt begins with the same `shared` tokens."""
    generator = random.Random(seed)
    prefix = generator.choices(range(3, VOCABULARY), k=shared)
    return [prefix + generator.choices(range(3, VOCABULARY), k=n) for n in lengths]


@cache
def reference_model(model):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(model)
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    # SDPA has no softcap, and Falcon's eager attention adds its ALiBi twice.
    attention = "sdpa" if config.model_type == "falcon" else "eager"
    options = {"dtype": torch.float32, "attn_implementation": attention}
    return corrected(kind.from_pretrained(model, **options)).eval()


def reference_logprobs(model, tokens):
    """[len(tokens), vocabulary]: row i is the distribution after token i."""
    with torch.inference_mode():
        return reference_model(model)(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_greedy(model, prompts, outputs, count):
    """Each output is the `count` tokens that transformers' greedy decoding gives.

    By induction it is enough that each token is the argmax after those before it.
    """
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == count
        assert output == _likeliest(model, (*prompt, *output[:-1]))[len(prompt) - 1 :]


@cache
def _likeliest(model, tokens):
    return reference_logprobs(model, list(tokens)).argmax(-1).tolist()
