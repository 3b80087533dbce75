"""What doctor says of a recipe. tests/tools/on_vllm holds it against vLLM."""

import json

import pytest

from hpu_attn.cli.main import main
from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe import review
from hpu_attn.tools.doctor.recipe.serve_flags import parse_flags
from hpu_attn.vllm_plugin import vocabulary
from scripts import check_peer_flags

# The parser itself takes a process of its own.
SOME_OF_VLLMS = frozenset(
    f"--{name}"
    for name in "max-num-seqs max-model-len num-gpu-blocks-override api-key hf-token "  # noqa: SIM905
    "quantization tensor-parallel-size speculative-config config "
    "enable-log-requests no-enable-log-requests enable-lora no-enable-lora model".split()
) | {"-q", "-tp", "-sc"}


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "serve_flags", lambda: SOME_OF_VLLMS)

    def run(text, *arguments):
        (tmp_path / "run.sh").write_text(text or "")
        file = ["--recipe", str(tmp_path / "run.sh")] if text else []
        status = main(["doctor", "--json", *file, *arguments])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        return report

    return run


@pytest.fixture
def uncounted(monkeypatch):
    """Designing the buckets would take most of a test's time."""
    monkeypatch.setattr(review, "count_graphs", lambda *_: None)


def test_a_profile_that_is_assumed_is_named(doctor, uncounted):
    assert "assumes a Gaudi 3" in " ".join(doctor("VLLM_SKIP_WARMUP=true")["notes"])
    assert "assumes a Gaudi 3" not in " ".join(doctor("HPU_ATTN_PROFILE=gaudi2")["notes"])


def verdicts(report):
    return {flag["name"]: flag["verdict"] for flag in report["recipe"]["flags"]}


@pytest.mark.parametrize(
    ("line", "verdict", "reason", "starts"),
    [
        ("VLLM_SKIP_WARMUP=True", "keep", "the same", True),
        ("VLLM_SKIP_WARMUP=ture", "changed", "'ture' is not understood", False),
        ("VLLM_CONTIGUOUS_PA=1", "changed", "leaves prefix caching on", True),
        ("VLLM_CONTIGOUS_PA=1", "changed", "Did you mean VLLM_CONTIGUOUS_PA?", True),
        ("VLLM_PROMPT_SEQ_BUCKET_MAX=64", "changed", "a grid in place of our buckets", True),
        ("PT_HPUGRAPH_DISABLE_TENSOR_CACHE=true", "drop", "need PT_HPU_LAZY_MODE=1", True),
        ("vllm serve m --disable-log-requests", "changed", "--no-enable-log-requests?", False),
        ("vllm serve m --disable-lora", "changed", "Did you mean --no-enable-lora?", False),
        ("vllm serve m --disable-log-request", "drop", "no such flag", False),
        ("vllm serve m --max-cudagraph-capture-size 128", "keep", "in lazy mode", True),
        ("VLLM_MERGED_PREFILL=1", "drop", "wherever that is cheaper", True),
        ("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", "keep", "vLLM's own", True),
        ("VLLM_NO_SUCH_THING=1", "drop", "neither", True),
        ("PT_HPU_WEIGHT_SHARING=0", "keep", "Habana's runtime", True),
        ("PT_HPU_WEIGHT_SHARING=1", "drop", "classes of parameters", True),
        ("PT_HPU_LAZY_MODE=true", "changed", "use 0", False),
        ("vllm serve m -q inc", "changed", "--quantization fp8", False),
        ("vllm serve m --quant=fp8", "keep", "vLLM's own", True),
        ("vllm serve m --max_num_sqs 4", "changed", "Did you mean --max-num-seqs?", False),
        ("vllm serve m --use-padding-aware-scheduling", "drop", "no such flag", False),
        ("vllm serve m -sc.method ngram -sc.num_speculative_tokens 3", "keep", "vLLM's", True),
    ],
)
def test_each_flag_gets_a_verdict_and_a_reason(doctor, uncounted, line, verdict, reason, starts):
    report = doctor(line)
    [flag] = report["recipe"]["flags"]
    assert (flag["verdict"], report["ok"], flag["stops_start"]) == (verdict, starts, not starts)
    assert reason in flag["reason"]


