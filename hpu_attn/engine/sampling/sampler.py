"""The sampler as a runner sees it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.config.errors import InputError
from hpu_attn.device.integers import select
from hpu_attn.engine.sampling import inputs as columns
from hpu_attn.engine.sampling import processors, rng, selection
from hpu_attn.engine.sampling.config import SamplerConfig
from hpu_attn.engine.sampling.constraints import ConstraintRows
from hpu_attn.engine.sampling.filters import Filters, apply_filters
from hpu_attn.engine.sampling.inputs import GrammarRows, Indices, RequestArrays, SamplingInputs
from hpu_attn.engine.sampling.logprobs import Logprobs, compute_logprobs
from hpu_attn.engine.sampling.params import SamplingParams
from hpu_attn.engine.sampling.thresholds import ThresholdSearch
from hpu_attn.engine.sampling.variants import Variant, graph_variants


class SamplerOutput(NamedTuple):
    # int32 [rows]. A failed row has NO_TOKEN_LEFT or LOGITS_NOT_FINITE, which are negative, so
    # clamp the tokens before they feed the next step.
    tokens: Tensor
    logprobs: Logprobs[Tensor] | None  # None unless `variant.logprobs`


class Sampler:
    """Call `admit` once for a request, then `prepare` on the host and `sample` for each step.

    `sample` and `score` change none of their arguments, and can be compiled or captured.
    """

    def __init__(self, config: SamplerConfig, device: torch.device | str) -> None:
        self.config = config
        self.graph_variants = graph_variants(config)
        self._requests = RequestArrays(config)
        self._constraints = ConstraintRows(config, device)
        self._search = ThresholdSearch(device)
        self._unseeded_admissions = 0

    def admit(self, row: int, params: SamplingParams, prompt_len: int) -> SamplingParams:
        """Give a request its row of the token table, in place of whichever request had it.

        The result is `params` with a seed. Admit that after a preemption, in any row, and the
        request continues with the random numbers that it would have had.
        """
        config = self.config
        if not 0 <= row < config.max_requests:
            raise InputError(f"Row {row} is not among the sampler's {config.max_requests} rows.")
        params.check(config)
        if params.seed is None:
            params = replace(params, seed=rng.derive_seed(config.seed, self._unseeded_admissions))
            self._unseeded_admissions += 1
        constraint_row = config.max_requests
        if params.logprob_token_ids or Variant.of_request(params, config).constraints:
            constraint_row = row
            self._constraints.write(row, params)
        self._requests.write(row, params, prompt_len, constraint_row)
        return params

    def prepare(
        self, rows: Indices, lengths: Indices, size: int, grammar: GrammarRows | None = None
    ) -> tuple[SamplingInputs[np.ndarray], Variant]:
        """Give a step's inputs, padded to `size` rows, and the least variant that serves them.

        Row `i` of the logits follows the first `lengths[i]` tokens in row `rows[i]` of the token
        table. So a request with drafts appears several times, with growing lengths.
        """
        return self._requests.gather(rows, lengths, size, grammar)

    def graph_variant(self, variant: Variant) -> Variant:
        """Round a step's variant up to one of `graph_variants`, which gives the same results."""
        return next(graph for graph in self.graph_variants if graph.covers(variant))

    def sample(
        self, logits: Tensor, inputs: SamplingInputs[Tensor], token_table: Tensor, variant: Variant
    ) -> SamplerOutput:
        """Sample from logits [rows, vocabulary], with the stages in vLLM's order.

        The token table is int32 [requests, any width that holds the longest row's tokens].
        """
        if not any(variant):
            # bfloat16 has the range of float32, so a wider copy would change nothing.
            logits = logits if logits.dtype == torch.bfloat16 else logits.float()
            return SamplerOutput(selection.greedy_tokens(logits).squeeze(1), None)
        ints = inputs.ints.split(1, dim=1)
        floats = inputs.floats.split(1, dim=1)
        stays_bfloat16 = logits.dtype == torch.bfloat16 and not variant.shifts_logits
        raw = logits.float()
        if variant.grammar:
            assert inputs.grammar_bitmask is not None
            # vLLM masks the logits before its sampler sees them, so its raw logprobs show it too.
            bitmask = select(ints[columns.HAS_GRAMMAR] > 0, inputs.grammar_bitmask, -1)
            raw = processors.apply_bitmask(raw, bitmask)
        logits = self._constrain(raw, inputs, token_table, variant)
        tokens = selection.greedy_tokens(logits)
        if variant.random:
            temperature = floats[columns.TEMPERATURE]
            divisor = torch.where(temperature > 0, temperature, 1.0)
            logits = logits / divisor
            if variant.has_filters:
                filters = Filters(
                    log_min_p=floats[columns.LOG_MIN_P],
                    narrow_top_k=ints[columns.NARROW_TOP_K],
                    wide_top_k_drops=floats[columns.WIDE_TOP_K_DROPS],
                    top_p_drops=floats[columns.TOP_P_DROPS],
                )
                bfloat16_divisor = divisor if stays_bfloat16 else None
                logits = apply_filters(logits, filters, variant, self._search, bfloat16_divisor)
            keys = inputs.ints[:, columns.FIRST_KEY :]
            sampled = selection.random_tokens(logits, keys, positions=inputs.lengths.unsqueeze(1))
            # Logits that overflow at their temperature have no softmax. Its limit is the argmax.
            has_softmax = logits.amax(1, keepdim=True).abs() < torch.inf
            tokens = select((temperature > 0) & (tokens >= 0) & has_softmax, sampled, tokens)
        logprobs = None
        if variant.logprobs:
            scored = raw if self.config.logprobs_mode.startswith("raw") else logits
            constraint_rows = inputs.ints[:, columns.CONSTRAINT_ROW]
            chosen = self._constraints.tensors.logprob_token_ids.index_select(0, constraint_rows)
            logprobs = compute_logprobs(scored, tokens, chosen, variant.all_logprobs, self.config)
        return SamplerOutput(tokens.squeeze(1), logprobs)

    def score(self, logits: Tensor, targets: Tensor) -> Logprobs[Tensor]:
        """Give the prompt logprobs of int32 targets [rows], to which no processor applies."""
        keep_all = self.config.needs_all_logprobs(self.config.max_logprobs)
        return compute_logprobs(logits.float(), targets.unsqueeze(1), None, keep_all, self.config)

    def _constrain(
        self, logits: Tensor, inputs: SamplingInputs[Tensor], token_table: Tensor, variant: Variant
    ) -> Tensor:
        """Apply the constraints and the penalties, which read the token table."""
        if not variant.shifts_logits:
            return logits
        ints = inputs.ints.split(1, dim=1)
        floats = inputs.floats.split(1, dim=1)
        history = processors.History(
            tokens=token_table.index_select(0, inputs.ints[:, columns.TABLE_ROW]),
            prompt_lens=ints[columns.PROMPT_LEN],
            lengths=inputs.lengths.unsqueeze(1),
        )
        if variant.constraints:
            constraints = self._constraints.select(inputs.ints[:, columns.CONSTRAINT_ROW])
            too_short = history.lengths - history.prompt_lens < ints[columns.MIN_TOKENS]
            allowed = select(too_short, constraints.min_tokens_bitmask, -1)
            logits = processors.apply_bitmask(logits + constraints.bias, allowed)
            logits = processors.apply_bad_words(
                logits, history, constraints.bad_word_tokens, constraints.bad_word_offsets
            )
        if variant.penalties:
            logits = processors.apply_penalties(
                logits,
                history,
                repetition=floats[columns.REPETITION],
                frequency=floats[columns.FREQUENCY],
                presence=floats[columns.PRESENCE],
            )
        return logits
