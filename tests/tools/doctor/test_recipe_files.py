"""Recipes as users keep them. For shell text, bash is the oracle."""

import json
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.files import read_recipe

VARIABLES = {"VLLM_DEFRAG": "true", "PT_HPU_RECIPE_CACHE_CONFIG": "/my cache,false,8"}
ARGUMENTS = ["org/model", "--max-num-seqs", "32"]
SCRIPT = """#!/bin/bash
# It's a comment, with export VLLM_SKIP_WARMUP=1
export VLLM_DEFRAG=true  # and another
export PT_HPU_RECIPE_CACHE_CONFIG='/my cache',false,8
echo "vllm serve other --max-num-seqs 1"
vllm serve org/model \\
    --max-num-seqs 32 2>&1 | tee -a log
"""
FORMS = {
    "run.sh": SCRIPT,
    "prefix.sh": 'VLLM_DEFRAG=true \\\nPT_HPU_RECIPE_CACHE_CONFIG="/my cache,false,8" '
    "nohup /opt/bin/vllm serve org/model --max-num-seqs 32 > log &",
    "docker.sh": "sudo docker run --rm -e HF_TOKEN -e VLLM_DEFRAG=true "
    "--env='PT_HPU_RECIPE_CACHE_CONFIG=/my cache,false,8' image "
    "bash -c 'vllm serve org/model --max-num-seqs 32'",
    "Dockerfile": "FROM image\nENV VLLM_DEFRAG=true\n"
    "ENV PT_HPU_RECIPE_CACHE_CONFIG /my cache,false,8\n"
    'ENTRYPOINT ["vllm", "serve"]\nCMD ["org/model", \\\n "--max-num-seqs", "32"]',
    "vllm.service": "[Unit]\nDescription=Our team's server\n[Service]\n"
    'Environment="PT_HPU_RECIPE_CACHE_CONFIG=/my cache,false,8" VLLM_DEFRAG=true\n'
    "ExecStart=/usr/bin/vllm serve org/model --max-num-seqs 32",
    "compose.yml": """
services:
  client: {command: [python, load.py], environment: {VLLM_SKIP_WARMUP: 1}}
  server:
    command: vllm serve org/model --max-num-seqs ${SEQS:-32}
    environment:
      - HF_TOKEN
      - VLLM_DEFRAG=${DEFRAG:-true}
      - PT_HPU_RECIPE_CACHE_CONFIG=/my cache,false,8
""",
    "pod.yaml": """---
kind: ConfigMap
data: {VLLM_DEFRAG: true}
---
kind: Pod
spec:
  containers:
    - args: [org/model, --max-num-seqs, 32]
      readinessProbe: {exec: {command: [curl, --max-time, "1"]}}
      env:
        - {name: PT_HPU_RECIPE_CACHE_CONFIG, value: "/my cache,false,8"}
""",
    "script_in_pod.yaml": """
containers:
  - command: [/bin/sh, -c]
    args:
      - |
        export VLLM_DEFRAG=true
        exec vllm serve org/model --max-num-seqs 32
    env: [{name: PT_HPU_RECIPE_CACHE_CONFIG, value: "/my cache,false,8"}]
""",
}


@pytest.fixture
def read(tmp_path):
    def run(content, name="run.sh"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_recipe([str(tmp_path / name)])

    return run


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_form_of_one_recipe_reads_the_same(read, name, encoding, end):
    recipe = read(FORMS[name].replace("\n", end).encode(encoding), name)
    assert (recipe.variables, recipe.arguments) == (VARIABLES, ARGUMENTS)


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN\nVLLM_DEFRAG=true\n\nPT_HPU_RECIPE_CACHE_CONFIG=/my cache,false,8",
        'VLLM_DEFRAG = true # on\nexport PT_HPU_RECIPE_CACHE_CONFIG = "/my cache,false,8"',
        'declare -x VLLM_DEFRAG="true"\ndeclare -x PT_HPU_RECIPE_CACHE_CONFIG="/my cache,false,8"',
        "VLLM_DEFRAG=true\0PT_HPU_RECIPE_CACHE_CONFIG=/my cache,false,8\0",
    ],
)
def test_a_list_of_variables_needs_no_quotes_and_no_command(read, text):
    recipe = read(text, ".env")
    assert (recipe.variables, recipe.arguments) == (VARIABLES, None)


def test_vllms_own_file_gives_flags(read):
    recipe = read("max-num-seqs: 32\nenforce-eager: true\nenable-lora: false", "config.yaml")
    assert recipe.arguments == ["--max-num-seqs", "32", "--enforce-eager"]


