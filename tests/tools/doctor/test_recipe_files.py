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
  client: {command: [python, load.py], environment: {RATE: 1}}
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
    [server] = read(FORMS[name].replace("\n", end).encode(encoding), name).servers
    assert (server.variables, server.arguments) == (VARIABLES, ARGUMENTS)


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
    [server] = read(text, ".env").servers
    assert (server.variables, server.arguments) == (VARIABLES, None)


def test_vllms_own_file_gives_flags(read):
    text = "max-num-seqs: 32\nenforce-eager: true\nenable-lora: false\napi-key: [a, b]"
    [server] = read(text, "config.yaml").servers
    expected = "--max-num-seqs 32 --enforce-eager --no-enable-lora --api-key a b"
    assert server.config_arguments == expected.split()


def test_each_scenario_of_the_peers_container_gives_variables(read):
    small, large = read("small:\n  MODEL: a\n  MAX_NUM_SEQS: 4\nlarge: {MODEL: b}", "s.yml").servers
    assert (small.variables, large.variables) == (
        {"MODEL": "a", "MAX_NUM_SEQS": "4"},
        {"MODEL": "b"},
    )


# Each starts `vllm serve m --cpu-offload-gb 4` with VLLM_X=1, and nothing else.
SERVE = "vllm serve m --cpu-offload-gb 4"
ARGS = '"m", "--cpu-offload-gb", "4"'
ORDINARY = {
    "watched.sh": f'export VLLM_X=1\n{SERVE} &\nps aux | grep "vllm serve"\npgrep -f vllm serve',
    "default.sh": f': "${{VLLM_X:=1}}"\n{SERVE}',
    "shift.sh": f"(( 1 << 4 ))\nexport VLLM_X=1\n{SERVE}",
    "options.sh": 'M=m\nwhile [[ $# -gt 0 ]]; do\n case "$1" in --model) M=$2; shift 2;; *) exit;; '
    "esac\ndone\nVLLM_X=1 vllm serve $M --cpu-offload-gb 4",
    "web_page.sh": f"$ export\xa0VLLM_X=1\n$ {SERVE} \\",
    "regex.sh": f'if [[ " $* " =~ " -a"[\\ =] ]]; then echo``; fi\nVLLM_X=1 {SERVE}',
    "one_line.sh": f"A=1;VLLM_X=1;{SERVE}",
    "redirected.sh": "VLLM_X=1 vllm serve m >log --cpu-offload-gb 4",
    "substituted.sh": f"PID=$(VLLM_X=1 {SERVE} & echo $!)",
    "tmux.sh": f"tmux new -d -s a 'VLLM_X=1 {SERVE}'",
    "ssh.sh": f"ssh host bash <<'EOF'\nexport VLLM_X=1\n{SERVE}\nEOF",
    "found.sh": "env VLLM_X=1 $(which vllm) serve m --cpu-offload-gb 4",
    "uncalled.sh": f'start() {{ VLLM_X=1 {SERVE}; }}\n"$@"',
    "command.env": f'VLLM_X=1\nCOMMAND="{SERVE}"',
    "joined.sh": f"docker run -eVLLM_X=1 image {SERVE}",
    "switches.sh": "docker run --rm -ite VLLM_X=1 -p 1:1 vllm/vllm-openai m --cpu-offload-gb 4",
    "entrypoint.sh": "podman run --env=VLLM_X=1 --entrypoint vllm x serve m --cpu-offload-gb 4",
    "order.Dockerfile": f'FROM a\nENV VLLM_X=1\nCMD [{ARGS}]\nENTRYPOINT ["vllm", "serve"]',
    "indented.Dockerfile": f"FROM a\n  env VLLM_X=1\n\tCMD {SERVE}",
    "comment.Dockerfile": "FROM a\nRUN a \\\n # it's b\n --b\n"
    f"ENV A=1 \\\n# c\n VLLM_X=1\nCMD {SERVE}",
    "stages.Dockerfile": "ARG X=1\nFROM a AS base\nARG X\nENV VLLM_X=${X:-2}\n"
    f"FROM b\nENV VLLM_X=3\nFROM base\nCMD {SERVE}",
    "here.Dockerfile": "FROM a\nENV VLLM_X=1\nRUN <<EOF\nenv VLLM_X=2 true\nEOF\n"
    f'COPY <<EOF /start.sh\n{SERVE}\nEOF\nCMD ["/start.sh"]',
    "inherited.Dockerfile": f"FROM vllm/vllm-openai\nENV VLLM_X 1\nCMD [{ARGS}]",
    "late.service": "[Service]\nExecStart=-/bin/vllm serve m \\\n# it's\n $FLAGS\n"
    'Environment=VLLM_X=1 "FLAGS=--cpu-offload-gb 4"',
    "tabs.json": '[{\n\t"Config": {\n\t\t"Env": ["VLLM_X=1"],\n\t\t"Entrypoint": ["vllm", "serve"],'
    f'\n\t\t"Cmd": [{ARGS}]}}}}]',
    "reset.yml": f"services:\n a:\n  ports: !reset []\n  command: !override {SERVE}\n"
    "  environment: [VLLM_X=1]",
    "anchor.yml": "x-a: &a {environment: {VLLM_X: 1}}\nservices:\n a:\n  <<: *a\n  command: >\n"
    '   bash -c "N=4;\n   vllm serve m --cpu-offload-gb $$N"',
    "web_page.yml": f"services:\n a:\n  command: {SERVE}\n  environment: [VLLM_X=1]".replace(
        " ", "\xa0"
    ),
    "list.yaml": f"card:\n  serve_args: [{ARGS}]\n  env: {{VLLM_X: 1}}",
    "text.yaml": "env: {VLLM_X: 1}\nserver:\n  serve_args: m --cpu-offload-gb 4",
    "task.yaml": f"envs: {{VLLM_X: 1}}\nrun: |\n  {SERVE}",
    "mounted.yaml": f"kind: ConfigMap\nmetadata: {{name: a}}\ndata: {{x: '1', s.sh: {SERVE}}}\n"
    "---\nkind: Pod\nspec:\n containers:\n - command: [bash, /a/s.sh]\n   env:\n"
    "   - {name: VLLM_X, valueFrom: {configMapKeyRef: {name: a, key: x}}}",
    "without_a_suffix": "kind: Pod\nspec:\n containers:\n - command: [vllm, serve]\n"
    "   args: [m, --cpu-offload-gb, $(N)]\n"
    "   env: [{name: N, value: 4}, {name: VLLM_X, value: 1}]",
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_recipe_is_read_whole(read, name):
    [server] = read(ORDINARY[name], name).servers
    assert (server.variables["VLLM_X"], server.arguments) == ("1", SERVE.split()[2:])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", "vllm serve a &\nvllm serve b"),
        ("a.sh", "for M in a b; do vllm serve $M & done"),
        ("a.sh", "f() { vllm serve $1; }; f a; f b"),
        ("a.sh", "if [ -f x ]; then M=a; else M=b; fi; vllm serve $M"),
        ("a.sh", "M=a; [ -f x ] && M=b; vllm serve $M"),
        ("a.sh", "M=a; if x; then :; else if y; then :; else M=b; fi; fi; vllm serve $M"),
        ("a.sh", "case $1 in x) M=a;; *) M=b;; esac; vllm serve $M"),
        ("a.sh", "if false; then vllm serve a; else vllm serve b; fi"),
        ("a.yml", "services: {x: {command: vllm serve a}, y: {command: vllm serve b}}"),
        ("a.yml", "kind: Pod\nargs: [vllm, serve, a]\n---\nkind: Pod\nargs: [vllm, serve, b]"),
        ("Dockerfile", "FROM x\nCMD vllm serve a\nFROM y\nCMD vllm serve b"),
    ],
)
def test_every_server_that_may_start_is_found(read, name, text):
    assert sorted(server.arguments for server in read(text, name).servers) == [["a"], ["b"]]