@pytest.mark.parametrize(("value", "verdict"), [("1", "drop"), ("true", "changed")])
def test_no_value_of_the_tensor_caches_switch_is_kept(doctor, uncounted, value, verdict):
    report = doctor(f"PT_HPU_LAZY_MODE=1\nPT_HPUGRAPH_DISABLE_TENSOR_CACHE={value}")
    assert verdicts(report)["PT_HPUGRAPH_DISABLE_TENSOR_CACHE"] == verdict


def test_a_negative_flag_has_one_name_where_vllm_takes_two():
    both = ("--disable-prefix-caching", "--no-enable-prefix-caching")
    assert parse_flags(["--disable-prefix-caching"], both) == {"--no-enable-prefix-caching": ""}


def test_the_first_of_two_servers_fails_the_recipe(doctor, uncounted):
    report = doctor("vllm serve a --cpu-offload-gb 4 &\nvllm serve b --max-num-seqs 4")
    assert [check["ok"] for check in report["checks"]] == [False, True]
    assert "run.sh, line 1: The server would not start" in report["checks"][0]["detail"]
    assert verdicts(report) == {"--cpu-offload-gb": "drop", "--max-num-seqs": "keep"}


def test_a_false_switch_in_vllms_file_counts_if_it_has_a_negative(doctor, uncounted, tmp_path):
    (tmp_path / "c.yaml").write_text("enable-lora: false\nheadless: false")
    report = doctor("vllm serve m --config /etc/c.yaml", "--recipe", str(tmp_path / "c.yaml"))
    assert verdicts(report) == {"--no-enable-lora": "keep", "--config": "keep"}


def test_arguments_that_only_a_run_would_give_are_noted(doctor, uncounted):
    assert "some of its arguments" in " ".join(doctor("vllm serve m -q fp8 $MORE")["notes"])
    assert "some of its arguments" not in " ".join(doctor("vllm serve m -q $KIND")["notes"])


def test_the_graphs_are_those_that_buckets_counts(doctor, capsys, monkeypatch):
    flags = {"VLLM_DECODE_BS_BUCKET_STEP": "16", "VLLM_PROMPT_CTX_BUCKET_STEP": "8"}
    exports = "".join(f"export {name}={value}\n" for name, value in flags.items())
    report = doctor(
        f"{exports}vllm serve m --max-num-seqs 8 --max-model-len 4K", "--max-num-seqs=48"
    )
    graphs = report["recipe"]["graphs"]
    assert graphs["assumed"] == {"--num-gpu-blocks-override": 4096}
    limits = ["--max-num-seqs=48", "--max-model-len=4096", "--max-num-batched-tokens=2048"]
    for key in ("without_bucket_flags", "with_bucket_flags"):
        main(["buckets", "--json", *limits])
        counted = json.loads(capsys.readouterr().out)
        assert graphs[key]["total"] == counted["decode_graphs"] + counted["prompt_graphs"]
        for name, value in flags.items():
            monkeypatch.setenv(name, value)
    assert graphs["with_bucket_flags"] != graphs["without_bucket_flags"]


def test_bucket_flags_that_an_engine_would_refuse_fail(doctor):
    report = doctor("VLLM_DECODE_BS_BUCKET_MIN=9\nVLLM_DECODE_BS_BUCKET_MAX=2")
    assert not report["ok"]
    assert "VLLM_DECODE_BS_BUCKET_MIN=9 is above" in report["checks"][0]["detail"]


