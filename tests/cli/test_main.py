import json
import sys
from importlib.metadata import PackageNotFoundError, version

import pytest

from hpu_attn.cli.commands import buckets, generate
from hpu_attn.cli.main import main
from hpu_attn.vllm_plugin import versions


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ({"VLLM_CONTIGUOUS_PA": "ture"}, ["generate", "Hi"], "'ture' is not understood"),
        ({"HPU_ATTN_PROFILE": "gaudi9"}, ["serve", "m"], "'gaudi9' is not one of"),
        ({"HPU_ATTN_DEVICE": "hpu"}, ["generate", "Hi"], "habana_frameworks"),
        ({}, ["generate", "Hi", ""], "Prompt 2 is empty"),
        ({}, ["generate", "Hi", "--max-tokens", "0"], "'0' must be a whole number"),
        ({}, ["generate", "Hi", "--temperature", "-1"], "'-1' must be a number"),
        ({}, ["generate", "Hi", "--maxtokens", "3"], "--maxtokens 3. Did you mean --max-tokens?"),
        ({}, ["buckets", "--num-blocks", str(10**30)], "must be a whole number from 1 to"),
        ({}, ["bench", "sweeps"], "Did you mean 'sweep'?"),
        ({"HPU_ATTN_PROFILE": "no.yaml"}, ["bench", "--estimate", "--generation=cpu"], "no.yaml"),
        ({}, ["buckets", "--decode-graphs", "1"], "too few"),
        ({}, ["bench", "fastest"], "'fastest' is not known"),
        ({}, ["bench", "--generation", "gaudi3"], "for gaudi3, but the device here is the CPU"),
        ({}, ["bench", "--estimate"], "needs --generation"),
        ({}, ["bench", "--load", "absent.json"], "absent.json"),
        ({}, ["bench", "--batch-sizes", "8,0"], "'8,0' must list sizes"),
        ({}, ["bench", "--contexts", "4,096"], "'4,096' must list sizes"),
        ({}, ["bench", "--contexts", "8k"], "'8k' must be a whole number"),
        ({}, ["bench", "plan", "--contexts", "8"], "--contexts is for the sweep suite"),
        ({}, ["bench", "--tp", "3"], "3 cannot divide the 32/8 heads of llama3-8b"),
        ({}, ["bench", "--model", "/absent/model"], "'/absent/model' is not one of"),
        ({}, ["bench", "--batch-sizes=1024", "--contexts=32768"], "GiB are free"),
        ({}, ["bench", "--batch-sizes=9999", "--contexts=99999"], "more than the limit"),
        ({}, ["bench", "--estimate", "--generation=gaudi1", "--kv-cache-dtype=fp8"], "lacks"),
        ({}, ["bench", "--compare", "absent.json", "b.json"], "absent.json"),
        ({}, ["bench", "--drift", "5"], "--drift is for --compare"),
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
    assert results[1]["estimated_warm_up_seconds"] == (10 + 82) * 5
    assert results[0]["padding"]["decode"]["blocks"] < results[1]["padding"]["decode"]["blocks"]
    assert main(["buckets"]) == 0
    assert "Estimated warm-up: 13.5 minutes" in capsys.readouterr().out


def test_an_internal_error_is_not_taken_for_a_mistake(monkeypatch):
    monkeypatch.setattr(buckets, "design_buckets", lambda *_: max([]))
    with pytest.raises(ValueError, match="empty"):
        main(["buckets"])


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"hpu-attn {version('hpu-attn')}\n"


def test_a_flag_may_have_underscores_and_other_words_keep_theirs(monkeypatch):
    monkeypatch.setattr(generate, "run", (seen := []).append)
    main(["generate", "--max_model_len", "9", "--kv_pool=a_b", "--", "--max_tokens", "--a_b c"])
    [args] = seen
    assert (args.max_model_len, args.kv_pool) == (9, "a_b")
    assert args.prompts == ["--max_tokens", "--a_b c"]


@pytest.mark.parametrize(("length", "fits"), [("12800", True), ("32768", False)])
def test_buckets_says_when_no_such_sequence_fits(monkeypatch, capsys, length, fits):
    monkeypatch.setenv("VLLM_BUCKETING_STRATEGY", "exp")  # It is the quickest to work out.
    monkeypatch.setenv("VLLM_CONTIGOUS_PA", "false")
    assert main(["buckets", "--max_model_len", length, "--num-blocks", "100"]) == 0
    err = capsys.readouterr().err
    assert (f"No sequence of {length} tokens fits in 100 blocks of 128" in err) != fits
    assert "Did you mean VLLM_CONTIGUOUS_PA?" in err


def test_a_command_says_when_it_assumes_a_gaudi_3(monkeypatch, capsys):
    few = ["buckets", "--decode-graphs", "4", "--prompt-graphs", "2"]
    assert not main(few)
    assert "assumes a Gaudi 3" in capsys.readouterr().err
    assert not main([*few, "--profile", "gaudi3"])
    monkeypatch.setenv("HPU_ATTN_PROFILE", "gaudi2")
    assert not main(few)
    assert "assumes" not in capsys.readouterr().err
