"""The three generations of the call against the float64 oracle, on both paths."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.attention.kernels.arithmetic import CpuArithmetic
from hpu_attn.compat import flat_pa
from tests.compat.calls import GENERATIONS, Matmul, call
from tests.scenes import Scene, scenes

NOT_FINITE = st.sampled_from([math.nan, math.inf, -math.inf])
generations = pytest.mark.parametrize("generation", GENERATIONS)


@st.composite
def decode_scenes(draw, generation="vllm-gaudi", **limits):
    """Random scenes, less what this generation of the call cannot express."""
    scene = draw(scenes(**limits))
    known = ["scale", "sliding_window", "alibi_slopes", "sinks"][
        : 2 + GENERATIONS.index(generation)
    ]
    options = {name: value for name, value in scene.options.items() if name in known}
    return dataclasses.replace(scene, query_lens=None, options=options)


def numbered(tables, lengths, blocks=8, dtype=torch.float32, **options):
    """Every key is 0 and every value is its slot's number, so the output is a mean of those."""
    scene = Scene(lengths, heads=1, kv_heads=1, head_size=1, dtype=dtype, options=options)
    scene.tables, scene.num_blocks = tables, blocks
    scene.queries = [torch.ones(1, 1, 1, dtype=dtype) for _ in tables]
    scene.values = [scene.slots(i).to(dtype).view(-1, 1, 1) for i in range(len(tables))]
    scene.keys = [torch.zeros_like(values) for values in scene.values]
    return scene


def numbers(keywords):
    return pytest.approx(flat_pa(**keywords).flatten().tolist(), abs=1e-3)


@generations
@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        pytest.param(numbered([[5, 2], [3]], [6, 3]), [17.1667, 13], id="base"),
        pytest.param(numbered([[5, 2, 7]], [12], sliding_window=4), [29.5], id="window on an edge"),
        pytest.param(numbered([[5, 2, 7]], [9], sliding_window=8), [16.5], id="window in a block"),
        pytest.param(numbered([[0]], [4]), [1.5], id="block 0 is no padding"),
        pytest.param(numbered([[1000]], [4], 1024), [4001.5], id="high block id"),
        pytest.param(numbered([[15]], [4], 16), [61.5], id="last block"),
    ],
)
def test_results_are_as_worked_by_hand(scene, expected, path, generation):
    assert numbers(call(scene, path, generation)) == expected


@generations
def test_a_shared_prefix_counts_for_each_owner_when_gathered(generation):
    assert numbers(call(numbered([[1, 2], [1, 3]], [6, 6]), "gather", generation)) == [6.5, 7.8333]


@generations
def test_a_large_logit_does_not_starve_a_neighbour(path, generation):
    scene = numbered([[5, 2], [3]], [6, 3])
    scene.keys[0][0] = 2000
    assert numbers(call(scene, path, generation)) == [20, 13]


@generations
@pytest.mark.parametrize("matmul", [torch.matmul, Matmul()], ids=["function", "module"])
def test_logits_are_not_rounded_to_bfloat16(path, generation, matmul):
    scene = Scene([2], heads=1, kv_heads=1, head_size=2, dtype=torch.bfloat16, options={"scale": 1})
    scene.queries[0][:] = 1
    scene.keys[0][:, 0] = torch.tensor([[256, 0], [256, 1]])
    scene.values[0][:, 0] = torch.tensor([[0], [1]])
    output = flat_pa(**call(scene, path, generation) | {"matmul_qk_op": matmul})
    assert output.flatten().tolist() == pytest.approx([0.731] * 2, abs=2e-3)


@pytest.mark.parametrize("deviation", [1, 150])
def test_the_bfloat16_error_is_within_2_percent_of_the_outputs_rounding(path, deviation):
    scene = Scene([300, 41], None, 8, 2, 128, 128, torch.bfloat16)
    scene.queries = [query * deviation for query in scene.queries]
    expected = scene.expected()
    error = (flat_pa(**call(scene, path)) - expected).norm()
    assert error <= 1.02 * (expected.bfloat16() - expected).norm()


def test_position_bias_gives_alibi(path):
    scene = numbered([[5, 2], [3]], [6, 3], alibi_slopes=torch.tensor([math.log(2)]))
    assert numbers(call(scene, path, "extension")) == [11.9048, 13.4286]


