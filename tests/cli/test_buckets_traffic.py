"""The traffic arguments of `hpu-attn buckets`."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.fitting import description
from hpu_attn.attention.buckets.fitting.recording import read_recording
from hpu_attn.cli.main import main
from hpu_attn.config.settings import Settings
from tests.attention.planning.steps import few_samples, llama_time

RECORDING = Path(__file__).parents[1] / "fixtures/recording_format_1.jsonl"
SECOND_RECORDING = RECORDING.with_name("recording_format_2.jsonl")
DESCRIBED = "--concurrency 3-4 --prompt-len 20-40 --output-len 9"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output b", "takes --concurrency, --prompt-len, --output-len"),
        ("--concurrency 4 --output-len 9 --output b", "takes --prompt-len."),
        (f"{DESCRIBED} --prefixes 2", "takes --prefix-len"),
        (
            "--concurrency 9-4",
            "'9-4' must be a whole number from 1 up, or two with the lower first",
        ),
        ("--prompt-len 1,000", "'1,000' must be a whole number"),
        ("--recording r --concurrency 4", "either --recording or --concurrency"),
        (f"{DESCRIBED} --prefix-len 8160", "A prompt of 8200 tokens"),
        ("--recording absent", "'absent' cannot be read"),
        ("--recording r --output ./r", "would overwrite the recording"),
        ("--recording r --output .", "is a folder"),
        ("--recording r --output b --decode-graphs 1", "the decode paths need 2"),
        ("--recording r --output b --num-blocks 2000000000", "num_blocks=2000000000 is above"),
        (f"{DESCRIBED} --output b --max-num-seqs 1000000", "max_num_seqs=1000000 is above"),
        (
            "--max-num-batched-tokens 1000000 --max-model-len 1000000 --num-blocks 8000",
            "times sequences of 1000000 tokens is above the limit",
        ),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RECORDING, "r")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["buckets", *arguments.split()]))
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in tmp_path.iterdir()] == [RECORDING.read_text()]


def test_a_described_fit_is_judged_alike_from_its_file(tmp_path, monkeypatch, capsys):
    limits = "--max-model-len 128 --block-size 16 --max-num-seqs 8 --num-blocks 64"
    arguments = ["buckets", *f"{DESCRIBED} --prefix-len 64 {limits}".split()]
    with (
        patch.object(description, "_REQUESTS", 16),
        few_samples(),
    ):
        assert main([*arguments, "--json", "--output", str(tmp_path / "b")]) == 0
        fitted = json.loads(capsys.readouterr().out)
        monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(tmp_path / "b"))
        assert main([*arguments, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == fitted
        assert main(arguments) == 0
    assert "decode, these" in capsys.readouterr().out
    for phase, cost in fitted["traffic"]["these"].items():
        default = fitted["traffic"]["default"][phase]
        assert cost["graphs"] <= default["graphs"]
        assert cost["tokens"] == default["tokens"] <= cost["padded_tokens"]
        assert cost["time"] <= default["time"]


def fit_to(recording, output, *arguments):
    with few_samples():
        files = ["--recording", str(recording), "--output", str(output)]
        assert main(["buckets", *files, *arguments]) == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("0.94", "1.3"), ('"contiguous":null', '"contiguous":true')],
    ids=["only gathers", "both paths", "forced to slice"],
)
def test_fitted_buckets_suit_the_server_that_was_recorded(tmp_path, capsys, old, new):
    (tmp_path / "r").write_text(SECOND_RECORDING.read_text().replace(old, new))
    fit_to(tmp_path / "r", tmp_path / "b", "--json")
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert result["profile"] == "gaudi2"
    assert "assumes a Gaudi 3" not in output.err
    server = read_recording(str(tmp_path / "r")).server
    settings = Settings(bucket_file=str(tmp_path / "b"), contiguous=server.contiguous)
    buckets = design_buckets(
        server.limits, settings, llama_time(server.limits.block_size, server.profile)
    )
    assert len(buckets.decode) == result["decode_graphs"]


def test_a_named_profile_outranks_the_recorded_one_with_a_notice(capsys):
    assert main(["buckets", "--recording", str(SECOND_RECORDING), "--profile", "gaudi3"]) == 0
    output = capsys.readouterr()
    assert "from the gaudi3 profile" in output.out
    assert "made with another profile, named gaudi2" in output.err


@pytest.mark.parametrize(("graphs", "is_advised"), [("2", False), ("40", True)])
def test_a_fit_is_advised_only_if_it_is_no_slower_than_the_default(
    tmp_path, capsys, graphs, is_advised
):
    budgets = ["--decode-graphs", graphs, "--prompt-graphs", graphs]
    fit_to(RECORDING, tmp_path / "b", "--json", *budgets)
    costs = json.loads(capsys.readouterr().out)["traffic"]
    times = {name: sum(cost["time"] for cost in costs[name].values()) for name in costs}
    assert (times["these"] <= times["default"]) == is_advised
    fit_to(RECORDING, tmp_path / "b", *budgets)
    text = capsys.readouterr().out
    assert ("VLLM_BUCKETING_FROM_FILE" in text) == is_advised
    assert ("Keep the default buckets" in text) != is_advised
