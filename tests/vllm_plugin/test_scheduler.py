"""Whatever the priorities, every request finishes, and with the tokens that transformers gives."""

import random
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import pytest

from hpu_attn.vllm_plugin.versions import since
from tests.engines import vllm_metric
from tests.models import VOCABULARY, assert_greedy, random_prompts
from tests.pool.pooled import await_lookups, computed, entry_files, flip_last_byte, pool

# vLLM keeps one block for itself, so the longest sequence fills the cache.
SMALL_CACHE = {
    "block_size": 16,
    "num_gpu_blocks_override": 14,
    "max_model_len": 208,
    "max_num_batched_tokens": 128,
    "long_prefill_token_threshold": 48,
}
PRIORITY = SMALL_CACHE | {"scheduling_policy": "priority"}
MOVING = {"VLLM_CONTIGUOUS_PA": "true", "HPU_ATTN_KERNEL": "portable", "VLLM_DEFRAG": "true"}
_IDS = count()


class Traffic:
    """Drives an engine step by step, so that requests can arrive and leave between steps."""

    def __init__(self, running, model):
        self._core, self._model = running.llm.llm_engine, model
        self.open = {}

    def add(self, prompt, priority=0, tokens=4, arrival_time=None, **options):
        from vllm import SamplingParams

        id = str(next(_IDS))
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
        inputs = {"prompt_token_ids": prompt}
        self._core.add_request(id, inputs, params, arrival_time, priority=priority)
        self.open[id] = prompt, tokens
        return id

    def abort(self, id):
        self._core.abort_request([id])
        del self.open[id]

    def step(self):
        """Checks the requests that finish in this step, and returns their ids."""
        finished = [output for output in self._core.step() if output.finished]
        for output in finished:
            prompt, tokens = self.open.pop(output.request_id)
            assert_greedy(self._model, [prompt], [list(output.outputs[0].token_ids)], tokens)
        return [output.request_id for output in finished]

    def finish(self):
        """Returns the ids in the order in which the requests finish."""
        order = [id for _ in range(1000) if self.open for id in self.step()]
        assert not self.open, "The queue has stopped moving."
        return order


def put_in_pool_only(running, model, prompts):
    computed(running, model, prompts, 1)
    assert running.llm.reset_prefix_cache()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_chunk_that_is_preempted_in_its_own_step_is_not_cached(
    engine, tiny_model, tmp_path, pooled
):
    model, (long, short) = tiny_model(), random_prompts([192, 15])
    with engine(model, **PRIORITY, **(pool(tmp_path, "kv_producer") if pooled else {})) as running:
        traffic = Traffic(running, model)
        traffic.add(long, priority=5)
        traffic.step()
        traffic.add(short, priority=0)
        traffic.finish()
        assert vllm_metric(running, "vllm:num_preemptions") > 0
    if pooled:
        with engine(model, **SMALL_CACHE, **pool(tmp_path)) as fresh:
            assert computed(fresh, model, [long]) == 1


def test_a_loaded_request_does_not_deadlock_with_a_more_urgent_one(engine, tiny_model, tmp_path):
    model, (pooled, new) = tiny_model(), random_prompts([112, 112])
    with engine(model, **PRIORITY, **pool(tmp_path)) as running:
        try:
            raise LookupError
        except LookupError:  # An error that the caller handles is no reason to drop a save.
            put_in_pool_only(running, model, [pooled])
        traffic = Traffic(running, model)
        traffic.add(pooled, priority=1)
        traffic.step()
        traffic.add(new, priority=0)
        traffic.finish()
        assert running.pool_counters()["hit_blocks"] == 7


def test_loaded_requests_do_not_deadlock_with_each_other(engine, tiny_model, tmp_path):
    """The second load leaves room for the first request to go on, but not for its own."""
    model, (first, second, short) = tiny_model(), random_prompts([90, 160, 5])
    arguments = PRIORITY | {"scheduler_reserve_full_isl": False, "max_num_seqs": 1}
    with engine(model, **arguments, **pool(tmp_path)) as running:
        put_in_pool_only(running, model, [first[:81], second[:113]])
        traffic = Traffic(running, model)
        traffic.add(first, priority=1)
        traffic.step()
        traffic.add(second, priority=0)
        traffic.add(short, priority=0)  # It keeps the first from starting beside the second load.
        traffic.finish()


def test_an_urgent_request_overtakes_loaded_ones_while_others_run(engine, tiny_model, tmp_path):
    model, (*pooled, new) = tiny_model(), random_prompts([20, 20, 20, 20])
    with engine(model, **PRIORITY, max_num_seqs=2, **pool(tmp_path)) as running:
        put_in_pool_only(running, model, pooled)
        traffic = Traffic(running, model)
        slow, quick, last = (traffic.add(p, 1, n) for p, n in zip(pooled, (30, 4, 4), strict=True))
        traffic.step()
        traffic.step()
        urgent = traffic.add(new, priority=0)
        await_lookups(running)
        middle = (
            [last, urgent] if since("0.35") else [urgent, last]
        )  # 0.35 starts loaded ones first.
        assert traffic.finish() == [quick, *middle, slow]


