"""Mixed steps on the Gaudi device layer: one pass each, whole or cut, and what a cut launches."""

from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine
from torch import nn

from hpu_attn.device.cuts import Cut
from hpu_attn.device.graphs.parts import at_cuts
from tests.device.on_double.engines import count_launches, greedy_sampler_only
from tests.doubles.stand_in import DEVICE
from tests.engine import hybrid
from tests.engine.hybrid import HybridModel, HybridSteps, hybrid_runner
from tests.engine.mixed_steps import CASES, MixedSteps, mixed_runner
from tests.engine.tiny import TinyModel

LIKE_LAYERS = dict.fromkeys("abc", (4, 2, None))
SHARING_A_CACHE = {"chunked": (4, 2, 9), "b": (4, 2, None)}
WARMED = {"VLLM_FULL_WARMUP": "true"}
SKIPPING = {"VLLM_SKIP_WARMUP": "true"}
STEPS = 100


class Layer(nn.Module):
    def __init__(self, weights, attention):
        super().__init__()
        self.weights = weights
        self.attention = attention

    def forward(self, hidden):
        query, key, value = ((hidden @ x).unflatten(1, (4, -1)) for x in self.weights.unbind())
        return hidden + self.attention.attend(query, key[:, :2], value[:, :2]).flatten(1)


class LayeredModel(TinyModel):
    """Its layers are modules, which it shows to the device as one of vLLM's models does."""

    def __init__(self):
        super().__init__(layers=LIKE_LAYERS)
        self._modules = [Layer(self._weights[name], self.layers[name]) for name in LIKE_LAYERS]
        DEVICE.graphs.launch_after(self._modules)
        if DEVICE.graphs.compile_regions:
            DEVICE.graphs.compile_regions(self._modules)

    def forward(self, ids, positions, received):
        hidden = self._tokens.index_select(0, ids) + self._positions.index_select(0, positions)
        for module in self._modules:
            hidden = module(hidden)
        return {"hidden_states": hidden / 4}


@pytest.fixture(autouse=True)
def _quick_start():
    with greedy_sampler_only():
        yield


def test_a_cut_launches_what_the_model_of_time_says_and_nothing_compiles_late():
    model = LayeredModel()
    compiled = machine.calls["compile"]
    runner = mixed_runner(model, WARMED, contiguous=True, max_capture_size=4096)
    warm = machine.calls.copy()
    launches = count_launches(runner._graphs)
    steps = MixedSteps(runner, model)
    steps.run(STEPS)
    assert set(steps.cases) == CASES
    served = machine.calls - warm
    assert served["capture"] == served["compile"] == 0
    assert machine.copied_inputs == machine.eager_nodes == []

    card = runner.time.card
    counted = set(launches)
    whole = dict(counted)[0]
    assert whole == len(LIKE_LAYERS) + machine.lazy  # Lazy mode also launches the last write.
    assert len(counted) > 3
    for num_parts, found in counted - {(0, whole)}:
        assert found - whole == round(card.cuts(num_parts) / card.launch)
    if not machine.lazy:  # All layers share each graph, and a cut layer has two.
        buckets = runner.buckets
        others = runner.head.graphs() + runner.table.graphs()
        expected = buckets.num_graphs + len(buckets.cut) + len(others)
        assert warm["compile"] - compiled == expected


def test_layers_that_share_a_cache_are_cut_within_one_graph_of_the_whole_model():
    model = TinyModel(layers=SHARING_A_CACHE)
    runner = mixed_runner(model, SKIPPING, tables=[["chunked"], ["b"]])
    steps = MixedSteps(runner, model, windows=[9, None])
    steps.run(STEPS)
    assert set(steps.cases) == CASES
    assert machine.copied_inputs == machine.eager_nodes == []


if machine.lazy:

    def test_states_and_their_checkpoints_are_right_and_nothing_compiles_late():
        model = HybridModel()
        runner = hybrid_runner(model, WARMED, contiguous=True, max_capture_size=4096)
        warm = machine.calls.copy()
        steps = HybridSteps(runner, model)
        steps.run(STEPS)
        assert set(steps.cases) >= hybrid.CASES | hybrid.FORMS
        served = machine.calls - warm
        assert served["capture"] == served["compile"] == 0

    def test_late_captures_and_graphs_that_give_way_leave_recurrent_state_alone():
        model = HybridModel()
        needed = hybrid_runner(model)._graphs._budget.used
        runner = hybrid_runner(model, SKIPPING)
        budget = runner._graphs._budget
        budget.limit = needed // 3
        with patch.object(budget, "remove", wraps=budget.remove) as remove:
            HybridSteps(runner, model, seed=1).run(STEPS)
        assert remove.called

    def test_the_double_frees_a_result_that_the_next_graph_would_read():
        source, output, kept = torch.ones(2), torch.zeros(2), []
        first = DEVICE.graphs.capture(lambda: kept.append(source * 2))
        second = DEVICE.graphs.capture(lambda: output.copy_(kept[0]))
        first()
        second()
        assert output.isnan().all()

    def test_the_double_takes_no_view_as_an_argument():
        graph = DEVICE.runtime.hpu.HPUGraph()
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="A view is not matched"):
            graph.mark_user_inputs([torch.ones(4)[:2]])
        graph.capture_end()

    def test_results_cross_any_number_of_cuts_in_a_few_buffers():
        source, between, output = torch.ones(2), torch.zeros(2), torch.zeros(2)
        cut = Cut(DEVICE.graphs.at_cut)

        def program():
            factor = source * 2  # Every piece reads it, as it does a mask of adapters.
            residual = source + 0
            for _ in range(5):
                between.copy_(residual)
                cut.reach()
                residual += factor
                residual = residual + between
            output.copy_(residual)

        with patch.object(torch, "zeros", wraps=torch.zeros) as zeros:
            replay = DEVICE.graphs.capture_with_cuts(program)
        assert zeros.call_count == 3
        source.fill_(3)
        with at_cuts([{cut: between.neg_}]):
            replay()
        assert output.tolist() == [6, 6]
        replay()
        assert output.tolist() == [3 * 32 + 6 * 31] * 2
