"""One token to be sampled, and its description in the terms of vLLM's sampler."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import make_tensor_with_pad
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessors, build_logitsprocs
from vllm.v1.sample.metadata import SamplingMetadata

from hpu_attn.vllm_plugin.requests import Request, Scheduled

_HOST = torch.device("cpu")


@dataclass(eq=False)
class Draw:
    request: Request
    place: int  # of its hidden state in the step
    assumed: list[int]  # the drafts that it comes after
    grammar_mask: np.ndarray | None
    token: int = -1
    logprobs: tuple[np.ndarray, np.ndarray, int] | None = None  # ids, values, the token's rank

    @classmethod
    def all_of(cls, work: Scheduled, masks: np.ndarray | None) -> list["Draw"]:
        """One after the request's last token, and one after each draft."""
        first = work.place + len(work.tokens) - len(work.drafts) - 1
        return [
            cls(work.request, first + i, work.drafts[:i], None if masks is None else masks[i])
            for i in range(len(work.drafts) + 1 if work.samples else 0)
        ]

    @property
    def is_penalised(self) -> bool:
        params = self.request.params
        return bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )

    @property
    def is_seeded(self) -> bool:
        return self.request.params.seed is not None and self.request.params.temperature > 0

    @cached_property
    def is_plain(self) -> bool:
        request, params = self.request, self.request.params
        return not (
            self.is_penalised
            or self.is_seeded
            or self.grammar_mask is not None
            or params.num_logprobs is not None
            or params.min_tokens > len(request.tokens) - request.prompt_len
            or params.min_p
            or params.logit_bias
            or params.allowed_token_ids
            or params.bad_words_token_ids
        )

    def generator(self) -> torch.Generator:
        """Seeded by position, so that neither batching, preemption nor drafts change the token."""
        entropy = self.request.params.seed % 2**64, len(self.request.tokens) + len(self.assumed)
        return torch.Generator().manual_seed(
            int(np.random.SeedSequence(entropy).generate_state(1)[0])
        )


class DrawDescriber:
    def __init__(self, config: VllmConfig) -> None:
        self._vocabulary = config.model_config.get_vocab_size()
        self._processors = build_logitsprocs(config, _HOST, False, False)
        self._processed_rows = 0

    def describe(self, draws: list[Draw], device: torch.device) -> SamplingMetadata:
        """The draws are all plain, or all on the host."""
        params = [draw.request.params for draw in draws]

        def column(name: str) -> torch.Tensor:
            return torch.tensor(
                [getattr(p, name) for p in params], dtype=torch.float32, device=device
            )

        # Both filters or neither, and never `all_random`: each variant is a compilation.
        filtered = any(p.top_p < 1 or p.top_k > 0 for p in params)
        top_k = [
            min(p.top_k, self._vocabulary) if p.top_k > 0 else self._vocabulary for p in params
        ]
        metadata = SamplingMetadata(
            temperature=column("temperature"),
            all_greedy=all(p.temperature == 0 for p in params),
            all_random=False,
            top_p=column("top_p") if filtered else None,
            top_k=torch.tensor(top_k, device=device) if filtered else None,
            generators={},
            max_num_logprobs=None,
            no_penalties=True,
            prompt_token_ids=None,
            frequency_penalties=None,
            presence_penalties=None,
            repetition_penalties=None,
            output_token_ids=[],
            allowed_token_ids_mask=None,
            bad_words_token_ids={},
            logitsprocs=LogitsProcessors(),
        )
        if not draws[0].is_plain:
            self._add_host_features(metadata, draws)
            for name in ("frequency", "presence", "repetition"):
                setattr(metadata, f"{name}_penalties", column(f"{name}_penalty"))
        return metadata

    def _add_host_features(self, metadata: SamplingMetadata, draws: list[Draw]) -> None:
        params = [draw.request.params for draw in draws]
        prompts = [
            d.request.tokens[: d.request.prompt_len] if d.is_penalised else [] for d in draws
        ]
        outputs = [d.request.tokens[d.request.prompt_len :] + d.assumed for d in draws]
        metadata.output_token_ids = outputs
        metadata.generators = {i: d.generator() for i, d in enumerate(draws) if d.is_seeded}
        if any(prompts):
            metadata.no_penalties = False
            metadata.prompt_token_ids = make_tensor_with_pad(prompts, self._vocabulary, torch.int64)
        counts = [self._vocabulary if p.logprobs == -1 else p.logprobs for p in params]
        metadata.max_num_logprobs = max((n for n in counts if n is not None), default=None)
        metadata.logprob_token_ids = {}
        for i, p in enumerate(params):
            if p.logprob_token_ids:
                metadata.logprob_token_ids[i] = p.logprob_token_ids
            if p.bad_words_token_ids:
                metadata.bad_words_token_ids[i] = p.bad_words_token_ids
            if p.allowed_token_ids:
                if metadata.allowed_token_ids_mask is None:
                    metadata.allowed_token_ids_mask = torch.zeros(
                        len(draws), self._vocabulary, dtype=torch.bool
                    )
                metadata.allowed_token_ids_mask[i] = True
                metadata.allowed_token_ids_mask[i, p.allowed_token_ids] = False
        # The processors follow a batch row by row. Ours is new each time, so every row is replaced.
        added = [(i, p, None, outputs[i]) for i, p in enumerate(params)]
        update = BatchUpdate(len(draws), range(len(draws), self._processed_rows), added, [])
        for processor in self._processors.all:
            processor.update_state(update)
        metadata.logitsprocs, self._processed_rows = self._processors, len(draws)