def save_tiny_tokenizer(folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"t{id}": id for id in range(VOCABULARY)}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t2").save_pretrained(folder)
    return str(folder)


@contextmanager
def grammars_held_back():
    """No grammar is ready until the block ends."""
    from vllm.v1.structured_output.request import StructuredOutputRequest

    with patch.object(StructuredOutputRequest, "_check_grammar_completion", return_value=False):
        yield


def test_a_load_that_overtakes_a_grammar_does_not_deadlock(engine, tiny_model, tmp_path):
    """This needs no priorities."""
    from vllm.sampling_params import StructuredOutputsParams

    model, (pooled, new) = tiny_model(), random_prompts([112, 112])
    tokenizer = save_tiny_tokenizer(tmp_path / "tokenizer")
    arguments = SMALL_CACHE | {"tokenizer": tokenizer, "skip_tokenizer_init": False}
    with engine(model, **arguments, **pool(tmp_path / "pool")) as running:
        put_in_pool_only(running, model, [pooled])
        traffic = Traffic(running, model)
        with grammars_held_back():
            traffic.add(new, tokens=1, structured_outputs=StructuredOutputsParams(regex=".*"))
            traffic.add(pooled)
            traffic.step()
        traffic.finish()


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        (MOVING, {}),
        ({}, {"async_scheduling": False}),
        ({}, {"scheduler_reserve_full_isl": False, "enable_prefix_caching": False}),
    ],
)
def test_priorities_preemption_aborts_and_the_pool_change_no_token(
    engine, tiny_model, tmp_path, flags, arguments
):
    model, generator = tiny_model(), random.Random(3)
    with engine(model, flags, **PRIORITY, **arguments, **pool(tmp_path)) as running:
        traffic = Traffic(running, model)
        for seed in range(9):
            # In turn, the long prompt is new, in the pool, and in the pool with damaged entries.
            long, other = random_prompts([192, 192], seed=seed)
            if seed % 3:
                put_in_pool_only(running, model, [long[: generator.choice([65, 113])]])
            if seed % 3 == 2:
                sound = set(entry_files(tmp_path))
                put_in_pool_only(running, model, [long[:145]])
                for file in set(entry_files(tmp_path)) - sound:
                    flip_last_byte(file)
            traffic.add(long, priority=1, arrival_time=0)
            for _ in range(generator.randint(1, 4)):
                traffic.step()
                # A prompt ends near a block's edge, so that decoding soon needs another block.
                text = generator.choice([long, other, other])
                prompt = text[: generator.choice([15, 15, 31, 112])]
                # Most are more urgent than the long one, and some tie with it.
                priority, arrival_time = generator.choice([0, 0, 0, 1, 2]), generator.randrange(2)
                traffic.add(prompt, priority, generator.randint(3, 6), arrival_time)
                if generator.random() < 0.15:
                    traffic.abort(generator.choice([*traffic.open]))
            traffic.finish()
            traffic.step()  # An aborted load gives its blocks back one step later.
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert running.pool_counters()["hit_blocks"] > 0
        assert running.pool_counters()["entry_errors"] > 0


def test_a_users_scheduler_gets_our_corrections_or_is_refused(tiny_model):
    from vllm import EngineArgs
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from hpu_attn.vllm_plugin.versions import scheduler

    class Own(AsyncScheduler):
        pass

    def chosen(own):
        arguments = EngineArgs(tiny_model(), skip_tokenizer_init=True, scheduler_cls=own)
        return arguments.create_engine_config().scheduler_config.get_scheduler_cls()

    assert {scheduler.Scheduler, Own} <= set(chosen(Own).__mro__)
    assert chosen(scheduler.AsyncScheduler) is scheduler.AsyncScheduler
    with pytest.raises(ValueError, match=r"--scheduler-cls Traffic.*Derive it from"):
        chosen(Traffic)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_num_scheduled_tokens": 200}, "=200 must be at most max_num_batched_tokens=96"),
        ({"max_num_scheduled_tokens": 0}, "=0 must be .* at least 1 |greater than or equal to 1"),
        ({"max_num_scheduled_tokens": 32, "enable_chunked_prefill": False}, "at least 64 "),
        (
            {
                "long_prefill_token_threshold": 3,
                "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
            },
            "room for a token and its 3 drafts",
        ),
    ],
)
def test_a_step_size_that_cannot_be_served_is_refused(tiny_model, arguments, message):
    from vllm import EngineArgs

    limits = {"max_model_len": 64, "max_num_batched_tokens": 96, "max_num_seqs": 8}
    arguments = EngineArgs(tiny_model(), skip_tokenizer_init=True, **limits, **arguments)
    with pytest.raises(ValueError, match=message):
        arguments.create_engine_config()
