"""Starts an engine on a checkpoint, and holds its logprobs against those of transformers."""

import gc
import random
from dataclasses import dataclass
from unittest.mock import patch

import torch
from pydantic import ValidationError

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.launch import offline_engine
from scripts.sweep.sizes import POSITIONS, VOCABULARY

BOUND = 0.002
_NEW_TOKENS = 3
ENGINE = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "block_size": 8,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 2**23,
}


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "served", "refused", "wrong" or "failed"
    detail: str  # the largest error, or the message

    @property
    def is_fault(self):
        return self.verdict in ("wrong", "failed")


def hold(folder, oracle, **arguments):
    """`arguments` go to vLLM. The length is its default, and one sequence fills it."""
    try:
        with offline_engine(folder, "cpu", **ENGINE | arguments) as engine:
            results = generate(engine.llm)
    except Exception as error:
        return outcome_of(error)
    finally:
        leave_no_process_group()
    error = torch.stack([largest_error(result, oracle) for result in results]).max().item()
    return Outcome("served" if error <= BOUND else "wrong", f"{error:.2g}")


def refusal_of(folder, **arguments):
    """None if vLLM accepts the configuration. No weights are read."""
    from vllm import EngineArgs

    try:
        EngineArgs(folder, **ENGINE | arguments).create_engine_config()
    except Exception as error:  # vLLM cannot even read the configurations of some families.
        return Outcome("refused", outcome_of(error).detail)
    return None


def outcome_of(error):
    if isinstance(error, InputError):
        return Outcome("refused", str(error))
    if isinstance(error, ValidationError):  # vLLM checks its settings within pydantic.
        return Outcome("refused", error.errors()[0]["msg"].removeprefix("Value error, "))
    return Outcome("failed", repr(error))


@torch.inference_mode()
def logprobs_of(oracle, tokens, **pictures):
    """[len(tokens), vocabulary]: row i is the distribution after token i."""
    logits = oracle(input_ids=torch.tensor([tokens]), use_cache=False, **pictures).logits
    return logits[0].float().log_softmax(-1)


def random_tokens(count):
    return random.Random(count).choices(range(8, VOCABULARY), k=count)


def generate(llm, lora_request=None):
    """A long prompt in chunks, with a short one beside it, and then some decodes."""
    from vllm import SamplingParams

    longest = min(llm.llm_engine.model_config.max_model_len, 2 * POSITIONS)
    prompts = [{"prompt_token_ids": random_tokens(n)} for n in (5, longest - _NEW_TOKENS)]
    params = SamplingParams(
        temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    return llm.generate(prompts, params, lora_request=lora_request, use_tqdm=False)


def largest_error(result, oracle):
    [output] = result.outputs
    if len(output.token_ids) != _NEW_TOKENS:
        return torch.tensor(torch.inf)
    tokens = [*result.prompt_token_ids, *output.token_ids]
    rows = [*result.prompt_logprobs[1:], *output.logprobs]
    ours = [row[token].logprob for token, row in zip(tokens[1:], rows, strict=True)]
    expected = logprobs_of(oracle, tokens[:-1])[range(len(ours)), tokens[1:]]
    return (torch.tensor(ours) - expected).abs().max()


def leave_no_process_group():
    """An engine that fails to start keeps its groups, and the next one would inherit them."""
    if torch.distributed.is_initialized():
        from vllm.distributed import cleanup_dist_env_and_memory

        cleanup_dist_env_and_memory()


def short_collections():
    """vLLM collects all garbage for each engine, which would walk all that imports have made."""
    gc.collect()
    gc.freeze()
    return patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None)