def test_the_containers_variables_become_flags(doctor):
    report = doctor("MODEL=org/model\nMAX_NUM_SEQS=24\nEXTRA_ARGS=--quantization inc")
    assert verdicts(report) == dict.fromkeys(
        ["MODEL", "MAX_NUM_SEQS", "EXTRA_ARGS", "--quantization"], "changed"
    )
    assert report["recipe"]["graphs"]["limits"]["max_num_seqs"] == 24


def test_flags_alone_go_with_the_current_environment_and_take_no_card(
    doctor, monkeypatch, tmp_path
):
    monkeypatch.setenv("VLLM_UNIFIED_ATTN", "1")
    (tmp_path / "c.yaml").write_text("max-num-seqs: 12\nmax-model-len: 100")
    report = doctor(None, "m", "--config", str(tmp_path / "c.yaml"), "--max-model-len", "512")
    assert (verdicts(report)["VLLM_UNIFIED_ATTN"], report["device"]) == ("drop", None)
    limits = report["recipe"]["graphs"]["limits"]
    assert (limits["max_num_seqs"], limits["max_model_len"]) == (12, 512)


def test_what_cannot_be_known_is_said(doctor, monkeypatch):
    def missing():
        raise InputError("No vLLM.")

    monkeypatch.setattr(vocabulary, "serve_flags", missing)
    monkeypatch.setenv("HPU_ATTN_PROFILE", "cpu")
    script = ". ./more.sh\nVLLM_DEFRAG=$ASKED vllm serve m --max-model-len $((4 * 1024))"
    report = doctor(script, "--max-num-seqs", "1")
    assert report["ok"]
    assert "--max-model-len" in report["recipe"]["graphs"]["assumed"]
    for part in ("reads another file", "were not checked", "of VLLM_DEFRAG, --max-model-len"):
        assert part in " ".join(report["notes"])


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("secret", ["hunter2", "987654321"])
def test_no_secret_is_printed(doctor, uncounted, capsys, monkeypatch, tmp_path, form, secret):
    names = ("HF_TOKEN", "VLLM_API_KEY", "VLLM_OUR_OWN", "HPU_ATTN_PROFIL", "PT_HPU_TOKEN")
    variables = dict.fromkeys(names, secret) | {
        "VLLM_KV_TRANSFER_CONFIG": f"redis://:{secret}@127.0.0.1",
        "HABANA_OUR_LOGIN": secret,
        "EXTRA_ARGS": f"--api-key {secret}",
    }
    flags = (
        f"--api-key {secret} x{secret} --hf-token={secret} --kv-pool redis://:{secret}@127.0.0.1"
    )
    exports = "".join(f"export {name}='{text}'\n" for name, text in variables.items())
    (tmp_path / "run.sh").write_text(f"{exports}vllm serve m {flags} --our-size {secret}")
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    for arguments in ([], flags.split(), ["--recipe", str(tmp_path / "run.sh")]):
        main(["doctor", *form, *arguments])
        output = "".join(capsys.readouterr())
        assert "VLLM_API_KEY" in output
        assert secret not in output


def test_a_slip_on_the_command_line_is_not_taken_for_vllms(capsys):
    assert main(["doctor", "run.sh"]) == 2
    assert "a file only after --recipe" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["doctor", "--jsno"])
    assert "Did you mean --json?" in capsys.readouterr().err


def test_the_check_of_a_checkout_finds_a_new_flag_however_it_is_read(tmp_path, capsys):
    (tmp_path / "vllm_gaudi").mkdir()
    (tmp_path / "vllm_gaudi/flags.py").write_text(
        "Value('defrag', 1); Value('new_a', 1); Value('x', 1, env_var='NEW_B'); Env('NEW_C', int)\n"
        "os.getenv('NEW_D'); os.environ['NEW_E']; os.environ.get('NEW_F'); envs.VLLM_NEW_G"
    )
    (tmp_path / "README.md").write_text("Set `VLLM_NEW_H` and `VLLM_SKIP_WARMUP`.")
    assert check_peer_flags.main(tmp_path) == 1
    assert "doctor knows 2 of 10 flags" in capsys.readouterr().out
