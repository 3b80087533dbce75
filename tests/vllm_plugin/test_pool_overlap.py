"""Requests go on decoding while the store has yet to answer. A gate stands for its slowness."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from hpu_attn.pool.connection import Connection
from tests.engines import counters
from tests.models import random_prompts
from tests.pool.pooled import computed, entry_files, pool
from tests.redis_server import eventually
from tests.vllm_plugin.test_scheduler import MOVING, Traffic, put_in_pool_only

POOLED, NEW, SHORT = random_prompts([99, 43, 5])
LONG_RUN = 100  # tokens of a request that outlasts all that happens beside it


@contextmanager
def held_back(call):
    """No such call gets to the store until the block ends. Gives an event, set by the first."""
    original, gate, called = getattr(Connection, call), threading.Event(), threading.Event()

    def gated(*arguments):
        called.set()
        assert gate.wait(60), "The engine has waited for the store."
        return original(*arguments)

    with patch.object(Connection, call, gated):
        try:
            yield called
        finally:
            gate.set()


def step_until(traffic, event):
    """Each step is followed by a pause, so that the store's threads get their turn."""
    while not event.wait(0.05):
        assert traffic.step() == []


def decoding(running, model, *lengths):
    traffic = Traffic(running, model)
    ids = [traffic.add([*SHORT, 3 + i], tokens=tokens) for i, tokens in enumerate(lengths)]
    for _ in range(3):
        traffic.step()
    return traffic, ids


@pytest.mark.parametrize("call", ["holds", "get", "put"])
def test_others_decode_and_blocks_move_while_the_store_is_silent(
    engine, tiny_model, tmp_path, call
):
    model, flags = tiny_model(), MOVING | {"VLLM_DEFRAG_THRESHOLD": "1"}
    with engine(model, flags, **pool(f"file://{tmp_path}?timeout=100")) as running:
        put_in_pool_only(running, model, [POOLED])
        traffic, early = decoding(running, model, 50, 50, LONG_RUN)
        with held_back(call) as called:
            traffic.add(NEW if call == "put" else POOLED)
            while not called.wait(0.05):
                traffic.step()
            copies = counters(running)["block_copies"]
            while traffic.open.keys() & early[:2]:
                traffic.step()
            for _ in range(10):  # They have left holes, which are now closed.
                traffic.step()
            assert counters(running)["block_copies"] > copies
        traffic.finish()
        assert running.llm.reset_prefix_cache()
        assert computed(running, model, [NEW if call == "put" else POOLED]) == 3
        totals = running.pool_counters()
        assert totals["hit_blocks"] == (5 if call == "put" else 24)
        assert totals["store_errors"] == totals["entry_errors"] == 0


@pytest.mark.parametrize("ending", ["abort", "reset"])
@pytest.mark.parametrize("arrived", [False, True])
def test_a_load_that_is_given_up_frees_its_blocks_and_writes_no_more(
    engine, tiny_model, tmp_path, ending, arrived
):
    model, arguments = tiny_model(), {"num_gpu_blocks_override": 33, "max_num_seqs": 2}
    with engine(model, **arguments, **pool(f"file://{tmp_path}?timeout=100")) as running:
        put_in_pool_only(running, model, [POOLED])
        traffic, _ = decoding(running, model, LONG_RUN)

        def give_up():
            if ending == "abort":
                traffic.abort(loading)
            else:
                assert running.llm.reset_prefix_cache(reset_running_requests=True)

        with held_back("get") as called:
            loading = traffic.add(POOLED)
            step_until(traffic, called)
            traffic.add([*SHORT, 9], tokens=40)  # It takes the place that the loaded one needs.
            traffic.step()
            if not arrived:
                give_up()
                for _ in range(20):  # The others take its blocks.
                    traffic.step()
        if arrived:
            eventually(lambda: traffic.step() or running.pool_counters()["hit_blocks"])
            give_up()
        traffic.finish()
        assert running.llm.reset_prefix_cache()  # No block is still held.


def test_answers_that_wait_for_a_save_keep_their_logprobs(engine, tiny_model, tmp_path):
    from vllm import SamplingParams

    requests = {"first": (NEW[:20], 1), "second": (SHORT, 3), "third": (POOLED[:20], None)}

    def add(id):
        prompt, logprobs = requests[id]
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=logprobs)
        core.add_request(id, {"prompt_token_ids": prompt}, params)

    def finish():
        results = {}
        while core.has_unfinished_requests():
            results |= {result.request_id: result.outputs[0] for result in core.step()}
        return {
            id: [{token: x.logprob for token, x in row.items()} for row in output.logprobs or ()]
            for id, output in results.items()
        }

    arguments = pool(f"file://{tmp_path}?timeout=100", "kv_producer")
    with engine(tiny_model(), async_scheduling=False, **arguments) as running:
        core = running.llm.llm_engine
        with held_back("put"):
            for id in requests:
                add(id)
                assert core.step() == []
        together = finish()
        for id in requests:
            add(id)
            assert together[id] == [pytest.approx(row, abs=1e-4) for row in finish()[id]]
    assert [len(row) for id in requests for row in together[id]] == [1, 3]


def test_a_prefix_that_is_being_saved_is_not_saved_again(engine, tiny_model, tmp_path):
    model, prompts = tiny_model(), random_prompts([1, 2, 3], shared=40)
    with engine(model, max_num_seqs=1, **pool(tmp_path)) as running:
        computed(running, model, prompts)
        saved = running.pool_counters()["saved_bytes"]
    assert saved == sum(file.stat().st_size for file in entry_files(tmp_path))
