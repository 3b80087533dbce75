"""Gather or contiguous, for a user's model: its config, the estimate and the verdict."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.cli.main import main
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.model_size import AttentionSize
from hpu_attn.tools.bench.cases import MODELS, Case
from hpu_attn.tools.bench.model_config import read_model
from hpu_attn.tools.bench.question import Question, sweep_cases
from hpu_attn.tools.bench.results import Results, Timing
from hpu_attn.tools.bench.sweep_rows import sweep_row
from hpu_attn.tools.bench.verdict import verdicts

PROFILE = (Path(__file__).parents[2] / "fixtures/profile_format_1.yaml").read_text()
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8}
SMALL_MLA = {"model_type": "deepseek_v3", "num_attention_heads": 4, "kv_lora_rank": 32}
SMALL_MLA |= {"num_key_value_heads": 4, "qk_rope_head_dim": 16}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def estimated(folder, *flags):
    command = ["bench", "--estimate", "--generation=gaudi3", f"--output={folder}/e.json"]
    assert main([*command, "--batch-sizes=64", "--contexts=2048", *flags]) == 0
    return Results.load(folder / "e.json")


@pytest.mark.parametrize(
    ("config", "ranks", "expected"),
    [
        (LLAMA_70B, 1, (64, 8, 128, None, None)),
        (LLAMA_70B, 4, (16, 2, 128, None, None)),
        (LLAMA_70B, 16, (4, 1, 128, None, None)),
        ({"model_type": "gpt2"}, 2, (6, 6, 64, None, None)),
        ({"model_type": "falcon"}, 1, (71, 1, 64, None, None)),
        ({"model_type": "mistral"}, 1, (32, 8, 128, None, 4096)),
        ({"model_type": "gemma3"}, 1, (8, 4, 256, None, None)),
        ({"model_type": "deepseek_v3"}, 8, (16, 1, 576, 512, None)),
    ],
)
def test_a_config_gives_the_heads_on_one_card(tmp_path, config, ranks, expected):
    assert read_model(saved(tmp_path, config), ranks)[1:6] == expected


@pytest.mark.parametrize("wrong", [{"num_key_value_heads": 7}, {"model_type": "mamba"}])
def test_a_config_without_usable_heads_is_named(tmp_path, wrong):
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*heads"):
        read_model(saved(tmp_path, {"model_type": "llama"} | wrong), 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"model_type": "llama",\n}', "line [12] column"),
        ('{"model_type": "llama"}'.encode("utf-8-sig"), "UTF-8 BOM"),
        ('{"model_type": "llama"}'.encode("utf-16"), "'utf-8' codec"),
    ],
)
def test_a_config_that_is_no_json_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_model(str(tmp_path), 1)


@given(*[st.sets(st.integers(1, most), min_size=1, max_size=3) for most in (9, 700)])
def test_every_size_is_swept_and_described_as_it_runs(batches, contexts):
    asked = Question(MODELS["llama3-8b"], "bfloat16", 32, tuple(batches), tuple(contexts))
    cases = sweep_cases(True, question=asked)
    assert {(x.batch, x.context) for x in cases} == {(b, c) for b in batches for c in contexts}
    assert len({str(case.described()) for case in cases}) == len(cases)
    for case in cases:
        tables, said = case.tables(), case.described()
        assert said["fragmentation"] == round((tables.max() + 1) / len(set(tables.flat)), 2)
        if case.batch > 1:
            assert said["shared"] == round((tables[0] == tables[1]).sum() * 32 / case.context, 2)


@pytest.mark.parametrize(("config", "cache"), [(LLAMA_70B, "fp8"), (SMALL_MLA, "auto")])
def test_a_users_model_is_measured_and_gets_a_verdict(tmp_path, capsys, config, cache):
    model, sizes = saved(tmp_path, config), ["--batch-sizes", "1", "3", "--contexts", "100"]
    flags = ["--model", model, "-tp", "2", "--kv-cache-dtype", cache, "--repeats", "1"]
    assert main(["bench", "--generation=gaudi3", "--device=cpu", *flags, *sizes]) == 0
    printed, dtype = capsys.readouterr().out, "fp8" if cache == "fp8" else "bfloat16"
    assert f"sweep: model {model} at TP=2, dtype {dtype}, context 100, block_size 32," in printed
    assert "Verdict. Measured on the CPU, not on a Gaudi." in printed
    assert printed.splitlines()[-1].startswith("Use VLLM_CONTIGUOUS_PA=")


def test_an_estimate_is_what_the_model_of_time_gives_for_each_shape(tmp_path, capsys):
    flags = [], ["--model=llama3-70b-tp8"], ["--kv-cache-dtype=fp8"]
    plain, narrow, fp8 = (estimated(tmp_path, *x).suites["sweep"][0] for x in flags)
    assert capsys.readouterr().out.startswith("ESTIMATE for gaudi3")
    for row, heads, kv_heads, token_bytes in (
        (plain, 32, 8, 4096),
        (narrow, 8, 1, 512),
        (fp8, 32, 8, 2048),
    ):
        size = AttentionSize(1, heads, kv_heads, 128, 128, token_bytes)
        time = StepTime.of_attention(load_profile("gaudi3"), size, block_size=128)
        sliced = time.of_part(DecodeShape(64, sliced=1024, gathered=0))
        gathered = time.of_part(DecodeShape(64, sliced=0, gathered=1024))
        assert row.ms["contiguous"].median == pytest.approx(1000 * sliced)
        assert row.ms["gather"].median == pytest.approx(1000 * gathered)


@pytest.mark.parametrize(("cost", "faster"), [(1.75, "contiguous"), (0.8, "gather")])
def test_an_estimate_follows_the_users_profile(tmp_path, monkeypatch, cost, faster):
    text = PROFILE.replace("value: 1.3", f"value: {cost}").replace("gaudi3", "mine")
    (tmp_path / "mine.yaml").write_text(text.replace("3700", "1000"))
    monkeypatch.setenv("HPU_ATTN_PROFILE", str(tmp_path / "mine.yaml"))
    results = estimated(tmp_path)
    compact, *_, fragmented, _ = results.suites["sweep"]
    assert results.label.startswith("ESTIMATE for mine from")
    assert compact.ms["read"].median == pytest.approx(2**29 / 1000e6)
    assert compact.figures["gather/contiguous"] == pytest.approx(cost, abs=0.001)
    assert fragmented.ms["auto"] == fragmented.ms["gather"]
    assert [verdict.faster for verdict in results.verdicts] == [faster]


@pytest.mark.parametrize(
    ("gather", "spread", "auto", "faster", "flag"),
    [
        (15, 0, "contiguous", "contiguous", "auto"),
        (15, 0, "gather", "contiguous", "true"),
        (8, 0, "gather", "gather", "auto"),
        (8, 0, "contiguous", "gather", "false"),
        (10.5, 0, "gather", "level", "auto"),  # It loses at a span of 1, and wins at 1.1.
        (15, 4, "gather", "level", "auto"),
    ],
)
def test_the_verdict_names_the_path_and_forces_it_only_if_auto_misses(
    gather, spread, auto, faster, flag
):
    rows = []
    for span in (1, 1.1, 2, 3):
        ms = {"gather": gather, "contiguous": 10 * span, "auto": 99}
        timings = {path: Timing(time, time - spread, time + spread) for path, time in ms.items()}
        rows.append(sweep_row(Case(batch=10, fragmentation=span), timings, auto))
    [verdict] = verdicts(rows)
    assert (verdict.faster, verdict.setting) == (faster, f"VLLM_CONTIGUOUS_PA={flag}")
    assert ("tie at a span of 1.50" in verdict.reason) == (gather == 15)
    assert ("noisy" in verdict.reason) == bool(spread)
