"""vLLM's own sampler as an oracle, in each of its releases."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from hpu_attn.vllm_plugin.versions import since


def vllm_sample(mode, logits, rows):
    """The tokens, of which only the greedy ones mean anything, and all scores in that mode."""
    logits = with_grammars(logits, rows)
    if since("0.35"):
        processed = processed_by_cpu_sampler(logits, rows)
        scores = processed if mode.startswith("processed") else logits
        return processed.argmax(-1), scores.log_softmax(-1) if "logprobs" in mode else scores
    from vllm.v1.sample.sampler import Sampler

    output = Sampler(mode)(logits, vllm_metadata(rows, logits.shape[1]))
    return output.sampled_token_ids, output.logprobs_tensors.logprobs


def top_scores(scores, count, tokens):
    if since("0.35"):
        from vllm.v1.worker.cpu.logprob import compute_topk_scores

        return compute_topk_scores(scores, count, tokens, logits_mode=True)
    from vllm.v1.sample.sampler import Sampler

    return Sampler.gather_logprobs(scores, count, tokens)


def vllm_params(rows):
    from vllm import SamplingParams

    names = "temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty"
    return [
        SamplingParams(
            **{name: getattr(row.params, name) for name in names.split()},
            logit_bias=dict(row.params.logit_bias),
            min_tokens=row.params.min_tokens,
            stop_token_ids=list(row.params.stop_token_ids),
            _bad_words_token_ids=[*row.params.bad_words],
        )
        for row in rows
    ]


def processed_by_cpu_sampler(logits, rows):
    """Its first step is a compiled kernel that our build lacks, so that one is done by hand."""
    from vllm import _cpu_ops
    from vllm.v1.worker.cpu.sampler import CPUSampler
    from vllm.v1.worker.cpu.states import CPURequestState

    (count, size), cpu, logits = logits.shape, torch.device("cpu"), logits.float().clone()
    states = CPURequestState(count, 64, count, size, cpu)
    sampler = CPUSampler(SimpleNamespace(reasoning_config=None), count, size, cpu, states)
    for i, (row, params) in enumerate(zip(rows, vllm_params(rows), strict=True)):
        states.add_request(str(i), len(row.prompt), row.prompt + row.output, 0, 16)
        sampler.add_request(states.req_id_to_index[str(i)], params)
        if allowed := row.params.allowed_token_ids:
            logits[i, np.setdiff1d(np.arange(size), allowed)] = -torch.inf
        for token, bias in row.params.logit_bias.items():
            logits[i, token] += bias
        if len(row.output) < row.params.min_tokens:
            logits[i, list(row.params.stop_token_ids)] = -torch.inf
    seats = torch.tensor([*states.req_id_to_index.values()])
    lengths = states.total_len[seats].long()
    last = states.all_token_ids[seats, lengths - 1]
    where = seats, seats, seats.numpy(), lengths - 1, last, torch.zeros_like(seats), lengths.numpy()
    with patch.object(_cpu_ops, "apply_logit_bias_cpu"):
        return sampler.apply_sampling_params(logits, *where)


def with_grammars(logits, rows):
    """vLLM's runner masks the logits before its sampler sees them."""
    logits = logits.clone()
    for i, row in enumerate(rows):
        if row.grammar is not None:
            logits[i, np.setdiff1d(np.arange(logits.shape[1]), row.grammar)] = -torch.inf
    return logits


def vllm_metadata(rows, vocab_size):
    from vllm.utils.torch_utils import make_tensor_with_pad
    from vllm.v1.sample.logits_processor import (
        BUILTIN_LOGITS_PROCESSORS,
        BatchUpdate,
        LogitsProcessors,
    )
    from vllm.v1.sample.metadata import SamplingMetadata

    params = vllm_params(rows)
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(rows)))
    processors = [kind(config, torch.device("cpu"), False) for kind in BUILTIN_LOGITS_PROCESSORS]
    added = [(i, params[i], row.prompt, row.output) for i, row in enumerate(rows)]
    for processor in processors:
        processor.update_state(BatchUpdate(len(rows), [], added, []))
    banned = torch.zeros(len(rows), vocab_size, dtype=torch.bool)
    for i, row in enumerate(rows):
        if row.params.allowed_token_ids:
            banned[i] = True
            banned[i, row.params.allowed_token_ids] = False

    def column(name):
        return torch.tensor([getattr(own, name) for own in params], dtype=torch.float32)

    fields = {
        "temperature": column("temperature"),
        "all_greedy": False,
        "all_random": False,
        "top_p": column("top_p"),
        "top_k": torch.tensor([min(own.top_k or vocab_size, vocab_size) for own in params]),
        "generators": {},
        "max_num_logprobs": -1,
        "no_penalties": False,
        "prompt_token_ids": make_tensor_with_pad([r.prompt for r in rows], vocab_size, torch.int64),
        "frequency_penalties": column("frequency_penalty"),
        "presence_penalties": column("presence_penalty"),
        "repetition_penalties": column("repetition_penalty"),
        "output_token_ids": [row.output for row in rows],
        "allowed_token_ids_mask": banned,
        "bad_words_token_ids": {i: row.params.bad_words for i, row in enumerate(rows)},
        "logitsprocs": LogitsProcessors(processors),
    }
    return SamplingMetadata(**fields)
