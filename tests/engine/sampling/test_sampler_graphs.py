"""The sampler's device side is one static program for each variant."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpu_attn.cost.meter import measure
from hpu_attn.device.graph_backend import capture_on_cpu
from hpu_attn.engine.sampling import SamplingParams, Variant
from tests.engine.sampling.steps import Row, new_sampler, prepare, random_rows

EVERYTHING = -1
NUM_VARIANTS = 7


class Calls(TorchDispatchMode):
    """Records each operator's name and tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func.overloadpacket.__name__, tensors_of((args, result))))
        return result


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def assert_same(ours, expected):
    for one, other in zip(tensors_of(ours), tensors_of(expected), strict=True):
        assert torch.equal(one, other)


@pytest.mark.parametrize("index", range(NUM_VARIANTS))
def test_it_reads_nothing_on_the_host_and_computes_in_32_bits(index):
    rows = random_rows(0, 4)
    sampler = new_sampler(rows, "meta")
    logits, inputs, table, _ = prepare(sampler, rows, device="meta")
    variant = sampler.graph_variants[index]
    with Calls() as seen:
        sampler.sample(logits.bfloat16(), inputs, table, variant)
        sampler.score(logits.bfloat16(), inputs.lengths)
    names = {name for name, _ in seen.calls}
    assert not names & {"index", "index_put", "index_put_"}
    for name, tensors in seen.calls:
        assert all(x.is_meta and x.dim() <= 5 for x in tensors), name
        # Torch makes indices int64, but nothing may be computed with them.
        if any(x.element_size() == 8 for x in tensors):
            assert name in {"_to_copy", "argmax", "gather", "scatter_add", "topk"}


def sampler_on_meta(vocab_size, dtype, **config):
    rows = [Row(np.zeros(vocab_size), SamplingParams())] * 4
    sampler = new_sampler(rows, "meta", **config)
    logits, inputs, table, _ = prepare(sampler, rows, device="meta")
    return sampler, logits.to(dtype), inputs, table


@pytest.mark.parametrize("vocab_size", [32_000, 50_257, 128_256, 262_144])
def test_no_variant_sorts_and_no_topk_sees_more_than_2200_values(vocab_size):
    sampler, logits, inputs, table = sampler_on_meta(vocab_size, torch.float32, max_logprobs=-1)
    assert len(sampler.graph_variants) == NUM_VARIANTS
    with Calls() as seen:
        for variant in sampler.graph_variants:
            sampler.sample(logits, inputs, table, variant)
        sampler.score(logits, inputs.lengths)
    assert not {name for name, _ in seen.calls} & {"sort", "argsort", "kthvalue", "median"}
    widths = [tensors[0].shape[-1] for name, tensors in seen.calls if name == "topk"]
    assert 0 < max(widths) <= 2200


@pytest.mark.parametrize(
    ("stages", "dtype", "most_bytes"),
    [
        ({"narrow_top_k": True}, torch.bfloat16, 45),
        ({"wide_top_p": True}, torch.bfloat16, 350),
        ({"wide_top_p": True}, torch.float32, 660),
    ],
)
def test_the_bytes_that_a_filter_moves_for_each_logit_are_bounded(stages, dtype, most_bytes):
    sampler, logits, inputs, table = sampler_on_meta(128_256, dtype)
    plain = measure(lambda: sampler.sample(logits, inputs, table, Variant(random=True)))
    cost = measure(lambda: sampler.sample(logits, inputs, table, Variant(random=True, **stages)))
    assert 0 < cost.bytes_moved - plain.bytes_moved <= most_bytes * logits.numel()


def test_no_request_changes_a_shape():
    everything = SamplingParams(
        logit_bias=dict.fromkeys(range(300), 1.0),
        allowed_token_ids=range(300),
        bad_words=[[1, 2]] * 32 + [[3]] * 999,
        min_tokens=5,
        stop_token_ids=range(200),
        logprob_token_ids=range(128),
    )

    def shapes(params, grammar):
        rows = [Row([0.0] * 300, params, grammar=grammar)]
        sampler = new_sampler(rows)
        with Calls() as seen:
            sampler.admit(0, params, 1)
        *step, _ = prepare(sampler, rows)
        with seen:
            sampler.sample(*step, sampler.graph_variants[EVERYTHING])
        return [(name, [x.shape for x in tensors]) for name, tensors in seen.calls]

    assert shapes(everything, [250]) == shapes(SamplingParams(bad_words=[[1]]), None)


def test_a_replay_sees_new_requests_and_inputs():
    sampler = new_sampler(random_rows(0, 8), logprobs_mode="processed_logprobs")
    variant = sampler.graph_variants[EVERYTHING]
    *static, _ = prepare(sampler, random_rows(0, 8))
    outputs = sampler.sample(*static, variant)

    def program():
        results = tensors_of(sampler.sample(*static, variant))
        for output, result in zip(tensors_of(outputs), results, strict=True):
            output.copy_(result)

    replay = capture_on_cpu(program)
    for seed in (1, 2):
        *step, _ = prepare(sampler, random_rows(seed, 8))
        for buffer, tensor in zip(tensors_of(static), tensors_of(step), strict=True):
            buffer.copy_(tensor)
        replay()
        assert_same(outputs, sampler.sample(*step, variant))


def test_a_stale_bitmask_does_not_reach_a_row_without_a_grammar():
    rows = [Row([0.0, 1.0], SamplingParams(temperature=0))]
    sampler = new_sampler(rows)
    logits, inputs, table, _ = prepare(sampler, rows)
    inputs.grammar_bitmask.fill_(1)
    result = sampler.sample(logits, inputs, table, sampler.graph_variants[EVERYTHING])
    assert result.tokens.tolist() == [1]


@pytest.mark.slow
def test_it_compiles_whole_and_once():
    sampler = new_sampler(random_rows(0, 8), max_logprobs=-1)

    def step(logits, inputs, table):
        sampled = sampler.sample(logits, inputs, table, sampler.graph_variants[EVERYTHING])
        return sampled, sampler.score(logits, inputs.lengths)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=False)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        *arguments, _ = prepare(sampler, random_rows(seed, 8))
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*arguments), step(*arguments))
