"""A hybrid's states under vLLM's own scheduler: seeded traffic against transformers' logprobs."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_attn.config.errors import InputError
from hpu_attn.engine.groups.recurrent import recurrent_layers
from hpu_attn.vllm_plugin.versions import since
from tests.engines import check_greedy, counters, vllm_metric
from tests.hybrids import TWO_LAYERS, save_hybrid
from tests.models import assert_greedy, random_prompts, reference_logprobs
from tests.vllm_plugin.test_requests import Core

POISON = 255  # Its embedding is NaN.
BLOCK = 16  # A state has 2,048 + 1,152 bytes, and a token 256. So blocks of 8 grow to this.
LIMITS = {"block_size": 8, "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 40}
PADDED = {
    "VLLM_ENABLE_BUCKETING": "true",
    "HPU_ATTN_KERNEL": "portable",
    "VLLM_CONTIGUOUS_PA": "true",
    "HPU_ATTN_PROFILE": "gaudi3",
}
WAYS = {
    "exact, with two steps in flight": ({}, {"async_scheduling": True}),
    "padded, by priority": (PADDED, {"async_scheduling": False, "scheduling_policy": "priority"}),
    "without prefix caching": ({}, {"enable_prefix_caching": False}),
}
STEPS = 150


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    kinds = ["linear_attention"] * 2 + ["full_attention"]  # so two block tables of states
    folder = save_hybrid(
        tmp_path_factory.mktemp("hybrid"),
        num_hidden_layers=3,
        layer_types=kinds,
        tie_word_embeddings=False,
    )
    file = Path(folder, "model.safetensors")
    tensors = load_file(file)
    [embedding] = [tensor for name, tensor in tensors.items() if "embed_tokens" in name]
    embedding[POISON] = torch.nan
    save_file(tensors, file, {"format": "pt"})
    return folder


class Traffic:
    """Most prompts go on from what an earlier request has read or written."""

    def __init__(self, running, model, seed):
        self._engine = running.llm.llm_engine
        self._model = model
        self._random = random.Random(seed)
        self._texts = [self._tokens(70)]
        self._open = {}  # the prompts, by request
        self.cases = Counter()

    def run(self, steps):
        for step in range(steps):
            if len(self._open) < 6 and self._random.random() < 0.4:
                self._arrive(step)
            if self._open and self._random.random() < 0.04:
                id = self._random.choice(list(self._open))
                self._engine.abort_request([id])
                del self._open[id]
                self.cases["aborted"] += 1
            self._step()
        while self._open:
            self._step()

    def _tokens(self, count):
        return self._random.choices(range(POISON), k=count)

    def _arrive(self, step):
        text = self._random.choice(self._texts[-4:])
        prefix = text[: self._random.choice([0, 15, 16, 17, 32, 33, 48, 70])]
        if self._random.random() < 0.15:
            self._add(f"{step}", [*prefix, POISON, *self._tokens(20)])
        elif self._random.random() < 0.25:
            prefix = self._tokens(self._random.choice([16, 20, 32]))
            self._add(f"{step}-a", prefix + self._tokens(2))
            self._add(f"{step}-b", prefix + self._tokens(1))
            self.cases["arrived together with one prefix"] += 1
        else:
            self._add(f"{step}", prefix + self._tokens(self._random.choice([0, 1, 9, 16])) or [1])

    def _add(self, id, prompt):
        from vllm import SamplingParams

        params = SamplingParams(
            temperature=0,
            max_tokens=self._random.choice([1, 6, 24]),
            ignore_eos=True,
            logprobs=0,
            logit_bias={POISON: -100},
        )
        priority = self._random.randrange(3) if self._is_by_priority() else 0
        self._engine.add_request(id, {"prompt_token_ids": prompt}, params, priority=priority)
        self._open[id] = prompt

    def _is_by_priority(self):
        return self._engine.vllm_config.scheduler_config.policy == "priority"

    def _step(self):
        if not self._open:
            return
        for result in self._engine.step():
            if result.finished:
                self._check(self._open.pop(result.request_id), result)

    def _check(self, prompt, result):
        [output] = result.outputs
        if POISON in prompt:
            assert output.finish_reason == "error"
            self.cases["NaN"] += 1
            return
        assert output.finish_reason == "length"
        tokens = list(output.token_ids)
        found = [row[token].logprob for token, row in zip(tokens, output.logprobs, strict=True)]
        expected = reference_logprobs(self._model, prompt + tokens)[len(prompt) - 1 : -1]
        expected = expected[range(len(tokens)), tokens]
        torch.testing.assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)
        self._texts.append(prompt + tokens)
        if result.num_cached_tokens:
            assert result.num_cached_tokens % BLOCK == 0
            self.cases["hit"] += 1


@pytest.mark.parametrize("way", WAYS)
def test_hits_preemptions_aborts_and_nan_change_no_logprob(engine, model, way):
    flags, options = WAYS[way]
    options = LIMITS | options | {"num_gpu_blocks_override": 20, "disable_log_stats": False}
    with engine(model, flags, **options) as running:
        traffic = Traffic(running, model, seed=len(way))
        traffic.run(STEPS)
        cases = {"aborted", "NaN", "arrived together with one prefix"}
        if options.get("enable_prefix_caching", True):
            cases.add("hit")
            assert running.llm.llm_engine.vllm_config.cache_config.block_size == BLOCK
        assert set(traffic.cases) == cases
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        if flags:
            assert counters(running)["padding_tokens"] > 0
            assert counters(running)["block_copies"] > 0


def test_steps_that_are_shorter_than_a_block_are_right_or_refused(engine, model):
    options = LIMITS | {"max_num_batched_tokens": 7}
    if not since("0.30"):
        message = "--max-num-batched-tokens 7 is below this model's block of 16 tokens"
        with pytest.raises(InputError, match=message), engine(model, **options):
            pass
        return
    with engine(model, **options) as running:
        traffic = Traffic(running, model, seed=0)
        traffic.run(STEPS // 2)
        assert traffic.cases["hit"]


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_a_hit_restores_every_bit_from_a_narrow_cache(engine, model, cache_dtype):
    from vllm import SamplingParams

    [prompt] = random_prompts([70])
    prompt = [token % POISON for token in prompt]
    options = LIMITS | {"max_num_batched_tokens": 64}
    with engine(model, dtype="bfloat16", kv_cache_dtype=cache_dtype, **options) as running:
        worker = running.llm.llm_engine.model_executor.driver_worker.worker
        caches = [layer.cache for layer in recurrent_layers(worker.model.layers).values()]
        last_states = []
        for _ in range(2):
            for cache in caches:
                cache.recurrent.fill_(torch.nan)
            inputs = {"prompt_token_ids": prompt}
            [result] = running.llm.generate(inputs, SamplingParams(max_tokens=1), use_tqdm=False)
            last_states.append([cache.recurrent[0].clone() for cache in caches])
        assert result.num_cached_tokens > 0
        torch.testing.assert_close(last_states[1], last_states[0], atol=0, rtol=0)


def test_a_stage_without_attention_needs_no_prefix_caching(engine, tmp_path):
    model = save_hybrid(tmp_path, **TWO_LAYERS)
    with engine(model, pipeline_parallel_size=2, enable_prefix_caching=False) as running:
        check_greedy(running, model, random_prompts([45, 1, 9]))


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_session_remembers_its_earlier_input(engine, model, prefix_caching):
    generator = random.Random(0)
    options = {"max_tokens": 5, "ignore_eos": True}
    with engine(model, **LIMITS, enable_prefix_caching=prefix_caching) as running:
        core = Core(running)
        contexts = {"a": [], "b": []}
        for length in (21, 7, 1, 18):
            for id, context in contexts.items():
                piece = generator.choices(range(POISON), k=length)
                context += piece
                core.add(core.request(id, piece, resumable=True, **options))
            while core.tokens:
                for tokens, output in core.answers():
                    context = contexts[output.request_id]
                    assert_greedy(model, [context], [tokens], 5)
                    context += tokens[:-1]  # The next input takes the place of the last token.
        core.client.abort_requests(list(contexts))
