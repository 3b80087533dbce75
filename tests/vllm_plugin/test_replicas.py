"""--data-parallel-size on a real server. `scripts/replica_checks.py` has the longer runs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from hpu_attn.config.errors import InputError
from tests.mixtures import save_mixture
from tests.models import assert_greedy
from tests.replicas import PROMPT, complete, start
from tests.servers import wait_for_end, wait_until


def test_replicas_with_experts_and_two_ranks_each_share_a_pool_and_the_load(tmp_path):
    model = save_mixture(tmp_path / "model", "Qwen3-MoE")
    arguments = f"-tp 2 --enable-expert-parallel --api-server-count 1 --kv-pool {tmp_path}/pool"
    with ThreadPoolExecutor(8) as threads, start(model, *arguments.split()) as server:

        def computed_tokens():
            return [server.metric("hpu_attn:tokens_total", engine=i) for i in "01"]

        complete(server, 0, 1)
        wait_until(lambda: len(list(tmp_path.glob("pool/*/*.kv"))) == 2 * 2)  # blocks and ranks
        assert computed_tokens() == [20, 0]
        assert_greedy(model, [PROMPT], [complete(server, 1, 1).choices[0].token_ids], 1)
        assert computed_tokens() == [20, 4]
        results = threads.map(partial(complete, server), [None] * 8)
        assert_greedy(model, [PROMPT] * 8, [x.choices[0].token_ids for x in results], 6)
        first, second = computed_tokens()
        assert first > 20
        assert second > 4
        family = server.descendants("")
        assert len(server.descendants("Worker")) == 4
        psutil.Process(server.process.pid).kill()
        wait_for_end(family)


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ({"data_parallel_size_local": 1}, {}, "replicas on several nodes"),
        ({"nnodes": 2}, {}, "replicas on several nodes"),
        ({"data_parallel_rank": 0}, {}, "--data-parallel-rank"),
        ({"data_parallel_size": 1}, {"VLLM_DP_SIZE": "2"}, "VLLM_DP_SIZE"),
        ({"tensor_parallel_size": 2}, {"HABANA_VISIBLE_MODULES": "0,1,2"}, "too few .* needs 4"),
    ],
)
def test_other_kinds_of_replicas_are_refused(tmp_path, monkeypatch, arguments, variables, cause):
    from vllm import EngineArgs

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = {"data_parallel_size": 2, "skip_tokenizer_init": True} | arguments
    with pytest.raises((InputError, ValueError), match=cause):
        EngineArgs(save_mixture(tmp_path, "Qwen3-MoE"), **arguments).create_engine_config()
