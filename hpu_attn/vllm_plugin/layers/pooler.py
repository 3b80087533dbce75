"""Takes the layers of vLLM's pooler, whose own code has shapes that depend on the step."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from hpu_attn.config.errors import InputError
from hpu_attn.engine.pooler import Pooler
from hpu_attn.vllm_plugin.translation.pooling import is_pooling, task_of


def pooler_of(module: Any, config: VllmConfig) -> Pooler | None:
    model = config.model_config
    if not is_pooling(model):
        return None
    task = task_of(model)
    pooler = module.pooler.poolers_by_task[task]
    head = pooler.head
    method = model.pooler_config.seq_pooling_type
    if task == "embed":
        return Pooler(method, model.get_hidden_size(), Tensor.float, head.activation)

    dense = getattr(pooler.pooling, "dense", None)  # BERT has it before its classifier.

    def classify(pooled: Tensor) -> Tensor:
        pooled = pooled.to(head.head_dtype)
        if dense is not None:
            pooled = torch.tanh(dense(pooled))
        logits = head.classifier(pooled).float()
        return (logits - (head.logit_mean or 0)) / (head.logit_sigma or 1)

    return Pooler(method, model.hf_config.num_labels, classify, head.activation)


def check_answer_tokens(config: VllmConfig) -> None:
    """Check the tokens whose rows of the LM head become a reranker's classifier.

    vLLM takes any id that the tokenizer gives for them, and reads it in the rank's own share.
    """
    model = config.model_config
    tokens = getattr(model.hf_config, "classifier_from_token", None)
    if not (tokens and is_pooling(model)):
        return
    tokenizer = cached_tokenizer_from_config(model)
    if tokenizer is None:
        raise InputError(
            "classifier_from_token needs a tokenizer. Leave out --skip-tokenizer-init."
        )
    vocabulary = tokenizer.get_vocab()
    ranks = config.parallel_config.tensor_parallel_size
    for token in tokens:
        if token not in vocabulary:
            raise InputError(f"{token!r} in classifier_from_token is not one of its tokens.")
        if vocabulary[token] >= model.get_vocab_size() // ranks:
            raise InputError(
                f"{token!r} in classifier_from_token is not in the first of {ranks} ranks' share "
                "of the LM head. Use a lower --tensor-parallel-size."
            )
