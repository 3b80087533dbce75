"""Refuses a checkpoint whose LM head differs from the embedding that it is said to be tied to.

Fine-tunes leave such checkpoints. transformers then uses the stored head, and vLLM drops it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions.wrapping import replace

_Weights = Iterable[tuple[str, Tensor]]
_EMBEDDINGS = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight", "embed_in.weight")
_HEADS = ("lm_head.weight", "embed_out.weight")


def check_tied_head(model: Any, dtype: torch.dtype) -> None:
    """Have the model compare the two as its weights are loaded."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        load_weights = model.load_weights
        replace(model, "load_weights", lambda weights: load_weights(_compared(weights, dtype)))


def _compared(weights: _Weights, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    embedding = None
    head = None
    for name, weight in weights:
        if name.endswith(_EMBEDDINGS):
            embedding = _row_sums(weight, dtype)
        elif name.endswith(_HEADS) and weight.dtype != FP8:
            head = _row_sums(weight, dtype)
        yield name, weight
    if head is None or embedding is None:
        return
    is_same_size = head.shape == embedding.shape
    if not (is_same_size and torch.allclose(head, embedding, atol=1e-5, equal_nan=True)):
        raise InputError(
            "Its config.json sets tie_word_embeddings, but its checkpoint has an LM head that "
            "differs from the embedding. Correct whichever is wrong."
        )


def _row_sums(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """They stand for the tensor, whose memory a loader may use again."""
    return weight.to(dtype).sum(dim=-1, dtype=torch.float32).cpu()