def test_a_container_keeps_its_variables_to_itself(read):
    text = "docker run -e VLLM_X=1 x vllm serve a\ndocker run x vllm serve b"
    assert [server.variables for server in read(text).servers] == [{"VLLM_X": "1"}, {}]


def test_a_list_of_flags_takes_the_model_from_a_key_nearby(read):
    text = "model: {model_id: org/m}\ncard: {serve_args: {max-num-seqs: 4}}"
    [server] = read(text, "a.yaml").servers
    assert server.arguments == ["--model", "org/m", "--max-num-seqs", "4"]


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("a.sh", f"A=1; echo '{SERVE}' > run.sh", "line 1: a server's command stands here as text"),
        ("a.sh", f"A=1\npython -c 'run(\"{SERVE}\")'", "line 2: a server's command stands here"),
        ("a.sh", "A=1; ./wrapper --cpu-offload-gb 4", "is not plainly vLLM"),
        ("a.sh", "A=1; bash start.sh", "runs another script"),
        ("a.sh", "A=1; export $(cat .env)", "what it sets"),
        ("Dockerfile", f"ENV A=1\nRUN echo {SERVE} > a", "line 2: a server's command"),
        ("a.yaml", "env: {VLLM_X: 1}\noptions: [--cpu-offload-gb, 4]", "options seems to be for"),
    ],
)
def test_what_is_not_judged_is_named(read, name, text, note):
    assert note in " ".join(read(text, name).notes)


