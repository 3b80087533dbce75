"""Synthetic traffic through vLLM's own block manager, for the placement benchmark."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from hpu_attn.attention.planning.batch import Ints

_BLOCK_SIZE = 128
_MOST_RUNNING = 128
_PREFIX_TOKENS = 1024


@dataclass(frozen=True)
class Traffic:
    """Prompts have 64 to 2,048 tokens after any prefix, and outputs 32 to 512."""

    arrivals_per_step: float
    burst: int = 1  # requests that arrive together
    prefixes: int = 0  # each prompt begins with one of so many
    num_blocks: int = 4096
    requests: int = 600
    seed: int = 0


class TraceReplay:
    """First come, first served; when blocks run out, the newest request is preempted."""

    def __init__(self, traffic: Traffic, prefix_caching: bool) -> None:
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash

        from hpu_attn.vllm_plugin.versions.block_manager import block_manager

        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(_BLOCK_SIZE, sha256)
        self._manager = block_manager(traffic.num_blocks, _BLOCK_SIZE, 8192, prefix_caching)
        self._traffic = traffic
        self._random = random.Random(traffic.seed)
        self._waiting: deque[Any] = deque()
        self._running: dict[Any, list[int]] = {}  # each request's blocks
        self.preemptions = 0

    def steps(self) -> Iterator[tuple[Ints, Ints]]:
        """For each step that has work: the blocks in use, and those just allocated."""
        traffic = self._traffic
        sent = 0
        while sent < traffic.requests or self._running or self._waiting:
            if (
                sent < traffic.requests
                and self._random.random() < traffic.arrivals_per_step / traffic.burst
            ):
                self._waiting += map(self._request, range(sent, sent + traffic.burst))
                sent += traffic.burst
            fresh = self._grow() + self._admit()
            if self._running:
                in_use = np.fromiter(chain(*self._running.values()), np.int64)
                yield in_use, np.array(fresh, np.int64)
            for request in list(self._running):
                request.num_computed_tokens = request.num_tokens
                request.append_output_token_ids(0)
                if request.num_output_tokens == request.max_tokens:
                    self._release(request)

    def _request(self, number: int) -> Any:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        prefixes = self._traffic.prefixes
        prefix = [self._random.randrange(prefixes)] * _PREFIX_TOKENS if prefixes else []
        prompt = prefix + [prefixes + number] * self._random.randint(64, 2048)
        params = SamplingParams(max_tokens=self._random.randint(32, 512))
        return Request(str(number), prompt, params, None, block_hasher=self._hasher)

    def _grow(self) -> list[int]:
        fresh = []
        for request in list(self._running):
            # The block manager has work only at a block's first token and at its last.
            while request.num_tokens % _BLOCK_SIZE < 2 and request in self._running:
                if (new := self._manager.allocate_slots(request, 1)) is not None:
                    fresh += new.get_block_ids()[0]
                    self._running[request] += new.get_block_ids()[0]
                    break
                newest = next(reversed(self._running))
                self._release(newest)
                self._waiting.appendleft(newest)
                self.preemptions += 1
        return fresh

    def _admit(self) -> list[int]:
        fresh = []
        while self._waiting and len(self._running) < _MOST_RUNNING:
            request = self._waiting[0]
            hits, known, *_ = self._manager.get_computed_blocks(request)
            new = self._manager.allocate_slots(request, request.num_tokens - known, known, hits)
            if new is None:
                break
            fresh += new.get_block_ids()[0]
            self._running[self._waiting.popleft()] = self._manager.get_block_ids(
                request.request_id
            )[0]
        return fresh

    def _release(self, request: Any) -> None:
        self._manager.free(request)
        request.num_computed_tokens = 0
        del self._running[request]
