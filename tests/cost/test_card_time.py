"""The model of a card's time, against figures worked by hand on a card of round numbers."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.config.fields import convert
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B, ExpertsSize, ModelSize, Weights

# In 1 us it moves a million bytes, multiplies 100 million times, or sends 10,000 bytes.
PROFILE = replace(
    load_profile("gaudi2"),
    bandwidth_gb_s=1000,
    matrix_tflops=200,
    fp8_tflops=400,
    tile_tokens=256,
    launch_us=0,
    collective_us=40,
    link_gb_s=10,
    experts_us=70,
    fp8_experts_us=300,
    expert_passes=0,
)
BARE = ModelSize(LLAMA_3_8B.attention, layers=32, hidden_bytes=10_000)
LINEARS = Weights(parameters=10**8, stored_bytes=2 * 10**8)  # 200 us to read, and 1 for each row
EXPERTS = ExpertsSize(layers=1, total=8, held=8, top_k=2, expert=LINEARS)


def pass_us(tokens, profile=PROFILE, **sizes):
    return 1e6 * CardTime(profile, replace(BARE, **sizes)).outside_attention(np.array(tokens))


def test_a_product_takes_the_larger_of_its_bytes_and_its_tiles():
    times = pass_us([1, 128, 129, 256, 257], linears=LINEARS)
    assert times == pytest.approx([200, 200, 256, 256, 512])


def test_fp8_multiplies_at_its_own_rate_where_the_card_has_one():
    linears = replace(LINEARS, in_fp8=True)
    assert pass_us(1024, linears=linears) == pytest.approx(512)
    assert pass_us(1024, replace(PROFILE, fp8_tflops=None), linears=linears) == pytest.approx(1024)


def test_activations_overlap_with_a_product_but_not_with_the_norms():
    linears = replace(LINEARS, activation_bytes=10**5)
    assert pass_us([10, 1024], linears=linears) == pytest.approx([200 + 1 + 1, 1024 + 102.4])


@pytest.mark.parametrize(
    ("all_reduces", "in_fp8", "launches"),
    [(0, False, 32), (0, True, 32), (64, False, 64), (64, True, 128)],
)
def test_each_layer_or_each_all_reduce_is_a_launch(all_reduces, in_fp8, launches):
    sizes = {"all_reduces": all_reduces, "linears": Weights(in_fp8=in_fp8)}
    added = pass_us(1, replace(PROFILE, launch_us=5), **sizes) - pass_us(1, **sizes)
    assert added == pytest.approx(5 * launches)


def test_an_all_reduce_takes_its_latency_and_two_shares_over_a_link():
    assert pass_us([1, 1000], tensor_ranks=4, all_reduces=2) == pytest.approx([81, 1080])


def test_a_stage_pays_for_what_it_sends_and_nothing_for_a_head_that_it_lacks():
    assert pass_us(100, sent_bytes=20_000) == pytest.approx(40 + 200)
    assert CardTime(replace(PROFILE, launch_us=5), BARE).lm_head(4) == 0


def test_the_ranks_exchange_the_lm_heads_logits():
    model = replace(BARE, lm_head=replace(LINEARS, activation_bytes=10**6))
    profile = replace(PROFILE, launch_us=5)
    assert 1e6 * CardTime(profile, model).lm_head(2) == pytest.approx(200 + 2 + 2 + 5)
    on_two = CardTime(profile, replace(model, tensor_ranks=2))
    assert 1e6 * on_two.lm_head(2) == pytest.approx(209 + 40 + 200 + 5)


@pytest.mark.parametrize("held", [8, 2])
@pytest.mark.parametrize("tokens", [1, 2, 7, 40])
def test_the_operator_reads_the_experts_that_random_tokens_choose(tokens, held):
    choices = np.random.default_rng(0).random((4000, tokens, 8)).argsort(-1)[..., :2]
    chosen = sum((choices == expert).any((1, 2)).mean() for expert in range(held))
    experts = replace(EXPERTS, held=held)
    assert pass_us(tokens, experts=experts) == pytest.approx(70 + 200 * chosen, rel=0.03)


def test_each_expert_of_a_long_prompt_has_its_own_tiles_and_passes_over_all_tokens():
    # Each of the 8 gets a quarter of the tokens, and 300 take two tiles.
    assert pass_us(1200, experts=EXPERTS) == pytest.approx(70 + 8 * 512)
    profile = replace(PROFILE, expert_passes=3)
    assert pass_us(1200, profile, experts=EXPERTS) == pytest.approx(70 + 8 * (512 + 3 * 12))


def test_few_tokens_copy_their_experts_and_more_pay_for_the_fp8_operator():
    experts = replace(EXPERTS, expert=replace(LINEARS, in_fp8=True), most_gathered_tokens=1)
    assert pass_us([1, 2], experts=experts) == pytest.approx([2 * 3 * 200, 300 + 3.5 * 200])


def test_experts_without_an_operator_all_take_every_token():
    experts = replace(EXPERTS, runs_every_expert=True)
    assert pass_us([2, 1024], experts=experts) == pytest.approx([8 * 200, 8 * 1024])


@pytest.mark.parametrize(
    ("is_lazy", "all_reduces", "launches"), [(False, 0, 3), (True, 0, 2), (True, 64, 3)]
)
def test_a_cut_launches_its_parts_and_any_half_that_cannot_join_the_next(
    is_lazy, all_reduces, launches
):
    model = replace(BARE, all_reduces=all_reduces)
    card = CardTime(replace(PROFILE, launch_us=5), model, is_lazy)
    assert 1e6 * card.cuts(2) == pytest.approx(32 * launches * 5)


def test_a_size_survives_a_recordings_header_and_is_hashable():
    model = replace(LLAMA_3_8B, experts=EXPERTS)
    assert {convert(msgspec.json.decode(msgspec.json.encode(model)), ModelSize)} == {model}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention": ()}, "attention=.*length >= 1"),
        ({"layers": 0}, "layers=0"),
        ({"tensor_ranks": 0}, "tensor_ranks=0"),
        ({"attention": (replace(BARE.attention[0], kv_heads=0),)}, "kv_heads=0"),
        ({"attention": (replace(BARE.attention[0], window=0),)}, "window=0"),
        ({"attention": (replace(BARE.attention[0], program="gpu"),)}, "program='gpu'"),
        ({"linears": Weights(parameters=-1)}, "linears.parameters=-1"),
        ({"lm_head": Weights(stored_bytes=2**60)}, "lm_head.stored_bytes"),
        ({"experts": replace(EXPERTS, total=0)}, "experts.total=0"),
    ],
)
def test_a_size_that_no_model_has_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        convert(msgspec.json.decode(msgspec.json.encode(replace(BARE, **changes))), ModelSize)
