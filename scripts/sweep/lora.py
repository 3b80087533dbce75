"""Holds an adapter on each linear layer of each family against transformers with merged weights.

python -m scripts.sweep.lora [--model-impl transformers] [MODEL_TYPE ...]
"""

import json
import re
import sys
from contextlib import contextmanager

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.launch import offline_engine
from scripts.sweep import trial
from scripts.sweep.table import print_sweep
from scripts.sweep.trial import BOUND, Outcome

RANK = 4
ALL = "all-linear"  # As in PEFT, it leaves out the LM head.
NO_ADAPTER = "no adapter"
_ALPHA = 6
_LEAST_CHANGE = 10 * BOUND  # An adapter that does less could be lost unseen.


def targets_of(oracle):
    """The linear layers by their place in the model, whichever layer of the stack they are in."""
    targets = {}
    everything = {}
    for name, module in oracle.named_modules():
        if not isinstance(module, torch.nn.Linear | Conv1D):
            continue
        targets.setdefault(_place_of(name), {})[name] = module
        if module is not oracle.get_output_embeddings():
            everything[name] = module
    return targets | {ALL: everything}


def _place_of(name):
    if re.search("vision|visual|audio|multi_modal", name):
        return "towers"
    return re.sub(r".*\.\d+\.", "", name)


@contextmanager
def merged_adapter(folder, modules):
    """Saves a random adapter as PEFT does. Within it, the modules have it in their weights."""
    generator = torch.Generator().manual_seed(0)
    originals = {module: module.weight for module in modules.values()}
    tensors = {}
    for name, module in modules.items():
        is_transposed = isinstance(module, Conv1D)
        outputs, inputs = module.weight.t().shape if is_transposed else module.weight.shape
        a = torch.randn(RANK, inputs, generator=generator) / 6
        b = torch.randn(outputs, RANK, generator=generator) / 6
        tensors[f"base_model.model.{name}.lora_A.weight"] = a
        tensors[f"base_model.model.{name}.lora_B.weight"] = b
        change = _ALPHA / RANK * b @ a
        # A new parameter, since an LM head may share the old one with the embedding.
        module.weight = torch.nn.Parameter(
            module.weight + (change.t() if is_transposed else change)
        )
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": _ALPHA, "target_modules": [*modules]}
    config["fan_in_fan_out"] = any(isinstance(module, Conv1D) for module in modules.values())
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    try:
        yield
    finally:
        for module, weight in originals.items():
            module.weight = weight


def sweep_family(family, home, **arguments):
    """The outcome of each target, or only that of the start. `arguments` go to vLLM."""
    folder = family.save(home / "model")
    oracle = family.load(folder)
    arguments |= {"enable_lora": True, "max_lora_rank": 8}
    if family.is_multimodal:
        arguments["language_model_only"] = True
    try:
        with offline_engine(folder, "cpu", **trial.ENGINE | arguments) as engine:
            outcomes = {NO_ADAPTER: _compare(trial.generate(engine.llm), oracle)}
            for number, (target, modules) in enumerate(targets_of(oracle).items(), 1):
                outcomes[target] = _hold(engine.llm, oracle, modules, home / str(number), number)
            return outcomes
    except Exception as error:
        if str(error).startswith("LoRA is not supported for"):  # vLLM 0.35's own refusal
            return {NO_ADAPTER: Outcome("refused", str(error))}
        return {NO_ADAPTER: trial.outcome_of(error)}
    finally:
        trial.leave_no_process_group()


def _hold(llm, oracle, modules, folder, number):
    from vllm.lora.request import LoRARequest

    tokens = trial.random_tokens(20)
    before = trial.logprobs_of(oracle, tokens)
    with merged_adapter(folder, modules):
        request = LoRARequest(folder.name, number, str(folder))
        try:
            llm.llm_engine.add_lora(request)
        except InputError as error:
            return Outcome("refused", str(error).partition(f"{folder}: ")[2])
        change = (trial.logprobs_of(oracle, tokens) - before).abs().max()
        if 0 < change < _LEAST_CHANGE:  # One on the towers changes no text at all.
            return Outcome("failed", f"The adapter changes the logprobs by only {change:.2g}.")
        return _compare(trial.generate(llm, request), oracle)


def _compare(results, oracle):
    error = torch.stack([trial.largest_error(result, oracle) for result in results]).max().item()
    return Outcome("served" if error <= BOUND else "wrong", f"{error:.2g}")


if __name__ == "__main__":
    sys.exit(print_sweep(sweep_family, __doc__))
