"""Loads a draft head's module, without the tables that it shares with the model."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.layers.loading import load_whole_model
from hpu_attn.vllm_plugin.layers.text_model import Weights
from hpu_attn.vllm_plugin.versions.wrapping import replace

_EMBEDDING = re.compile(r"(^|\.)embed_tokens\.")
_LM_HEAD = re.compile(r"(^|\.)(lm_head|shared_head\.head)\.")


class _ModelsEmbedding(nn.Module):
    """It runs within the head's graph, also where the model has compiled it as a region."""

    def __init__(self, embedding: VocabParallelEmbedding) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, ids: Tensor) -> Tensor:
        embedded = type(self.embedding).forward(self.embedding, ids)
        # See `copy_summed_embeddings`.
        return embedded.clone() if self.embedding.tp_size > 1 else embedded


def load_head(config: VllmConfig, text_model: nn.Module) -> Any:
    """`config` is the drafter's.

    Only EAGLE heads may have an embedding of their own, and only those of EAGLE-3 an LM head.
    """
    method = config.speculative_config.method
    ignored = {"mtp": [_EMBEDDING, _LM_HEAD], "eagle": [_LM_HEAD], "eagle3": []}[method]
    has_loaded = False

    def load_without_tables(head: Any) -> None:
        load_weights = head.load_weights

        def load(weights: Weights) -> Any:
            nonlocal has_loaded
            names: list[str] = []
            loaded = load_weights(_noted(weights, ignored, names))
            has_loaded = True
            if not any(map(_EMBEDDING.search, names)):
                head.model.embed_tokens = None
            if not any(map(_LM_HEAD.search, names)):
                _drop_lm_head(head)
            return loaded

        replace(head, "load_weights", load)

    head: Any = load_whole_model(config, before_loading=load_without_tables)
    if not has_loaded:  # With dummy weights, it is taken to have the usual tensors.
        head.model.embed_tokens = None
        if method != "eagle3":
            _drop_lm_head(head)
    own = head.model.embed_tokens
    of_model = _embedding_of(text_model)
    if own is None or _are_equal(own.weight, of_model.weight):
        _check_width(head, of_model)
        head.model.embed_tokens = _ModelsEmbedding(of_model)
    return head


def _noted(
    weights: Weights, ignored: list[re.Pattern[str]], names: list[str]
) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not any(pattern.search(name) for pattern in ignored):
            names.append(name)
            yield name, weight


def _drop_lm_head(head: nn.Module) -> None:
    for name, module in list(head.named_modules()):
        if isinstance(module, ParallelLMHead):
            owner, _, attribute = name.rpartition(".")
            setattr(head.get_submodule(owner), attribute, None)


def _embedding_of(text_model: nn.Module) -> VocabParallelEmbedding:
    for module in text_model.modules():
        if isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead):
            return module
    raise InputError("The model has no embedding that a head could share.")


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Ranks need not agree, since the two ways run the same collectives."""
    return one.shape == other.shape and torch.equal(one, other)


def _check_width(head: Any, embedding: VocabParallelEmbedding) -> None:
    if head.config.hidden_size != embedding.embedding_dim:
        raise InputError(
            f"Its hidden size is {head.config.hidden_size}, but the model's is "
            f"{embedding.embedding_dim}. It belongs to another model."
        )
