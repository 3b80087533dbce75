"""A runner records its steps, and serves with the buckets that are fitted to them."""

import json
from unittest.mock import patch

import pytest

from hpu_attn.attention.buckets.fitting import fit
from hpu_attn.attention.buckets.fitting.recording import read_recording
from hpu_attn.cli.main import main
from hpu_attn.engine.model import Ranks
from tests.engine.tiny import (
    FULL_LAYERS,
    LAYERS,
    Scheduler,
    assert_greedy,
    new_runner,
    random_requests,
)

PADDED = {"VLLM_ENABLE_BUCKETING": "true", "HPU_ATTN_PROFILE": "gaudi3"}
FEW = {"HPU_ATTN_DECODE_GRAPHS": "3", "HPU_ATTN_PROMPT_GRAPHS": "2"}


@pytest.mark.parametrize("layers", [LAYERS, FULL_LAYERS], ids=["planned", "steady"])
def test_a_recording_holds_every_token_and_its_buckets_serve_other_requests(
    tmp_path, capsys, layers
):
    steps, buckets = str(tmp_path / "steps"), str(tmp_path / "buckets")
    runner, _ = new_runner(PADDED | FEW | {"HPU_ATTN_RECORD_STEPS": steps}, layers=layers)
    Scheduler(runner).run(random_requests(0))
    counters, traffic = runner.report()["counters"], read_recording(steps).traffic
    decodes = [*traffic.decode, *traffic.beside]
    assert sum(x.queries.sum() for x in (*decodes, *traffic.prompt)) == counters["tokens"]
    assert len(traffic.decode) + len(traffic.prompt) == counters["forward_passes"]
    assert sum((x.contexts // 4 + 1).sum() for x in decodes) == counters["blocks_in_use"]

    budgets = ["--decode-graphs=4", "--prompt-graphs=6"]
    with patch.object(fit, "_LOADS_BESIDE_GIVEN", 20):
        assert main(["buckets", "--recording", steps, "--output", buckets, "--json", *budgets]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["limits"]["num_blocks"] == 20
    warmed = {"HPU_ATTN_GRAPHS": "true", "VLLM_FULL_WARMUP": "true"}
    flags = PADDED | (warmed if layers is FULL_LAYERS else {})
    runner, model = new_runner(flags | {"VLLM_BUCKETING_FROM_FILE": buckets}, layers=layers)
    with patch.object(runner._planner, "plan", wraps=runner._planner.plan) as plan:
        Scheduler(runner).run(random_requests(0))  # the same steps again
    with_prompts = [call for call in plan.call_args_list if not call.args[0].is_decode.all()]
    assert len(with_prompts) == result["traffic"]["these"]["prompt"]["steps"]
    Scheduler(runner, seed=1).run(requests := random_requests(1))
    for request in requests:
        assert_greedy(model, request)
    assert (runner.buckets.decode_graphs, runner.buckets.prompt_graphs) == (4, 6)


def test_only_the_first_rank_records(tmp_path):
    class Second(Ranks):
        is_first = False

    runner, _ = new_runner({"HPU_ATTN_RECORD_STEPS": str(tmp_path / "steps")}, ranks=Second())
    Scheduler(runner).run(random_requests(0, count=1))
    assert not list(tmp_path.iterdir())
