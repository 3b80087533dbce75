import json
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest

from hpu_attn.cli.main import main
from hpu_attn.vllm_plugin import versions
from tests.models import GPT2, assert_greedy


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "hpu_attn", *arguments], capture_output=True, text=True
    )


def test_generate_prints_the_text_and_what_ran(monkeypatch):
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", "true")
    done = command("generate", "The capital of France is", "--max-tokens", "4")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The capital of France is Paris.")
    assert "device: cpu, profile: cpu, kernel: fused, path: contiguous, " in done.stdout
    assert "tokens/s" in done.stdout
    assert "Traceback" not in done.stderr


def test_generate_with_graphs_prints_json_alone(monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "2")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    prompts = ["Once upon a", 'He said "stop", and']
    options = "--dtype float32 --max-tokens 5 --max-model-len 32 --graphs --json"
    done = command("generate", *prompts, "--model", GPT2, *options.split())
    result, tokenizer = json.loads(done.stdout), AutoTokenizer.from_pretrained(GPT2)
    outputs = [output["token_ids"] for output in result["outputs"]]
    assert_greedy(GPT2, [tokenizer.encode(prompt) for prompt in prompts], outputs, 5)
    assert (result["graphs"], result["late_compilations"]) == (True, 0)
    assert "Warmed 3 shapes" in done.stderr


def test_a_model_that_cannot_be_read_is_one_line(tmp_path):
    done = command("generate", "Hello", "--model", str(tmp_path))
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert str(tmp_path) in line


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ({"VLLM_CONTIGUOUS_PA": "ture"}, ["generate", "Hi"], "'ture' is not understood"),
        ({"HPU_ATTN_PROFILE": "gaudi9"}, ["serve", "m"], "'gaudi9' is not one of"),
        ({"HPU_ATTN_DEVICE": "hpu"}, ["generate", "Hi"], "habana_frameworks"),
        ({}, ["generate", "Hi", ""], "Prompt 2 is empty"),
        ({}, ["generate", "Hi", "--max-tokens", "0"], "'0' must be a whole number"),
        ({}, ["generate", "Hi", "--temperature", "-1"], "'-1' must be a number"),
        ({}, ["generate", "Hi", "--maxtokens", "3"], "unrecognized arguments: --maxtokens"),
        ({}, ["buckets", "--decode-graphs", "1"], "too few"),
        ({}, ["bench", "fastest"], "'fastest' is not known"),
        ({}, ["bench", "--generation", "gaudi3"], "for gaudi3, but the device here is the CPU"),
        ({}, ["bench", "--estimate"], "needs --generation"),
        ({}, ["bench", "--load", "absent.json"], "absent.json"),
        ({}, ["calibrate", "--output", "."], "is a folder"),
    ],
)
def test_a_mistake_is_one_line(monkeypatch, capsys, flags, arguments, message):
    for name, value in flags.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(arguments))
    out, err = capsys.readouterr()
    assert not out
    assert len(err.splitlines()) == 1
    assert message in err


def test_generate_says_how_to_get_vllm(monkeypatch, capsys):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(versions, "version", absent)
    assert main(["generate", "Hi"]) == 2
    assert "install_vllm.sh" in capsys.readouterr().err


def test_buckets_shows_the_set_and_a_smaller_budget_pads_more(capsys):
    results = []
    for budget in ("80", "10"):
        assert main(["buckets", "--json", "--decode-graphs", budget]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert [result["decode_graphs"] for result in results] == [80, 10]
    assert results[1]["estimated_warm_up_seconds"] == (10 + 50) * 5
    assert results[0]["padding"]["gather"]["blocks"] < results[1]["padding"]["gather"]["blocks"]
    assert main(["buckets"]) == 0
    assert "Estimated warm-up: 10.8 minutes" in capsys.readouterr().out
