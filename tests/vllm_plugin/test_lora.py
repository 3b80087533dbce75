"""LoRA, against transformers with each adapter merged into the weights."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hpu_attn.config.errors import InputError
from tests.adapters import (
    WEIGHTS,
    Adapter,
    assert_matches,
    check_mixed_batch,
    generate,
    save_adapter,
    write_adapter,
)
from tests.engines import vllm_metric
from tests.fp8_oracle import CT, Checkpoint, Format
from tests.models import random_prompts
from tests.pool.pooled import pool

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
PROMPTS = random_prompts([3, 40, 1, 22, 9, 30, 5, 14], shared=16)


@pytest.fixture(scope="module")
def model(tiny_model):
    """With one KV head, two tensor ranks hold the same."""
    return tiny_model("qwen2", num_key_value_heads=1, uneven=True)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    kinds = [{"rank": 8}, {"rank": 3, "targets": ("v_proj", "up_proj")}, {"scale": 0.5}]
    return [
        save_adapter(tmp_path_factory.mktemp("adapter"), model, seed, **kind)
        for seed, kind in enumerate(kinds)
    ]


def cached_tokens(running, prompt, lora, model):
    [result] = generate(running, [prompt], lora, 2, logprobs=0)
    assert_matches(model, result)
    return result.num_cached_tokens


def held(running):
    return [report["adapters_on_host"] for report in running.reports()]


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(engine, model):
        with engine(model, num_gpu_blocks_override=20, **LORA) as running:
            yield running

    def test_more_adapters_than_slots_are_right_through_preemption(self, running, model, adapters):
        results = check_mixed_batch(running, model, adapters, PROMPTS, 24, logprobs=0)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert any(result.num_cached_tokens for result in results)
        check_mixed_batch(running, model, adapters, PROMPTS[:4], 1, prompt_logprobs=0)

    def test_the_prefix_cache_goes_by_the_weights(self, running, model, adapters, tmp_path):
        [prompt], (first, second, _) = random_prompts([20], seed=1), adapters
        assert cached_tokens(running, prompt, None, model) == 0
        assert cached_tokens(running, prompt, first.named("a", 1), first.merged) == 0
        assert cached_tokens(running, prompt, second.named("a", 1), second.merged) == 0
        copy = Adapter(str(shutil.copytree(first.path, tmp_path / "copy")), first.merged)
        assert cached_tokens(running, prompt, copy.named("b", 2), first.merged) == 16
        shutil.copytree(adapters[2].path, copy.path, dirs_exist_ok=True)
        assert cached_tokens(running, prompt, copy.named("b", 2), first.merged) == 16
        again = copy.named("b", 2, load_inplace=True)
        assert cached_tokens(running, prompt, again, adapters[2].merged) == 0

    def test_a_request_keeps_the_weights_that_it_began_with(self, running, adapters):
        from vllm import SamplingParams

        core, results = running.llm.llm_engine, {}
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
        for i, adapter in enumerate(adapters):  # The last one waits for a slot.
            inputs = {"prompt_token_ids": PROMPTS[0]}
            core.add_request(str(i), inputs, params, lora_request=adapter.named("same", 7))
            core.step()
        assert core.remove_lora(7)
        while core.has_unfinished_requests():
            results |= {result.request_id: result for result in core.step()}
        for i, adapter in enumerate(adapters):
            assert_matches(adapter.merged, results[str(i)])

    def test_the_host_keeps_the_pinned_and_the_recent(self, running, adapters):
        core = running.llm.llm_engine
        for id, adapter in enumerate(adapters, 11):
            assert core.add_lora(adapter.named(str(id), id))
            assert core.pin_lora(11)
        assert (core.list_loras(), held(running)) == ({11, 13}, [2])
        assert not core.pin_lora(12)
        assert [core.remove_lora(id) for id in (11, 12, 13)] == [True, False, True]
        assert (core.list_loras(), held(running)) == (set(), [0])

    def test_an_adapter_that_overflows_fails_alone(self, running, model, adapters, tmp_path):
        tensors = load_file(Path(adapters[0].path, WEIGHTS))
        huge = {name: x.sign() * 3e38 for name, x in tensors.items()}
        bad = Adapter(write_adapter(tmp_path, huge, r=8, lora_alpha=8), "").named("huge", 20)
        good = adapters[1].named("good", 21)
        failed, *others = generate(running, PROMPTS[:1] * 3, [bad, good, None], logprobs=0)
        assert "not finite" in failed.outputs[0].stop_reason
        assert_matches(adapters[1].merged, others[0])
        assert_matches(model, others[1])

    @pytest.mark.parametrize(
        ("module", "shape", "config", "message"),
        [
            (None, (), {}, "not a folder with adapter_config.json"),
            ("model.layers.0.mlp.up_proj", (96, 16, 64), {}, "above --max-lora-rank 8"),
            ("model.layers.0.mlp.up_proj", (97, 4, 64), {}, "(97, 64), where the model has (96, "),
            ("model.layers.2.mlp.up_proj", (96, 4, 64), {}, "changes model.layers.2.mlp.up_proj"),
            ("lm_head", (256, 4, 64), {}, "changes lm_head"),
            ("model.layers.0.mlp.up_proj", (96, 4, 64), {"rank_pattern": 3}, "TypeError"),
        ],
    )
    def test_a_bad_adapter_fails_by_name(
        self, running, model, tmp_path, module, shape, config, message
    ):
        if module:
            tensors = {"lora_A": torch.ones(shape[1:]), "lora_B": torch.ones(shape[:2])}
            tensors = {f"{module}.{name}.weight": x for name, x in tensors.items()}
            write_adapter(tmp_path, tensors, r=shape[1], lora_alpha=1, **config)
        bad = Adapter(str(tmp_path), "").named("faulty", 30)
        failed, other = generate(running, PROMPTS[:1] * 2, [bad, None], 2)
        assert "'faulty' cannot be loaded" in failed.outputs[0].stop_reason
        assert message in failed.outputs[0].stop_reason
        assert_matches(model, other)
        with pytest.raises(InputError, match="'faulty' cannot be loaded"):
            running.llm.llm_engine.add_lora(bad)


def test_the_pool_goes_by_the_weights(engine, model, adapters, tmp_path):
    [prompt], (first, second, _) = random_prompts([20]), adapters
    with engine(model, **pool(tmp_path)) as without:
        assert cached_tokens(without, prompt, None, model) == 0
        with pytest.raises(InputError, match="--enable-lora"):
            without.llm.llm_engine.add_lora(first.named("a", 1))
    with engine(model, enable_prefix_caching=False, **pool(tmp_path), **LORA) as running:
        assert cached_tokens(running, prompt, None, model) == 16
        assert cached_tokens(running, prompt, first.named("a", 1), first.merged) == 0
        assert cached_tokens(running, prompt, second.named("a", 1), second.merged) == 0
        assert cached_tokens(running, prompt, first.named("b", 2), first.merged) == 16


def test_adapters_are_right_over_fp8_weights(engine, tmp_path):
    checkpoint, served = Checkpoint(tmp_path, Format(CT, inputs=None)), str(tmp_path / "served")
    adapters = [save_adapter(tmp_path / "adapter", served, 0)]
    with engine(checkpoint.folder, **LORA) as running:
        check_mixed_batch(running, served, adapters, PROMPTS[:2], logprobs=0)


def test_adapters_are_right_on_tensor_and_pipeline_ranks(engine, model, adapters, tmp_path):
    """In a pipeline, running requests sit steps out, and must keep their slots all the same."""
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "num_gpu_blocks_override": 20}
    with engine(model, **sizes, **LORA) as running:
        with pytest.raises(Exception, match="'missing' cannot be loaded"):
            running.llm.llm_engine.add_lora(Adapter(str(tmp_path), "").named("missing", 1))
        check_mixed_batch(running, model, adapters, PROMPTS, 24, logprobs=0)
        assert vllm_metric(running, "vllm:num_preemptions") > 0


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("gpt2", {}, "GPT2LMHeadModel cannot be served.*LoRA|LoRA is not supported for GPT2"),
        ("llama", {"lora_dtype": "bfloat16"}, "--lora-dtype"),
    ],
)
def test_what_lora_lacks_is_refused_at_start_up(engine, tiny_model, kind, arguments, message):
    with pytest.raises(ValueError, match=message), engine(tiny_model(kind), **LORA, **arguments):
        pass
