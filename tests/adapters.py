"""Random LoRA adapters in PEFT's format, and the oracle: a model with one merged in."""

import json
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.models import reference_logprobs, reference_model

WEIGHTS = "adapter_model.safetensors"


class Adapter(NamedTuple):
    path: str
    merged: str  # the model's folder

    def named(self, name, id, **options):
        from vllm.lora.request import LoRARequest

        return LoRARequest(name, id, self.path, **options)


def save_adapter(folder, model, seed, rank=4, targets="", scale=2.0, **config):
    """It changes each linear layer of the stack whose name ends with one of `targets`."""
    folder, merged, tensors = Path(folder), deepcopy(reference_model(model)), {}
    generator = torch.Generator().manual_seed(seed)
    for name, layer in merged.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".layers." in name and name.endswith(targets):
            a = torch.randn(rank, layer.in_features, generator=generator) / 8
            b = torch.randn(layer.out_features, rank, generator=generator) / 8
            layer.weight.data += scale * b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    merged.save_pretrained(folder / "merged")
    write_adapter(folder, tensors, **{"r": rank, "lora_alpha": scale * rank} | config)
    return Adapter(str(folder), str(folder / "merged"))


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    return str(folder)


def generate(engine, prompts, loras, count=6, **options):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return engine.llm.generate(inputs, params, lora_request=loras, use_tqdm=False)


def assert_matches(model, result):
    """The tokens are transformers' greedy ones, and any logprobs are transformers' too."""
    prompt, [output] = result.prompt_token_ids, result.outputs
    assert output.finish_reason == "length", output.stop_reason
    tokens = [*prompt, *output.token_ids]
    expected = reference_logprobs(model, tokens[:-1])
    assert expected[len(prompt) - 1 :].argmax(-1).tolist() == list(output.token_ids)
    rows = [*(result.prompt_logprobs or [None] * len(prompt))[1:], *(output.logprobs or ())]
    for i, row in enumerate(rows):
        if row:
            assert abs(row[tokens[i + 1]].logprob - expected[i, tokens[i + 1]]) < 2e-3


def check_mixed_batch(engine, model, adapters, prompts, count=6, **options):
    """The prompts take turns among the adapters and the model itself."""
    kinds = [(x.named(f"mixed{i}", 100 + i), x.merged) for i, x in enumerate(adapters)]
    loras, models = zip(*([*kinds, (None, model)] * len(prompts))[: len(prompts)], strict=True)
    results = generate(engine, prompts, list(loras), count, **options)
    for merged, result in zip(models, results, strict=True):
        assert_matches(merged, result)
    return results