def assert_as_in_bash(read, text):
    spy = 'vllm() { shift; printf \'%s\\0\' "$VLLM_X" "$@"; }\n'
    seen = subprocess.run(["bash", "-c", spy + text], capture_output=True, text=True, env={})
    [server] = read(text).servers
    assert [server.variables.get("VLLM_X", ""), *server.arguments, ""] == seen.stdout.split("\0")


@pytest.mark.parametrize(
    "text",
    [
        'A=" a  b"; A+=" c"; VLLM_X=$A vllm serve $A "$A" x${A}y \'$A\' \\$A a#b',
        'A=(--a "b c" # it\'s\n d); A+=(e); vllm serve "${A[@]}" "$@"',
        'VLLM_X="${NONE:-${NEITHER:-"4"}}"; B=1; vllm serve "${B:-2}" "" ${NONE:-}',
        "cat <<EOF >/dev/null\nit's VLLM_X=2\nEOF\nvllm serve m 2>&1 </dev/null --a",
        'N=$(echo $((1 + (2)))); C="VLLM_X=1 vllm serve \'a b\'"; eval "$C c"',
        "VLLM_X=1; VLLM_X=2 true; vllm serve m",
        'A=a B=b; vllm serve $A$B/c-$A.e "  $A  ${B} " x\\\ny { } "" $\'a\\n\' "a\\b\n$"',
        "true\n\\\nA=a\\\n VLLM_X=1 vllm serve m",
        'A=1; E=; vllm serve ${A:+--a $A} ${E:+b} ${E-c} "${N:=d e}" $N ${L[@]+"${L[@]}"}',
        'f() { local A=$1; shift; vllm serve $A "$@" $#; }; A=0; f a "b c" d',
        'A=1; (A=2); f() { local A=3; }; f; set -- x y; vllm serve $A "$@"',
        'Q=no; if [ "$Q" = yes ]; then A=1; elif [[ -n $Q ]]; then A=2; fi; vllm serve $A',
        "N=2; A=0; [ $N -gt 1 ] && A=1; [ $N != 2 ] || A+=2; vllm serve $A",
        "M=big-1; case $M in small*) A=1;; big*|huge) A=2;; *) A=3;; esac; vllm serve $A",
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
        ("a.sh", 'echo "Starting $A\nhunter2' + " $A" * 9, "a quote on line 1 is never closed"),
        ("a.sh", 'echo "Starting $A\nvllm serve "hunter2" $B', "never closed"),
        ("a.sh", "true\nif true; then\nA=hunter2", "`if` on line 2 is never closed"),
        ("a.sh", "vllm serve hunter2 \\ \n --a", "no blank or comment after it"),
        ("a.sh", "vllm serve <hunter2> --a", "line 1 has a placeholder"),
        ("a.sh", "vllm serve <hunter2>", "line 1 has a placeholder"),
        ("a.sh", "export A = hunter2\nvllm serve m", "a blank before `=`"),
        ("Dockerfile", "FROM a\nCMD ['hunter2']", "line 2 is not valid JSON"),
        ("Dockerfile", "FROM a\nENV A=1\n B=2 C=hunter2", "line 3 is no instruction"),
        ("Dockerfile", "FROM a\nENV A=1\n B=hunter2", "line 3 is no instruction"),
        ("a.service", "[Service]\nVLLM_API_KEY=hunter2", "line 2 is no setting"),
        ("a.json", '{"Env": ["A=hunter2",]}', "not valid JSON.*line 1"),
        ("a.yaml", "a: hunter2\nenv: {{ .Values.env }}", "helm template"),
        ("a.yaml", "a: 1\nenv: !vault hunter2", "line 2 has a tag"),
        ("a.yaml", "env: {A: 1}\nenv: {B: hunter2}", "line 2 is given twice"),
        ("a.sh", "```sh\nA=hunter2\n```", "Markdown"),
        ("a.md", "A=hunter2", "Markdown"),
        ("a.sh", "hunter2", "sets no variable and starts no server"),
        ("a.sh", "A=hunter2\n" + "A=$A$A\n" * 40, "expands to more than"),
        ("a.sh", "A=hunter2\n" + "A=$A$A\n" * 13 + "A+=$A\n" * 9, "expands to more than"),
        ("a.sh", "A=(a)\n" + 'A+=("${A[@]}")\n' * 40, "expands to more than"),
        ("a.sh", 'A=\'sh -c "$A"\'; sh -c "$A"', "nests more than"),
        ("a.sh", "#" * 200_000, "larger than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_without_quoting_it(read, name, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(text, name)
    assert "hunter2" not in str(refusal.value)


def numbered(line, count):
    return "".join(line.replace("#", str(number)) for number in range(count))


GROWING = {
    "commands.sh": lambda count: numbered('A#="$B x"; echo "$A#"\n', count) + SERVE,
    "branches.sh": lambda count: numbered("if x; then A=#; else A=1; fi\n", count) + "A=1;" + SERVE,
    "flags.sh": lambda count: SERVE + numbered(" --a# $A", count),
    "a.env": lambda count: numbered("A#=${B:-x}\n", count),
    "Dockerfile": lambda count: "FROM a\n" + numbered("ENV A#=$B\n", count),
    "a.yml": lambda count: "services:\n" + numbered(" s#: {command: vllm serve $A}\n", count),
}


@pytest.mark.parametrize("name", GROWING)
def test_four_times_the_text_takes_under_five_times_the_steps(read, name):
    small = read(GROWING[name](100), name).budget.spent_steps
    large = read(GROWING[name](400), name).budget.spent_steps
    assert 3 * small < large < 5 * small


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(30))),
        ("a.sh", "for a in 1 2 3 4 5 6 7 8 9; do " * 9 + ":" + "; done" * 9),
        ("a.sh", "A='a '\n" + "A=$A$A\n" * 14 + "true $A\n" * 100),
        ("a.env", "A=a\n" + "A=$A$A\n" * 40),
        ("Dockerfile", "FROM a\nENV A=a\n" + "ENV A=$A$A\n" * 40),
        ("a.yaml", "env:\n- A=a\n" + "- A=$(A)$(A)\n" * 40),
        ("a.sh", "a | " * 3000),
        ("a.sh", "docker run x " * 3000),
    ],
    ids=["calls", "loops", "words", "env file", "Dockerfile", "Kubernetes", "pipes", "docker"],
)
def test_what_multiplies_the_work_is_refused(read, name, text):
    with pytest.raises(InputError, match="more than"):
        read(text, name)
