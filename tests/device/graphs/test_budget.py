"""Which graphs are held when not all fit."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.config.settings import Settings
from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import GraphBackend
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.device.memory import Memory
from hpu_attn.device.registry import device_for


class Card(GraphBackend, Memory):
    """Each letter is a shape, and the capitals are prompts. A graph takes 10 bytes by default."""

    keeps_activations = True

    def __init__(self, budget, sizes=(), agree=lambda number: number, tokens=()):
        self.tokens = dict(tokens)
        self.sizes, self.held, self.captures = dict(sizes), {}, ""
        cpu = device_for("cpu")
        device = Device(cpu.torch_device, cpu.runtime, self, self, cpu.ops)
        self.graphs = GraphSet(device, Settings(skip_warmup=True), True, agree)
        self.graphs.warm_up([], budget)

    def in_use(self):
        return sum(self.held.values())

    def capture(self, program):
        self.captures += self._running
        return Replay(self, self._running)

    def run(self, letters):
        """Gives the letters that a graph served, and a dot for each other."""
        served = ""
        for letter in letters:
            self._running, self.replayed = letter, False

            def program(inputs):
                self.replayed = False

            graph = Graph(letter, program, lambda: np.zeros(1), is_prompt=letter.isupper())
            graph = graph._replace(tokens=self.tokens.get(letter, 0))
            self.graphs.run(graph, np.ones(1))
            served += letter if self.replayed else "."
        return served


class Replay:
    def __init__(self, card, letter):
        self._card, self._letter = card, letter
        card.held[letter] = card.sizes.get(letter, 10)

    def __call__(self):
        self._card.replayed = True

    def __del__(self):
        del self._card.held[self._letter]


@pytest.mark.parametrize(
    ("runs", "served"),
    [
        ("abcccab", "ab..c.b"),  # The least recently used gives way, at a shape's third run.
        ("abacccab", "aba..ca."),
        ("abcabcabcabc", "ab.ab.ab.ab."),  # Shapes that take turns do not displace each other.
        ("aAbA", "aAb."),  # A prompt gives way at once, even to a decode that is older.
        ("abAAAAAA", "ab......"),  # A decode never gives way to a prompt.
        ("aABBBA", "aA..B."),
    ],
)
def test_graphs_give_way_as_worked_by_hand_with_room_for_two(runs, served):
    assert Card(20).run(runs) == served


def test_a_graph_that_turns_out_too_large_is_captured_once_and_displaces_none():
    card = Card(25, {"x": 26})
    assert card.run("abxxxxxxab") == "ab......ab"
    assert card.captures == "abx"


def test_a_long_prompt_is_captured_only_where_smaller_graphs_show_that_it_will_fit():
    tokens = {"a": 4, "A": 512, "B": 2048}
    card = Card(10_000, {letter: 10 * count for letter, count in tokens.items()}, tokens=tokens)
    assert card.run("AaABBBB") == ".aA...."
    assert card.captures == "aA"


SIZES = st.dictionaries(st.sampled_from("abcdAB"), st.integers(0, 30))
RUNS = st.lists(st.tuples(st.sampled_from("abcdAB"), st.integers(1, 4)), max_size=12).map(
    lambda bursts: "".join(letter * count for letter, count in bursts)
)


@given(sizes=SIZES, runs=RUNS, budget=st.integers(30, 60))
def test_the_budget_holds_and_a_decode_in_use_gets_its_graph(sizes, runs, budget):
    card = Card(budget, sizes)
    for i, letter in enumerate(runs):
        decodes = set(filter(str.islower, card.held))
        served = card.run(letter)
        assert card.in_use() <= budget
        if letter.isupper():
            assert decodes <= card.held.keys()
        elif runs[: i + 1].endswith(3 * letter):
            assert served == letter


def test_ranks_with_other_sizes_and_budgets_decide_alike_and_talk_only_at_captures():
    barrier, given_numbers, talks = Barrier(2, timeout=20), [0, 0], [0, 0]

    def rank(number, budget, sizes):
        def agree(own):
            given_numbers[number] = own
            talks[number] += 1
            barrier.wait()
            largest = max(given_numbers)
            barrier.wait()
            return largest

        card = Card(budget, sizes, agree)
        return card.run("aAbbcccc" + "cb" * 20), card.captures

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(rank, [0, 1], [100, 35], [{"a": 20}, {"c": 15}])
    assert first == second == ("aAbb..cc" + "cb" * 20, "aAbcc")
    assert talks == [1 + len("aAbcc")] * 2
