"""`generate` in a fresh process. Importing vLLM is slow, so the commands share one."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.models import CAPITALS, GPT2, SMOLLM2, assert_greedy, save_tiny_model

PROMPTS = ["Once upon a", 'He said "stop", and']
RUN_EACH = """
import json, os, sys, traceback
from hpu_attn.cli.main import main

folder, commands = sys.argv[1], json.loads(sys.argv[2])
for name, (flags, arguments) in commands.items():
    for number in (1, 2):
        os.dup2(os.open(f"{folder}/{name}.{number}", os.O_WRONLY | os.O_CREAT), number)
    if name == "fault":  # It arises while vLLM checks its configuration.
        from hpu_attn.vllm_plugin import platform
        platform.check_config = lambda config: max([])
    os.environ.update(flags)
    try:
        status = main(["generate", *arguments])
    except Exception:
        status = 1
        traceback.print_exc()
    sys.stdout.flush()
    with open(f"{folder}/{name}.status", "w") as file:
        file.write(str(status))
    for flag in (*flags, "HPU_ATTN_GRAPHS"):
        os.environ.pop(flag, None)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from transformers import AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained(folder)
    return save_tiny_model(folder, "gpt2", vocab_size=len(tokenizer))


@pytest.fixture(scope="module")
def done(model, tmp_path_factory):
    """Each command's status, standard output and standard error."""
    folder, empty = tmp_path_factory.mktemp("output"), tmp_path_factory.mktemp("empty")
    options = "--dtype float32 --max-tokens 5 --max-model-len 32 --graphs --json"
    budgets = {"HPU_ATTN_DECODE_GRAPHS": "2", "HPU_ATTN_PROMPT_GRAPHS": "1"}
    flags = {"VLLM_CONTIGUOUS_PA": "true", "VLLM_SKIP_WARMPU": "1", "QUANT_CONFIG": "q.json"}
    commands = {
        "unreadable": ({}, ["Hello", "--model", str(empty)]),
        "too long": ({}, ["Hello", "--model", model, "--max-model-len", "257"]),
        "text": (flags, [CAPITALS, "--max-tokens", "4"]),
        "default model": ({}, [*PROMPTS, "--dtype", "float32", "--max-tokens", "8", "--json"]),
        "graphs": (budgets, [*PROMPTS, "--model", model, *options.split()]),
        "fault": ({}, ["Hello", "--model", model]),
    }
    subprocess.run([sys.executable, "-c", RUN_EACH, folder, json.dumps(commands)], check=True)
    return {
        name: SimpleNamespace(
            status=int((folder / f"{name}.status").read_text()),
            out=(folder / f"{name}.1").read_text(),
            err=(folder / f"{name}.2").read_text(),
        )
        for name in commands
    }


def test_it_prints_the_text_and_what_ran(done):
    text = done["text"]
    assert text.status == 0, text.err
    assert text.out.startswith(f"{CAPITALS} Paris.")
    assert "device: cpu, profile: cpu, kernel: fused, path: contiguous, " in text.out
    assert "tokens/s" in text.out
    assert "Traceback" not in text.err


def test_the_default_model_gives_transformers_tokens_on_the_fused_kernel(done):
    from transformers import AutoTokenizer

    result = json.loads(done["default model"].out)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    outputs = [output["token_ids"] for output in result["outputs"]]
    assert_greedy(SMOLLM2, [tokenizer.encode(prompt) for prompt in PROMPTS], outputs, 8)
    assert result["kernel"] == "fused"


def test_an_engine_names_the_variables_that_it_ignores(done):
    assert done["text"].err.count("Did you mean VLLM_SKIP_WARMUP?") == 1
    assert done["text"].err.count("QUANT_CONFIG has no effect") == 1


def test_with_graphs_it_prints_json_alone(done, model):
    from transformers import AutoTokenizer

    result, tokenizer = json.loads(done["graphs"].out), AutoTokenizer.from_pretrained(model)
    outputs = [output["token_ids"] for output in result["outputs"]]
    assert_greedy(model, [tokenizer.encode(prompt) for prompt in PROMPTS], outputs, 5)
    assert (result["graphs"], result["late_compilations"]) == (True, 0)
    assert "Warmed 5 shapes" in done["graphs"].err  # Two decodes, a cut pass and its two parts.


@pytest.mark.parametrize(("name", "cause"), [("unreadable", "/empty"), ("too long", "(257)")])
def test_what_vllm_refuses_is_one_line(done, name, cause):
    assert done[name].status == 2
    [line] = done[name].err.splitlines()
    assert cause in line


def test_an_internal_error_within_vllm_keeps_its_traceback(done):
    assert done["fault"].status == 1
    assert "in check_and_update_config" in done["fault"].err
