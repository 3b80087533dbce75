"""Tiny models whose keys, values or logits are of unusual sizes."""

import torch

from tests.models import reference_logprobs, save_tiny_model

HEAD_SIZE = 16
# Its key in the first layer's second KV head is huge. The built-in text does not have it.
LOUD_TOKEN = 10


def _edited(folder, edit, kind="llama", **changes):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(folder, kind, **changes))
    with torch.no_grad():
        edit(model.model)
    model.save_pretrained(folder)
    return str(folder)


def save_wide_model(folder, stretched=True):
    """Four layers: a plain one, and then huge keys in one head, huge values, and tiny values.

    Other weights undo each factor, so the model computes the same whether it is `stretched` or not.
    """

    def edit(body):
        first, second, third, fourth = (layer.self_attn for layer in body.layers)
        body.embed_tokens.weight[:, 0] = 0
        body.embed_tokens.weight[LOUD_TOKEN, 0] = 1
        first.k_proj.weight[HEAD_SIZE:, 0] = 4096
        if stretched:
            second.k_proj.weight[HEAD_SIZE:] *= 256
            second.q_proj.weight[2 * HEAD_SIZE :] /= 256
            for attention, factor in ((third, 1024), (fourth, 1 / 4096)):
                attention.v_proj.weight *= factor
                attention.o_proj.weight /= factor

    return _edited(folder, edit, num_hidden_layers=4, initializer_range=0.1)


def save_wide_latents(folder, kind, stretched=True, **changes):
    """As `save_wide_model`, with MLA whose second layer has huge latents."""

    def edit(body):
        if stretched:
            body.layers[1].self_attn.kv_a_layernorm.weight *= 512
            body.layers[1].self_attn.kv_b_proj.weight /= 512

    return _edited(folder, edit, kind, initializer_range=0.1, **changes)


def save_qwen2(folder, bias):
    """As in real ones, biases on a channel that hardly rotates add bias**2 / 4 to all logits."""

    def edit(body):
        for layer in body.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                for channel in (HEAD_SIZE // 2 - 1, HEAD_SIZE - 1):
                    projection.weight[channel::HEAD_SIZE] = 0
                projection.bias[HEAD_SIZE - 1 :: HEAD_SIZE] = bias

    rope = {"rope_type": "default", "rope_theta": 1e12}
    return _edited(folder, edit, "qwen2", rope_parameters=rope, initializer_range=0.15)


def decode_error(engine, model, prompts, count=8):
    """The mean difference of the likeliest tokens' logprobs from those of transformers."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    errors = []
    for prompt, result in zip(
        prompts, engine.llm.generate(inputs, params, use_tqdm=False), strict=True
    ):
        [output] = result.outputs
        expected = reference_logprobs(model, [*prompt, *output.token_ids[:-1]])[len(prompt) - 1 :]
        for row, ours in zip(expected, output.logprobs, strict=True):
            errors += [abs(found.logprob - row[token].item()) for token, found in ours.items()]
    return sum(errors) / len(errors)


def quiet(prompts):
    return [[token + (token == LOUD_TOKEN) for token in prompt] for prompt in prompts]
