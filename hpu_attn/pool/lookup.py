"""How much of a sequence the pool can supply. The store is asked in the background."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import compress
from typing import NamedTuple

from hpu_attn.pool.batcher import Batcher
from hpu_attn.pool.earlier_spaces import EarlierSpaces
from hpu_attn.pool.keys import HybridSpace, KeySpace
from hpu_attn.pool.labels import label_of
from hpu_attn.pool.stamps import Clock
from hpu_attn.pool.store import Stamps, Store, StoreError, Usage

logger = logging.getLogger(__name__)
Held = list[KeySpace | None]  # for each block, the first key space that has all of it
_KEYS_PER_CALL = 16384
_MOST_PROMOTIONS_WAITING = 4096
_SECONDS_BETWEEN_LABELS = 60  # Someone may have emptied the store.


def held_blocks(store: Store, spaces: Sequence[KeySpace], hashes: Sequence[str]) -> Held:
    """A block is held if every stage, head rank and layer has it. One question to the store."""
    # By space, since one mostly has all the hits, and a cluster is asked for those most cheaply
    # when they come together.
    found = store.holds([space.keys_of_block(hash) for space in spaces for hash in hashes])
    rows = (found[number :: len(hashes)] for number in range(len(hashes)))
    return [spaces[row.index(True)] if any(row) else None for row in rows]


def hit_tokens(
    held: Sequence[object], block_size: int, num_tokens: int, first_block: int = 0
) -> int:
    """Where the run of held blocks from `first_block` ends. One token is always left to compute."""
    end = next((i for i in range(first_block, len(held)) if not held[i]), len(held))
    return min(max(end, first_block) * block_size, num_tokens - 1)


def held_states(store: Store, spaces: dict[str, KeySpace | None]) -> set[str]:
    """Of these blocks, by hash, those whose recurrent states the space that holds them has too."""
    keys = {
        hash: space.state_keys_of_block(hash)
        for hash, space in spaces.items()
        if isinstance(space, HybridSpace)
    }
    if not keys:
        return set()
    return set(compress(keys, store.holds(list(keys.values()))))


class Answer(NamedTuple):
    blocks: Held
    states: frozenset[int] = frozenset()  # the numbers of the held blocks whose states are held

    def before(self, number: int) -> "Answer":
        """Forget this block and those after it."""
        states = frozenset(held for held in self.states if held < number)
        return Answer(self.blocks[:number], states)

    def last_state(self, first_block: int, end_block: int) -> int:
        """Count the blocks up to the last state in this range. Without any, give `first_block`."""
        ends = (number + 1 for number in self.states if first_block <= number < end_block)
        return max(ends, default=first_block)


class _Question(NamedTuple):
    hashes: list[str]
    stamp: int


class Lookups:
    """What a lookup finds is promoted afterwards, so no answer waits for a writer."""

    def __init__(
        self,
        store: Store,
        spaces: Sequence[KeySpace],
        earlier_spaces: Sequence[KeySpace],
        model_name: str,
    ) -> None:
        """`earlier_spaces` are asked only while they may hold entries, and after `spaces`."""
        self._store = store
        self._spaces = spaces
        self._earlier = EarlierSpaces(store, earlier_spaces, model_name)
        self._labels = {space.name: label_of(space, model_name) for space in spaces}
        self._clock = Clock()
        self._labels_due = 0.0
        self._usage_due = 0.0
        self._usage: list[Usage] = []  # the last one read, until it is taken
        self._asking = Batcher(self._look_up, _KEYS_PER_CALL, threads=2)
        self._promoting = Batcher(self._promote, _KEYS_PER_CALL)
        self._promote([])
        self._earlier.start()

    @property
    def spaces(self) -> list[KeySpace]:
        """Those that a lookup asks about now."""
        return [*self._spaces, *self._earlier.to_ask]

    def ask(self, hashes: Sequence[str]) -> tuple[Future[Answer], int]:
        """Also gives the sequence's stamp. The future may end with a StoreError."""
        stamp = self._clock.draw(len(hashes))
        if not hashes:  # A short prompt need not wait for anything.
            answered: Future[Answer] = Future()
            answered.set_result(Answer([]))
            return answered, stamp
        keys_per_block = sum(len(space.keys_of_block("")) for space in self.spaces)
        answer = self._asking.submit(_Question([*hashes], stamp), len(hashes) * keys_per_block)
        return answer, stamp

    def new_usage(self) -> Usage | None:
        return self._usage.pop() if self._usage else None

    def close(self) -> None:
        self._earlier.close()
        self._asking.close()
        self._promoting.close()

    def _look_up(self, questions: list[_Question]) -> list[Answer]:
        distinct = [*{hash: None for question in questions for hash in question.hashes}]
        held = dict(zip(distinct, held_blocks(self._store, self.spaces, distinct), strict=True))
        with_states = held_states(self._store, held)
        stamps = {}
        answers = []
        for question in questions:
            states = set()
            for number, hash in enumerate(question.hashes):
                space = held[hash]
                keys = space.keys_of_block(hash) if space else []
                if isinstance(space, HybridSpace) and hash in with_states:
                    keys += space.state_keys_of_block(hash)
                    states.add(number)
                stamps.update(dict.fromkeys(keys, question.stamp - number))
            answers.append(Answer([held[hash] for hash in question.hashes], frozenset(states)))
        if len(self._promoting) < _MOST_PROMOTIONS_WAITING:
            with _as_housekeeping(RuntimeError):  # Python is exiting.
                self._promoting.submit(stamps, len(stamps))
        return answers

    def _promote(self, batches: list[Stamps]) -> list[None]:
        pairs = sorted((stamp, key) for stamps in batches for key, stamp in stamps.items())
        highest_stamps = {key: stamp for stamp, key in pairs}
        with _as_housekeeping():
            self._clock.highest_in_store = self._store.promote(highest_stamps)
        if (now := time.monotonic()) >= self._labels_due:
            self._labels_due = now + _SECONDS_BETWEEN_LABELS
            with _as_housekeeping():
                self._store.label(self._labels | self._earlier.labels())
        if now >= self._usage_due:
            self._usage_due = now + 1
            with _as_housekeeping():
                self._usage[:] = [self._store.usage()]
        return [None] * len(batches)


@contextmanager
def _as_housekeeping(kind: type[Exception] = StoreError) -> Iterator[None]:
    """A store that takes no writes is no fault for a reader. Start-up and the saves report it."""
    try:
        yield
    except kind as error:
        logger.debug("The KV pool's housekeeping has failed: %s", error)
