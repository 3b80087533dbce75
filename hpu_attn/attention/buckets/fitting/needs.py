"""What each of many steps needs of a bucket, as a few numbers that all are compared by at once."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from hpu_attn.attention.buckets.fitting.samples import Sample
from hpu_attn.attention.planning.batch import Ints, ceil_div, first_visible, starts_of


class Needs(NamedTuple):
    """Each array has a number for each sample, which is 0 for one without sequences."""

    sequences: Ints
    tokens: Ints
    longest_chunk: Ints
    longest_context: Ints
    keys: Ints
    private_blocks: Ints  # that one sequence reads
    shared_blocks: Ints  # that several read
    shared_reads: Ints  # how often those are read in all

    @classmethod
    def of(cls, samples: Sequence[Sample], block_size: int, window: int | None) -> "Needs":
        counts = np.array([len(sample.queries) for sample in samples], np.int64)
        # These have a number for each sequence of each sample.
        owners = np.arange(len(samples)).repeat(counts)
        queries = _joined([sample.queries for sample in samples])
        contexts = _joined([sample.contexts for sample in samples])
        parents = _joined([sample.parents for sample in samples]) + starts_of(counts)[owners]
        common = _joined([sample.common for sample in samples])
        first_keys = first_visible(contexts, window)
        blocks = ceil_div(contexts + queries, block_size) - first_keys // block_size
        # Blocks are counted as shared only while no window has moved.
        inherited = common // block_size * (first_keys + first_keys[parents] == 0)
        passed_on = inherited.copy()
        np.maximum.at(passed_on, parents, inherited)

        def total(numbers: np.ndarray) -> Ints:
            return np.bincount(owners, numbers, len(samples)).astype(np.int64)

        def largest(numbers: Ints) -> Ints:
            result = np.zeros(len(samples), np.int64)
            np.maximum.at(result, owners, numbers)
            return result

        return cls(
            sequences=counts,
            tokens=total(queries),
            longest_chunk=largest(queries),
            longest_context=largest(contexts - first_keys),
            keys=total(contexts + queries - first_keys),
            private_blocks=total(blocks - passed_on),
            shared_blocks=total(passed_on - inherited),
            shared_reads=total(passed_on),
        )

    @property
    def distinct_blocks(self) -> Ints:
        return self.private_blocks + self.shared_blocks


_Arrays = TypeVar("_Arrays", bound=tuple[np.ndarray, ...])


def selected(arrays: _Arrays, which: np.ndarray | tuple[slice, None]) -> _Arrays:
    """Index each array of a named tuple."""
    return type(arrays)(*[array[which] for array in arrays])


def _joined(arrays: list[Ints]) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *arrays])
