"""The sampler as a runner sees it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_attn.config.errors import InputError
from hpu_attn.device.integers import select
from hpu_attn.engine.sampling import inputs as columns
from hpu_attn.engine.sampling import processors, rng, selection
from hpu_attn.engine.sampling.config import SamplerConfig
from hpu_attn.engine.sampling.constraints import Constraints
from hpu_attn.engine.sampling.inputs import Indices, RequestArrays, SamplingInputs
from hpu_attn.engine.sampling.logprobs import Logprobs, compute_logprobs
from hpu_attn.engine.sampling.params import SamplingParams
from hpu_attn.engine.sampling.variants import Variant, graph_variants


class SamplerOutput(NamedTuple):
    # int32 [rows]. A failed row has NO_TOKEN_LEFT or LOGITS_NOT_FINITE, which are negative, so
    # clamp the tokens before they feed the next step.
    tokens: Tensor
    logprobs: Logprobs | None  # None unless `variant.logprobs`


class Sampler:
    """Call `admit` once for a request, then `prepare` on the host and `sample` for each step.

    `sample` and `score` change none of their arguments, and can be compiled or captured.
    """

    def __init__(self, config: SamplerConfig, device: torch.device | str) -> None:
        self.config = config
        self.graph_variants = graph_variants(config)
        self._requests = RequestArrays(config)
        self._constraints = Constraints.allocate(config, device)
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
            self._constraints.write(row, Constraints.of_request(params, config))
        self._requests.write(row, params, prompt_len, constraint_row)
        return params

    def prepare(
        self,
        rows: Indices,
        lengths: Indices,
        size: int,
        grammar: tuple[Indices, NDArray[np.int32]] | None = None,
    ) -> tuple[SamplingInputs, Variant]:
        """Give a step's inputs, padded to `size` rows, and the least variant that serves them.

        Row `i` of the logits follows the first `lengths[i]` tokens in row `rows[i]` of the token
        table. So a request with drafts appears several times, with growing lengths. `grammar`
        holds the indices `i` that have a grammar, and a row of vLLM's bitmask for each.
        """
        return self._requests.gather(rows, lengths, size, grammar)

    def graph_variant(self, variant: Variant) -> Variant:
        """Round a step's variant up to one of `graph_variants`, which gives the same results."""
        return next(graph for graph in self.graph_variants if graph.covers(variant))

    def sample(
        self, logits: Tensor, inputs: SamplingInputs, token_table: Tensor, variant: Variant
    ) -> SamplerOutput:
        """Sample from logits [rows, vocabulary], with the stages in vLLM's order.

        The token table is int32 [requests, any width that holds the longest row's tokens].
        """
        if not any(variant):
            # bfloat16 has the range of float32, so a wider copy would change nothing.
            logits = logits if logits.dtype == torch.bfloat16 else logits.float()
            return SamplerOutput(selection.greedy_tokens(logits).squeeze(1), None)
        ints, floats = inputs.ints.split(1, dim=1), inputs.floats.split(1, dim=1)
        raw = logits.float()
        if variant.grammar:
            # vLLM masks the logits before its sampler sees them, so its raw logprobs show it too.
            bitmask = select(ints[columns.HAS_GRAMMAR] > 0, inputs.grammar_bitmask, -1)
            raw = processors.apply_bitmask(raw, bitmask)
        logits = self._constrain(raw, inputs, token_table, variant)
        tokens = selection.greedy_tokens(logits)
        if variant.random:
            temperature = floats[columns.TEMPERATURE]
            logits = logits / torch.where(temperature > 0, temperature, 1.0)
            if variant.min_p:
                logits = processors.apply_min_p(logits, floats[columns.LOG_MIN_P])
            if variant.top_k_top_p:
                count, mass = ints[columns.TOP_K_DROPS], floats[columns.TOP_P_DROPS]
                logits = processors.apply_top_k_top_p(logits, count, mass)
            keys, positions = inputs.ints[:, columns.FIRST_KEY :], inputs.lengths.unsqueeze(1)
            sampled = selection.random_tokens(logits, keys, positions)
            # Logits that overflow at their temperature have no softmax. Its limit is the argmax.
            has_softmax = logits.amax(1, keepdim=True).abs() < torch.inf
            tokens = select((temperature > 0) & (tokens >= 0) & has_softmax, sampled, tokens)
        logprobs = None
        if variant.logprobs:
            scored = raw if self.config.logprobs_mode.startswith("raw") else logits
            constraint_rows = inputs.ints[:, columns.CONSTRAINT_ROW]
            chosen = self._constraints.logprob_token_ids.index_select(0, constraint_rows)
            logprobs = compute_logprobs(scored, tokens, chosen, variant.all_logprobs, self.config)
        return SamplerOutput(tokens.squeeze(1), logprobs)

    def score(self, logits: Tensor, targets: Tensor) -> Logprobs:
        """Give the prompt logprobs of int32 targets [rows], to which no processor applies."""
        keep_all = self.config.needs_all_logprobs(self.config.max_logprobs)
        return compute_logprobs(logits.float(), targets.unsqueeze(1), None, keep_all, self.config)

    def _constrain(
        self, logits: Tensor, inputs: SamplingInputs, token_table: Tensor, variant: Variant
    ) -> Tensor:
        """Apply the constraints and the penalties, which read the token table."""
        ints, floats = inputs.ints.split(1, dim=1), inputs.floats.split(1, dim=1)
        prompt_lens, lengths = ints[columns.PROMPT_LEN], inputs.lengths.unsqueeze(1)
        if variant.constraints or variant.penalties:
            history = token_table.index_select(0, inputs.ints[:, columns.TABLE_ROW])
        if variant.constraints:
            rows = inputs.ints[:, columns.CONSTRAINT_ROW]
            own = Constraints._make(tensor.index_select(0, rows) for tensor in self._constraints)
            too_short = lengths - prompt_lens < ints[columns.MIN_TOKENS]
            allowed = select(too_short, own.min_tokens_bitmask, -1)
            logits = processors.apply_bitmask(logits + own.bias, allowed)
            words = own.bad_word_tokens, own.bad_word_offsets
            logits = processors.apply_bad_words(logits, history, prompt_lens, lengths, *words)
        if variant.penalties:
            penalties = (
                floats[columns.REPETITION],
                floats[columns.FREQUENCY],
                floats[columns.PRESENCE],
            )
            logits = processors.apply_penalties(logits, history, prompt_lens, lengths, *penalties)
        return logits
