"""The traffic arguments of `hpu-attn buckets`."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from hpu_attn.attention.buckets.fitting import description, fit
from hpu_attn.cli.main import main

RECORDING = Path(__file__).parents[1] / "fixtures/recording_format_1.jsonl"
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
        patch.multiple(fit, _NEARBY_STEPS=20, _ANY_STEPS=20),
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
        assert (
            cost["tokens"] == default["tokens"] <= cost["padded_tokens"] < default["padded_tokens"]
        )
