"""Holds the embeddings of a deployment's tiny model against transformers'."""

import torch
from torch.nn.functional import normalize

from scripts.fleet.images import image_arguments

_BOUND = 2e-5  # An embedding has a length of 1.
_DIMENSIONS = 8  # The fleet's flags let a request ask for fewer than all.


def check_float32(engine, prompts, exact):
    for dimensions in (None, _DIMENSIONS):
        ours, [expected] = _embeddings(engine, prompts, [exact], dimensions)
        error = (ours - expected).abs().max()
        assert error <= _BOUND, f"In float32 an embedding is off by {error:.2g}."


def bfloat16_ratio(engine, prompts, exact, rounded):
    """Our median error over transformers' own."""
    ours, [expected, theirs] = _embeddings(engine, prompts, [exact, rounded])
    return ((ours - expected).abs().median() / (theirs - expected).abs().median()).item()


def _embeddings(engine, prompts, checkpoints, dimensions=None):
    """Give the engine's embeddings, and those of each checkpoint in transformers."""
    from vllm import PoolingParams

    params = PoolingParams(dimensions=dimensions)
    results = engine.llm.embed(prompts, pooling_params=params, use_tqdm=False)
    ours = torch.tensor([result.outputs.embedding for result in results])
    references = []
    for checkpoint in checkpoints:
        states = []
        for prompt, result in zip(prompts, results, strict=True):
            tokens = result.prompt_token_ids
            pictures = image_arguments(checkpoint.folder, prompt, tokens)
            states.append(checkpoint.last_state(tokens, **pictures))
        references.append(normalize(torch.stack(states)[:, :dimensions]))
    return ours, references
