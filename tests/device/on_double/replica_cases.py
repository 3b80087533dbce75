"""Replicas on the Gaudi device layer, in real engine and worker processes."""

import asyncio
import gc
import os
from pathlib import Path
from unittest.mock import patch

from habana_frameworks import machine

from hpu_attn.vllm_plugin.launch import opt_in_quietly
from tests.doubles.processes import STARTUP
from tests.models import assert_greedy, random_prompts, save_tiny_model

FLAGS = {
    "HABANA_VISIBLE_MODULES": "5,3,0,6,1",
    "HPU_ATTN_DECODE_GRAPHS": "2",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
    "VLLM_SKIP_WARMUP": "true",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # A fork need not import vLLM again.
}
PROMPT = random_prompts([9])[0]


async def tokens_and_ranks_of_each_replica(model):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from tests.device.on_double.engines import LIMITS
    from tests.device.on_double.ranks import WatchedWorker

    arguments = AsyncEngineArgs(
        model,
        data_parallel_size=2,
        tensor_parallel_size=2,
        worker_cls=f"{WatchedWorker.__module__}.WatchedWorker",
        skip_tokenizer_init=True,
        dtype="float32",
        kv_cache_memory_bytes=2**18,
        enforce_eager=not machine.lazy,  # Four ranks would each compile.
        **LIMITS,
    )
    gc.collect()  # A forked engine hangs if it collects what an earlier engine left.
    engine = AsyncLLM.from_engine_args(arguments)
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    tokens = []
    ranks = []
    try:
        for replica, identity in enumerate(engine.engine_core.core_engines):
            prompt = {"prompt_token_ids": PROMPT}
            stream = engine.generate(prompt, params, str(replica), data_parallel_rank=replica)
            results = [result async for result in stream]
            tokens.append(list(results[-1].outputs[0].token_ids))
            call = engine.engine_core._call_utility_async
            ranks += await call("collective_rpc", "seen", engine=identity)
    finally:
        engine.shutdown()
    return tokens, ranks


def test_each_rank_of_each_replica_takes_its_own_card_and_folder_of_recipes(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path)
    # vLLM 0.36 spawns the ranks regardless, so they must import the stand-in themselves.
    monkeypatch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
    # A fork would inherit the card that this process holds.
    with patch.dict(os.environ, FLAGS), patch.object(machine, "module_id", None):
        os.environ.pop("HLS_MODULE_ID", None)
        opt_in_quietly("hpu")
        tokens, ranks = asyncio.run(tokens_and_ranks_of_each_replica(model))
    assert_greedy(model, [PROMPT] * 2, tokens, 3)
    assert [rank["module_id"] for rank in ranks] == [5, 3, 0, 6]
    folders = [Path(rank["recipe_cache"].partition(",")[0]).name for rank in ranks]
    assert folders == ["rank0", "rank1", "rank2", "rank3"]
