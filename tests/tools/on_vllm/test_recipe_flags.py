"""What doctor says of a serve flag is what vLLM and this plugin do with it."""

import json
import shlex
import shutil
from copy import deepcopy
from pathlib import Path

import pytest

from hpu_attn.tools.doctor.recipe import review
from hpu_attn.tools.doctor.recipe.files import read_recipe
from hpu_attn.tools.doctor.recipe.serve_flags import RULES, judge_flag, parse_flags
from hpu_attn.vllm_plugin import vocabulary
from hpu_attn.vllm_plugin.versions import since
from tests.four_bit import Int4, save_int4, save_mxfp4
from tests.hybrids import save_hybrid

EXAMPLES = """
-q inc
-q fp8
-q awq_marlin
--kv-cache-dtype fp8_inc
--kv-cache-dtype fp8_e5m2
--kv-cache-dtype fp8
--dtype float32
--no-enable-prefix-caching
--weights-load-device cpu
--disable-log-requests
--speculative-model small
--num-speculative-tokens 3
-sc '{"method": "ngram", "num_speculative_tokens": 3}'
--speculative-config '{"method": "ngram_gpu", "num_speculative_tokens": 3}'
--kv-transfer-config '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'
--limit-mm-per-prompt '{"image": 8}'
-dp 1
-dp 2
-dp 2 -dpl 2
-dp 4 -dpl 2 -dpr 2
-dp 4 -dpl 2 -dph
-dp 2 -dpn 1
-dp 2 -dpe
-dp 2 -dpl 2 -dpm
-dp 2 -dpb ray
-dp 2 --enable-elastic-ep
-tp 2 -dcp 2
-pcp 2
--cpu-offload-gb 0
--cpu-offload-gb 0.5
--offload-group-size 2
--kv-offloading-size 1
--kv-cache-dtype-skip-layers 0
--calculate-kv-scales
--enable-prompt-embeds
--enable-sleep-mode
--enable-eplb
--enable-return-routed-experts
--enable-dbo
--logits-processors a:B
--weight-transfer-config '{"backend": "ipc"}'
--enable-lora --fully-sharded-loras
--enable-lora --specialize-active-lora
--enable-lora --default-mm-loras '{"image": "a"}'
--enable-lora --enable-tower-connector-lora
--quantization-config '{"linear": "fp8_per_tensor"}'
--profiler-config.profiler cuda
--moe-backend triton
--expert-placement-strategy round_robin
--watermark-config '{"key": 1}'
--enable-trace-replay
--return-sampling-mask
--masked-token-ids 5
--max-cudagraph-capture-size 128
--model-share-config '{"token": "shared-s3cret-of-the-engines"}'
--release-weight-page-cache
--checkpoint-prepare-on-startup
--enable-batch-sharded-sampling
--async-scheduling-depth 3
--runner draft
--max_num_seq 4
--use-v2-block-manager
""".strip().splitlines()
# Others test these, as they are refused at another time: by `serve`, its server, or the worker.
LATER = {"--device", "--tool-call-parser", "--attention-backend"}


@pytest.fixture(scope="module")
def parser():
    return vocabulary.serve_parser()


def test_every_rule_has_an_example():
    assert set(parse_flags(shlex.split(" ".join(EXAMPLES)), None)) >= set(RULES) - LATER


@pytest.mark.parametrize("example", EXAMPLES)
def test_doctor_says_that_a_flag_stops_the_start_exactly_when_it_does(parser, tiny_model, example):
    from vllm import EngineArgs

    words, known = shlex.split(example), vocabulary.flags_of(parser)
    findings = [judge_flag(*flag, known) for flag in parse_flags(words, known).items()]
    try:
        parsed = parser.parse_args(["--model", tiny_model(), "--skip-tokenizer-init", *words])
        parsed = deepcopy(parsed)  # vLLM 0.35 writes into the parser's defaults.
        EngineArgs.from_cli_args(parsed).create_engine_config()
        refusal = None
    except (ValueError, SystemExit) as error:
        refusal = error
    assert any(finding.stops_start for finding in findings) == bool(refusal), refusal


def test_each_model_at_hand_gets_the_verdict_of_start_up(parser, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "serve_flags", lambda: vocabulary.flags_of(parser))
    monkeypatch.setattr(review, "count_graphs", lambda *_: None)
    llama = tiny_model()
    config = json.loads(Path(llama, "config.json").read_text())
    cached = tmp_path / "hub/models--org--biased"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text("abc")
    shutil.copytree(tiny_model("qwen3", attention_bias=True), cached / "snapshots/abc")
    custom = tmp_path / "custom"
    custom.mkdir()
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (custom / "config.json").write_text(json.dumps(config))
    (custom / "code.py").write_text(f"open('{tmp_path}/ran', 'w')")
    hybrid = save_hybrid(tmp_path / "hybrid")
    gptq = save_int4(llama, tmp_path / "gptq", Int4("gptq")).stored
    ngram = """-sc '{"method": "ngram", "num_speculative_tokens": 3}'"""
    with_mtp = ("served", "accepts") if since("0.30") else ("refused", "mtp")
    expected = {
        f"vllm serve {hybrid} --mamba-ssm-cache-dtype float32": ("served", "accepts"),
        f"vllm serve {hybrid} --mamba-cache-dtype float16": ("refused", "--mamba-cache-dtype"),
        f"vllm serve {hybrid} {ngram}": ("served", "accepts"),
        f"vllm serve {hybrid} {ngram.replace('ngram', 'mtp')}": with_mtp,
        f"vllm serve {llama} {ngram.replace('ngram', 'mtp')}": ("refused", "by mtp"),
        f"vllm serve {llama} {ngram}": ("served", "accepts"),
        f"vllm serve {llama}": ("served", "accepts"),
        f"vllm serve {gptq} -q gptq_hpu": ("served", "accepts"),
        f"vllm serve {gptq} -q fp8": ("refused", "for a checkpoint in gptq"),
        f"vllm serve {save_mxfp4(tmp_path / 'mxfp4').stored} -q fp8": ("served", "accepts"),
        f"vllm serve {llama} --max-model-len 999999": ("refused", "max_model_len"),
        f"vllm serve --model {llama} -tp 3": ("refused", "tensor parallel"),
        "vllm serve org/biased": ("refused", "attention_bias=True"),
        "vllm serve org/biased --model-impl transformers": ("served", "accepts"),
        "vllm serve org/absent": ("not checked", "neither in a local folder"),
        f"vllm serve {custom} --trust-remote-code": ("not checked", "is not run"),
    }
    (tmp_path / "run.sh").write_text("\n".join([f"export HF_HOME={tmp_path}", *expected]))
    servers = review.review_recipe(read_recipe([str(tmp_path / "run.sh")]), []).servers
    for server, (verdict, reason) in zip(servers, expected.values(), strict=True):
        assert (server.model.verdict, bool(server.problems)) == (verdict, verdict == "refused"), (
            server
        )
        assert reason in server.model.reason
    assert not (tmp_path / "ran").exists()