def test_a_scenario_of_the_peers_container_gives_variables(read):
    recipe = read("small:\n  MODEL: org/model\n  MAX_NUM_SEQS: 4", "scenario.yaml")
    assert recipe.variables == {"MODEL": "org/model", "MAX_NUM_SEQS": "4"}


def assert_as_in_bash(read, text):
    spy = 'vllm() { shift; printf \'%s\\0\' "$VLLM_X" "$@"; }\n'
    seen = subprocess.run(["bash", "-c", spy + text], capture_output=True, text=True, env={})
    recipe = read(text)
    assert [recipe.variables.get("VLLM_X", ""), *recipe.arguments, ""] == seen.stdout.split("\0")


@pytest.mark.parametrize(
    "text",
    [
        'A=" a  b"; A+=" c"; VLLM_X=$A vllm serve $A "$A" x${A}y \'$A\' \\$A a#b',
        'A=(--a "b c" # it\'s\n d); A+=(e); vllm serve "${A[@]}" "$@"',
        'VLLM_X="${NONE:-${NEITHER:-"4"}}"; B=1; vllm serve "${B:-2}" "" ${NONE:-}',
        "cat <<EOF >/dev/null\nit's VLLM_X=2\nEOF\nvllm serve m 2>&1 </dev/null --a",
        'N=$(echo $((1 + (2)))); C="VLLM_X=1 vllm serve \'a b\'"; eval "$C c"',
        "VLLM_X=1; VLLM_X=2 true; vllm serve m",
        "export VLLM_X=1; unset VLLM_X; vllm serve m",
        'f() {\n local N=3\n vllm serve --n=$N \'{"a": 1}\' "{\\"a\\": $N}"\n}\nf',
    ],
)
def test_a_script_gives_what_bash_would(read, text):
    assert_as_in_bash(read, text)


@given(st.lists(st.text("ab $#'\"\\;&|(){}=`\n<>é", max_size=8), min_size=1, max_size=4))
def test_any_quoted_words_give_what_bash_would(read, words):
    assert_as_in_bash(
        read, f"export VLLM_X={shlex.quote(words[0])}\nvllm serve {shlex.join(words)}"
    )


@given(st.text("aA1 $#'\"\\;&|(){}[]=`\n<>:-", max_size=24), st.sampled_from(["a.sh", "a.yaml"]))
def test_any_text_is_read_or_refused(read, text, name):
    if name == "a.yaml":
        text = json.dumps({"command": text, "env": {"A": text}, "args": ["sh", "-c", text]})
    try:
        assert read(f"A=1\n{text}" if name == "a.sh" else text, name).variables is not None
    except InputError as error:
        assert str(error).startswith("Recipe ")  # noqa: PT017


def test_nothing_is_run(read, tmp_path):
    mark = tmp_path / "mark"
    recipe = read(f"touch {mark}\nVLLM_A=$(touch {mark}) VLLM_B=`touch {mark}` VLLM_C=$((1 + 1))")
    assert recipe.variables == dict.fromkeys(["VLLM_A", "VLLM_B", "VLLM_C"], UNKNOWN)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "true\nexport HF_TOKEN='hunter2\n", "on line 2 is never closed"),
        ("a.sh", "vllm serve m\n  --api-key hunter2", "line 2 begins with a flag"),
        ("a.txt", "VLLM_API_KEY: hunter2", "name ends in .yaml"),
        ("a.yaml", "a: 1\n---\nenv:\n  A: 1\n HF_TOKEN: [hunter2", "before line 5"),
        ("a.yaml", "small: {MODEL: hunter2}\nlarge: {MODEL: b}", "holds 2 sets"),
        ("a.sh", "hunter2", "sets no variable and starts no server"),
        ("a.sh", "A=hunter2\n" + "A=$A$A\n" * 40, "expands to more than"),
        ("a.sh", "A=hunter2\n" + "A=$A$A\n" * 13 + "A+=$A\n" * 9, "expands to more than"),
        ("a.sh", "A=(a)\n" + 'A+=("${A[@]}")\n' * 40, "expands to more than"),
        ("a.sh", 'A=\'sh -c "$A"\'; sh -c "$A"', "nests more than"),
        ("a.sh", "#" * 200_000, "larger than the limit"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_without_quoting_it(read, name, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(text, name)
    assert "hunter2" not in str(refusal.value)
