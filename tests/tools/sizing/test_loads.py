import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.tools.sizing.loads import Load, sequences_in_cache, typical_loads

WINDOWS = st.lists(st.none() | st.integers(1, 40), min_size=1, max_size=3)


def test_a_window_holds_only_the_blocks_that_it_sees():
    # Position 99 lies in block 12, and its window of 20 begins at position 80, in block 10.
    assert sequences_in_cache(100, Limits(8, 100, 16, 49, 8), [None, 20]) == 48 // (13 + 3)
    assert sequences_in_cache(100, Limits(8, 100, 16, 48, 8), [None, 20]) == 2


@given(WINDOWS, st.integers(1, 90), st.integers(2, 60), st.integers(1, 9), st.data())
def test_typical_steps_fit_and_share_only_their_prefix(windows, context, blocks, size, data):
    limits, first = Limits(6, 90, 16, blocks, size), data.draw(st.integers(0, len(windows) - 1))
    for load in typical_loads(limits, windows, [context], [2, 9]):
        step = load.step(windows, size, first, np.arange(1, blocks), ())
        assert len(step.request_ids) <= 6
        assert step.num_scheduled_tokens.sum() <= 16
        meanings = {}
        for sequence, name in enumerate(step.request_ids):
            for table, window in enumerate(windows):
                start = max(0, step.num_computed_tokens[sequence] - window + 1) if window else 0
                for position in range(start, load.length):
                    block = step.block_tables[name][table][position // size]
                    meaning = table, position // size, position >= load.shared and name
                    assert meanings.setdefault(block, meaning) == meaning
        assert sorted(meanings) == [*range(1, 1 + load.blocks(windows, size))]
        assert meanings[1][0] == first


@given(st.none() | st.integers(1, 40), st.integers(1, 90), st.integers(1, 9))
def test_a_loads_batch_has_the_blocks_of_its_step(window, context, size):
    for load in typical_loads(Limits(6, 90, 16, 600, size), [window], [context], [2, 9]):
        step = load.step([window], size, 0, np.arange(600), ())
        batch = load.batch(window, size)
        start = max(0, load.length - load.queries - window + 1) if window else 0
        positions = np.arange(start, load.length)
        for sequence, name in enumerate(step.request_ids):
            blocks = np.array(step.block_tables[name][0])[positions // size]
            assert np.array_equal(batch.slots(sequence, positions) // size, blocks)


def test_the_largest_batch_that_fits_is_among_the_decodes():
    loads = [*typical_loads(Limits(64, 32, 64, 41, 8), [None], [16, 32], [1, 16])]
    decodes = [x for x in loads if x.queries == 1 and not x.shared]
    assert decodes == [Load(1, 16), Load(16, 16), Load(20, 16), Load(1, 32), Load(10, 32)]
