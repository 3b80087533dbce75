"""From a step's hidden states to tokens and logprobs, through vLLM's sampler."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.sample.sampler import Sampler

from hpu_attn.vllm_plugin.draws import Draw, DrawDescriber
from hpu_attn.vllm_plugin.requests import Request, Scheduled

_PROMPT_ROWS = 128  # Prompt logprobs are computed so many rows at a time, to bound their logits.


@dataclass
class Sampled:
    tokens: list[list[int]]  # per request; none while its prompt is unfinished
    logprobs: LogprobsLists | None


class Sampling:
    """Draws that need only temperature, top-k and top-p are made on the device, in padded shapes.

    Penalties, seeds, grammars and logprobs have shapes that depend on the request, and would
    compile. Those draws are made on the host.
    """

    def __init__(
        self,
        config: VllmConfig,
        logits_of: Callable[[Tensor], Tensor],
        hidden: Tensor,
        row_counts: Sequence[int],
    ) -> None:
        """`row_counts` are the sizes to pad to, in order; with none, nothing is padded."""
        self._logits_of, self._hidden, self._row_counts = logits_of, hidden, row_counts
        self._mode, self._vocabulary = (
            config.model_config.logprobs_mode,
            config.model_config.get_vocab_size(),
        )
        self._sampler = Sampler(self._mode)
        self._describer = DrawDescriber(config)
        self.model_seconds = 0.0  # in the model's last layer

    def warm_up(self) -> None:
        for count in reversed(self._row_counts):
            for temperature, top_p in ((0, 1), (1, 1), (1, 0.5)):
                request = Request("", SamplingParams(temperature=temperature, top_p=top_p), [], 0)
                self._draw([Draw(request, 0, [], None) for _ in range(count)])
        self.model_seconds = 0.0

    def sample(self, step: list[Scheduled], grammar: GrammarOutput | None) -> Sampled:
        masks = _grammar_masks(step, grammar)
        draws = [Draw.all_of(work, masks.get(work.request.id)) for work in step]
        groups = defaultdict(list)
        for draw in (draw for own in draws for draw in own):
            # vLLM's sampler gives chosen tokens' logprobs to a whole batch, or to none of it.
            groups[draw.is_plain, bool(draw.request.params.logprob_token_ids)].append(draw)
        for group in groups.values():
            self._draw(group)
        kept = [_accepted(own, work.drafts) for own, work in zip(draws, step, strict=True)]
        return Sampled([[draw.token for draw in own] for own in kept], _join_logprobs(kept))

    def prompt_logprobs(self, step: list[Scheduled]) -> dict[str, LogprobsTensors]:
        """Add this step's share, and return those of the prompts that it finishes."""
        finished = {}
        for work in (work for work in step if work.request.owes_prompt_logprobs):
            request = work.request
            top = request.params.prompt_logprobs
            top = self._vocabulary if top == -1 else top
            if request.prompt_logprobs is None:
                request.prompt_logprobs = LogprobsTensors.empty_cpu(request.prompt_len - 1, top + 1)
            stop = min(work.end, request.prompt_len - 1)
            most = min(_PROMPT_ROWS, max(self._row_counts, default=_PROMPT_ROWS))
            for start in range(work.position, stop, most):
                at = range(start, min(start + most, stop))
                logits = self._logits([work.place + i - work.position for i in at]).cpu()[: len(at)]
                scores = (
                    logits.float()
                    if self._mode.endswith("logits")
                    else Sampler.compute_logprobs(logits)
                )
                following = torch.tensor(request.tokens[at.start + 1 : at.stop + 1])
                piece = Sampler.gather_logprobs(scores, top, following)
                for whole, rows in zip(request.prompt_logprobs[:3], piece[:3], strict=True):
                    whole[at.start : at.stop] = rows
            if work.samples:
                finished[request.id] = request.prompt_logprobs
                request.prompt_logprobs, request.owes_prompt_logprobs = None, False
        return finished

    def _logits(self, places: list[int]) -> Tensor:
        """Padded with copies of the first row."""
        count = next((n for n in self._row_counts if n >= len(places)), len(places))
        rows = torch.tensor(places + places[:1] * (count - len(places)), device=self._hidden.device)
        started = time.perf_counter()
        logits = self._logits_of(self._hidden.index_select(0, rows))
        self.model_seconds += time.perf_counter() - started
        return logits

    def _draw(self, draws: list[Draw]) -> None:
        logits = self._logits([draw.place for draw in draws])
        if draws[0].is_plain:
            described = draws + draws[:1] * (len(logits) - len(draws))
        else:
            logits, described = logits.cpu()[: len(draws)].float(), draws
            for row, draw in zip(logits, draws, strict=True):
                if draw.grammar_mask is not None:
                    bits = np.unpackbits(
                        draw.grammar_mask.view(np.uint8), count=len(row), bitorder="little"
                    )
                    row.masked_fill_(torch.from_numpy(bits == 0), -torch.inf)
        output = self._sampler(logits, self._describer.describe(described, logits.device))
        tokens = output.sampled_token_ids.cpu().flatten().tolist()
        logprobs = output.logprobs_tensors.tolists() if output.logprobs_tensors else None
        for i, draw in enumerate(draws):
            draw.token = tokens[i]
            if logprobs and draw.request.params.num_logprobs is not None:
                draw.logprobs = logprobs[0][i], logprobs[1][i], logprobs[2][i]


def _grammar_masks(step: list[Scheduled], grammar: GrammarOutput | None) -> dict[str, np.ndarray]:
    """Each constrained request has one row of bits per draft, and one more."""
    masks, start = {}, 0
    if grammar is not None:
        rows = {work.request.id: 1 + len(work.drafts) for work in step}
        for id in grammar.structured_output_request_ids:
            masks[id], start = grammar.grammar_bitmask[start : start + rows[id]], start + rows[id]
    return masks


def _accepted(draws: list[Draw], drafts: list[int]) -> list[Draw]:
    """A draw stands if each earlier one came out as its draft, so drafts change no result."""
    agreed = next((i for i, draft in enumerate(drafts) if draws[i].token != draft), len(drafts))
    return draws[: agreed + 1]


def _join_logprobs(kept: list[list[Draw]]) -> LogprobsLists | None:
    per_request = [[draw.logprobs for draw in own if draw.logprobs] for own in kept]
    rows = [row for own in per_request for row in own]
    if not rows:
        return None
    shape = len(rows), max(len(ids) for ids, _, _ in rows)
    all_ids, all_values = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    for i, (ids, values, _) in enumerate(rows):
        all_ids[i, : len(ids)], all_values[i, : len(ids)] = ids, values
    starts = np.cumsum([0, *map(len, per_request)]).tolist()
    return LogprobsLists(all_ids, all_values, np.array([rank for _, _, rank in rows]), starts)