def test_a_sink_counts_once_however_many_blocks_there_are(path):
    scene = numbered([[5, 2], [3]], [6, 3], sinks=torch.zeros(1))
    assert numbers(call(scene, path)) == [103 / 7, 39 / 4]


def test_a_finite_block_bias_is_added():
    keywords = call(numbered([[3]], [2]))
    keywords["block_bias"][0, 1] = math.log(3)
    assert numbers(keywords) == [12.75]


def test_the_lowest_finite_bias_hides_a_slot():
    keywords = call(numbered([[3]], [2]), stale=(math.nan, math.nan))
    keywords["block_bias"].clamp_(min=torch.finfo(torch.float32).min)
    assert numbers(keywords) == [12.5]


@pytest.mark.parametrize("scale", [0.0, -0.3, 7.0])
def test_any_scale_is_honoured(scale):
    scene = Scene([9, 3], options={"scale": scale})
    scene.check(flat_pa(**call(scene)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("padding", [-1, 2])
def test_padding_is_numbered_either_way(path, padding, dtype):
    scene = Scene([9, 3])
    keywords = call(scene, path, stale=(math.nan, math.nan))
    groups = keywords["block_groups"]
    scene.check(
        flat_pa(**keywords | {"block_groups": groups.where(groups >= 0, padding).to(dtype)})
    )


@pytest.mark.parametrize("sinks", [None, torch.zeros(4)])
def test_padded_rows_are_zero_in_float16(path, sinks):
    scene = Scene([9, 3], dtype=torch.float16, options={"sinks": sinks})
    output = flat_pa(**call(scene, path, padded_rows=2, stale=(math.nan, math.nan)))
    scene.check(output[:2])
    assert output[2:].eq(0).all()


def test_a_step_of_nothing_but_padding_is_zero(path):
    keywords = call(Scene([9, 3]), path)
    keywords["block_groups"].fill_(-1)
    keywords["block_mapping"].zero_()
    assert flat_pa(**keywords).eq(0).all()


def test_tiles_of_any_size_give_the_same_answer(path, monkeypatch):
    scene = Scene([30, 9, 17], options={"alibi_slopes": torch.linspace(0.1, 0.4, 4)})
    monkeypatch.setattr(CpuArithmetic, "tile_elements", 3 * 4 * 2 * 16)
    keywords = call(scene, path)
    scene.check(flat_pa(**keywords))
    assert len(keywords["matmul_qk_op"].seen) == math.ceil(len(keywords["block_list"]) / 3)


@generations
def test_no_argument_is_changed(path, generation):
    # With one float32 head, no conversion has a reason to copy.
    scene = Scene([3, 2], heads=1, kv_heads=1, options={"scale": 1.0})
    keywords = call(scene, path, generation, padded_rows=1, stale=(math.nan, math.inf))
    tensors = {name: x for name, x in keywords.items() if isinstance(x, torch.Tensor)}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    flat_pa(**keywords)
    torch.testing.assert_close(tensors, before, atol=0, rtol=0, equal_nan=True)


@generations
@given(data=st.data(), stale=st.tuples(NOT_FINITE, NOT_FINITE), padded_rows=st.integers(0, 2))
def test_any_batch_matches_the_oracle_whatever_unused_slots_hold(
    path, generation, data, stale, padded_rows
):
    scene = data.draw(decode_scenes(generation, shared=path == "gather"))
    output = flat_pa(**call(scene, path, generation, padded_rows, stale=stale))
    assert output.is_contiguous()  # The host takes a view of it.
    scene.check(output[: len(scene.seq_lens)])


@pytest.mark.parametrize("part", ["queries", "keys", "values"])
@given(scene=decode_scenes(min_sequences=2, shared=False), poison=NOT_FINITE, data=st.data())
def test_a_poisoned_request_shows_it_and_changes_no_other(path, part, scene, poison, data):
    clean = flat_pa(**call(scene, path))
    victim = data.draw(st.integers(0, len(clean) - 1))
    # An infinite key may give a logit of -inf, which is a weight of 0 and no error.
    getattr(scene, part)[victim][-1, 0, 0] = math.nan if part == "keys" else poison
    output = flat_pa(**call(scene, path))
    others = torch.arange(len(clean)) != victim
    assert torch.equal(output[others], clean[others])
    assert output[victim, 0].isnan().all()
