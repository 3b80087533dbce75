"""Adds outputs to those that vLLM's scheduler has made for a client."""

import numpy as np
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

from hpu_attn.vllm_plugin.versions import since


def append_outputs(batch: EngineCoreOutputs, later: EngineCoreOutputs) -> None:
    """From 0.36 a batch holds the logprobs of all its outputs, and finds them by position."""
    if since("0.36") and (batch.packed_logprobs or later.packed_logprobs):
        batch.packed_logprobs = _joined_logprobs([batch, later])
    batch.outputs += later.outputs


def _joined_logprobs(batches: list[EngineCoreOutputs]) -> LogprobsLists:
    """Each request reads only as many columns as it asked for, so narrow rows are padded."""
    starts: list[int] = []
    parts: list[LogprobsLists] = []
    for batch in batches:
        rows_before = sum(len(part.logprobs) for part in parts)
        if batch.packed_logprobs:
            parts.append(batch.packed_logprobs)
            starts += [rows_before + row for row in batch.packed_logprobs.cu_num_generated_tokens]
        else:
            starts += [rows_before] * len(batch.outputs)
    width = max(part.logprobs.shape[1] for part in parts)

    def padded(rows: np.ndarray) -> np.ndarray:
        return np.pad(rows, [(0, 0), (0, width - rows.shape[1])])

    return LogprobsLists(
        np.concatenate([padded(part.logprob_token_ids) for part in parts]),
        np.concatenate([padded(part.logprobs) for part in parts]),
        np.concatenate([part.sampled_token_ranks for part in parts]),
        starts,
    )
