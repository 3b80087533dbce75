"""`hpu-attn plan`, against real engines on the CPU and against sizes worked out by hand."""

import json
import os
from contextlib import redirect_stderr, redirect_stdout
from tempfile import TemporaryFile
from unittest.mock import patch

import pytest

from hpu_attn.cli.main import main
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.meter import Meter
from hpu_attn.cost.model_size import LLAMA_3_8B
from scripts.fleet.full_size import full_size_flags
from scripts.fleet.table import deployments
from tests.attention_kinds import KINDS
from tests.drafters import save_head, speculation
from tests.engines import counters, greedy
from tests.families import FAMILIES
from tests.gemma4 import GEMMA_4
from tests.hybrids import HYBRIDS
from tests.images import save_image_model
from tests.mixtures import MIXTURES
from tests.models import random_prompts
from tests.tools.sizing.configs import save_config
from tests.towers import worker_of

GIB = 2**30
FEW_GRAPHS = {"HPU_ATTN_DECODE_GRAPHS": "4", "HPU_ATTN_PROMPT_GRAPHS": "2"}
UNWARMED = FEW_GRAPHS | {"HPU_ATTN_GRAPHS": "true", "VLLM_SKIP_WARMUP": "true"}
LIMITS = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 32, "block_size": 64}
ONE_STEP = ("--contexts", "128", "--batch-sizes", "1", "--max-num-seqs", "1")


def flags_of(arguments):
    return [
        {"True": f"--{name}", "False": f"--no-{name}"}.get(str(value), f"--{name}={value}")
        for name, value in arguments.items()
    ]


def printed(*flags, env=FEW_GRAPHS, command="plan"):
    """The status, the output and the errors. vLLM needs streams that are real files."""
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        with patch.dict(os.environ, env), redirect_stdout(out), redirect_stderr(err):
            status = main([command, *map(str, flags)])
        out.seek(0)
        err.seek(0)
        return status, out.read(), err.read()


def plan(*flags, env=FEW_GRAPHS):
    """The status, and the JSON or else the error."""
    status, out, err = printed(*flags, "--json", env=env)
    return status, json.loads(out) if out else err


def stored_bytes(tensors):
    by_address = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return sum(by_address.values())


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        pytest.param(("gpt2", {}), {}, id="dense, with a tied LM head"),
        pytest.param(FAMILIES["Gemma 3"], {}, id="windows"),
        pytest.param(("gemma4_text", GEMMA_4["E2B"]), {}, id="shared caches"),
        pytest.param(KINDS["DeepSeek V3 with q_lora_rank"], {}, id="MLA"),
        pytest.param(MIXTURES["Mixtral"], {"quantization": "fp8"}, id="FP8 experts"),
        pytest.param(("llama", {}), {"kv_cache_dtype": "fp8", "enable_lora": True}, id="FP8, LoRA"),
        pytest.param(HYBRIDS["Qwen3.5"], {"max_num_batched_tokens": 64}, id="checkpoints"),
        pytest.param(HYBRIDS["Granite 4.0-H"], {"enable_prefix_caching": False}, id="states"),
    ],
)
def test_blocks_weights_and_buckets_are_a_real_engines(engine, tiny_model, family, arguments):
    model, arguments = tiny_model(family[0], **family[1]), LIMITS | arguments
    flags = flags_of(arguments | {"dtype": "float32", "profile": "cpu", "contexts": 64})
    status, found = plan(model, *flags, "--batch-sizes=8", env=UNWARMED)
    with engine(model, UNWARMED, **arguments, num_gpu_blocks_override=None) as running:
        worker, real = worker_of(running), running.llm.llm_engine.vllm_config.cache_config
        module, adapters, buckets = (
            worker.model.module,
            worker.model.adapters,
            worker.runner.buckets,
        )
        slots = [x for a, b in adapters.on_device for x in (a, *b)] if adapters else []
        weights = stored_bytes([*module.parameters(), *module.buffers(), *slots])
        cache = stored_bytes(x for c in worker.runner.caches.by_layer.values() for x in c.stored)
    assert (status, found["fits"], found["estimated"]) == (0, True, True)
    assert found["cache"]["blocks"] == real.num_gpu_blocks
    assert found["memory"][0]["cache"] == cache
    assert found["memory"][0]["weights"] == pytest.approx(weights, abs=64)  # A few scales differ.
    assert found["graphs"]["decode"] == buckets.decode_graphs
    assert found["graphs"]["prompt"] == buckets.prompt_graphs


@pytest.mark.parametrize("name", ["EAGLE-3", "Qwen3.5", "draft model"])
def test_a_drafters_weights_and_cache_are_a_real_engines(engine, tiny_model, tmp_path, name):
    if name == "draft model":
        model = tiny_model()
        drafting = speculation("draft_model", tiny_model(num_key_value_heads=1))
    else:
        head = save_head(tmp_path, name)
        model, drafting = head.model, head.arguments
    arguments = LIMITS | {"max_num_batched_tokens": 64}
    flags = flags_of(arguments | {"dtype": "float32", "profile": "cpu", "contexts": 64})
    flags += ["--batch-sizes=8"]
    _, plain = plan(model, *flags, env=UNWARMED)
    config = json.dumps(drafting["speculative_config"])
    status, found = plan(model, *flags, f"--speculative-config={config}", env=UNWARMED)
    with engine(model, UNWARMED, **arguments, **drafting, num_gpu_blocks_override=None) as running:
        worker = worker_of(running)
        modules = [worker.model.module, worker.drafter.module]
        weights = stored_bytes(x for m in modules for x in (*m.parameters(), *m.buffers()))
        cache = stored_bytes(x for c in worker.runner.caches.by_layer.values() for x in c.stored)
        blocks = running.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert status == 0, found
    assert found["cache"]["blocks"] == blocks
    assert found["cache"]["tokens"] < plain["cache"]["tokens"]
    assert found["memory"][0]["cache"] == cache
    assert found["memory"][0]["weights"] == pytest.approx(weights, abs=64)
    assert weights > plain["memory"][0]["weights"]


def test_a_towers_weights_buckets_and_encoder_cache_are_a_real_engines(engine, tmp_path):
    model = save_image_model(tmp_path, "Qwen3-VL")
    arguments = LIMITS | {"dtype": "float32"}
    largest = {"max_pixels": 200 * 8 * 8}  # A token is 8 by 8 pixels.
    flags = *flags_of(arguments), "--mm-processor-kwargs", json.dumps(largest), *ONE_STEP
    status, found = plan(model, *flags)
    arguments |= {"mm_processor_kwargs": largest, "skip_tokenizer_init": False}
    with engine(model, UNWARMED, **arguments) as running:
        worker = worker_of(running)
        towers, encoder = worker.model.module.towers, worker.runner.images.encoder
        sizes = [graph.key.tokens for graph in encoder.graphs()]
        tower_bytes = stored_bytes([*towers.parameters(), *towers.buffers()])
    [memory] = found["memory"]
    assert (status, sizes) == (0, [64, 128, 192, 224])
    assert memory["tower"] == tower_bytes
    # Each token has an embedding for the text model's input, and for two of its layers.
    assert memory["encoder_cache"] == encoder.cache.nbytes == (200 + 2) * 3 * 64 * 4
    tower_peak = found["images"].pop("tower_peak")
    assert found["images"] == {"most_tokens": 200, "cache_tokens": 200, "buckets": 4}
    pixel_bytes = sum(sizes) * 4 * (3 * 2 * 4 * 4) * 4
    assert pixel_bytes < tower_peak <= memory["largest_step"]


def test_a_model_with_images_and_no_processor_is_told_what_it_lacks(tmp_path):
    model = save_image_model(tmp_path, "Qwen3-VL")
    (tmp_path / "processor_config.json").unlink()
    status, error = plan(model, *flags_of(LIMITS))
    assert status == 2
    assert "follows from its processor, which cannot be loaded" in error


def test_a_steps_path_and_padding_are_a_real_engines(engine, tiny_model):
    env = FEW_GRAPHS | {"HPU_ATTN_GRAPHS": "false", "VLLM_ENABLE_BUCKETING": "true"}
    env |= {"HPU_ATTN_KERNEL": "portable", "HPU_ATTN_PROFILE": "gaudi3"}
    limits = LIMITS | {"block_size": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 99}
    limits["dtype"] = "bfloat16"  # as on a Gaudi, since the buckets follow from the model's bytes
    _, found = plan(tiny_model(), *flags_of(limits), "--contexts=20", "--batch-sizes=3", env=env)
    decode = found["steps"][0]
    with engine(tiny_model(), env | {"VLLM_SKIP_WARMUP": "true"}, **limits) as running:
        greedy(running, random_prompts([19] * 3), 1)
        prompts = counters(running)
        greedy(running, random_prompts([19] * 3, seed=1), 2)
        real = {name: x - 2 * prompts[name] for name, x in counters(running).items()}
    assert real[decode["path"]] == 1
    assert decode["padded_tokens"] == 3 + real["padding_tokens"]
    assert (decode["blocks_read"], decode["blocks_in_use"]) == (real["blocks_read"], 3 * 3)


def test_both_forms_of_mxfp4_are_shown(tmp_path):
    model = save_config(tmp_path, "gpt-oss-20b", num_hidden_layers=2)
    flags = "--profile=gaudi2", "--max-model-len=256", "--max-num-seqs=4", "--batch-sizes=4"
    status, text, _ = printed(model, *flags, "--contexts=128", "--max-num-batched-tokens=64")
    packed, converted = (row.replace("|", " ").split() for row in text.splitlines()[-2:])
    assert (status, packed[0], converted[0]) == (0, "mxfp4", "fp8")
    saved = 2 * 32 * 3 * 2880**2 * (1 - 17 / 32)  # A block of 32 takes 17 bytes.
    assert float(converted[1]) - float(packed[1]) == pytest.approx(saved / GIB, abs=0.015)
    assert float(converted[3]) < float(packed[3])


def test_llama_3_8b_is_sized_as_worked_by_hand(tmp_path):
    model, picture = save_config(tmp_path / "a$\\b$", "llama3-8b"), tmp_path / "plan.png"
    flags = "--contexts=1024", "--batch-sizes=64", "--max-num-seqs=64", "--port=1234"
    status, found = plan(model, *flags, "--gpu-memory-utilization=0.8", "--plot", picture)
    [memory], decode, block = found["memory"], found["steps"][0], 32 * 2 * 128 * 8 * 128 * 2
    assert (status, found["format_version"]) == (0, 1)
    assert memory["weights"] == pytest.approx(2 * 8_030_261_248, rel=2e-4)
    assert 2048 * 2 * 14336 * 2 < memory["largest_step"] < 3 * GIB  # The MLP's, at the least.
    usable = 0.8 * (memory["total"] - memory["weights"] - memory["largest_step"])
    assert found["cache"]["blocks"] == int(0.9 * usable // block) - 1
    assert found["cache"]["sequences"] == [
        {"context": 1024, "in_cache": (found["cache"]["blocks"] - 1) // 8, "running": 64}
    ]
    # A step reads only a few rows of the embedding.
    multiplied = 8_030_261_248 - 128256 * 4096
    assert decode["weight_bytes"] == pytest.approx(2 * multiplied, rel=1e-3)
    assert decode["cache_bytes"] == pytest.approx(decode["blocks_read"] * block, rel=2e-3)
    assert decode["ceiling_tokens_per_second"] == pytest.approx(64 * 3.7e12 / decode["total_bytes"])
    # The weights, the launches, and a read of each block at the least. Softmax adds to that.
    least_ms = 1e3 * ((2 * multiplied + decode["cache_bytes"]) / 3.7e12 + 33 * 74e-6)
    assert least_ms < decode["expected_ms"] < 1.5 * least_ms
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_qwen3_5_27b_in_fp8_without_images_has_at_least_the_fleets_cache_on_one_gaudi_2():
    """The fleet's figure is the one in vLLM's log, with the recipe's flags."""
    row = deployments()["Qwen3.5-27B-FP8"].without_images()
    with full_size_flags(row) as flags:
        assert os.environ["VLLM_GRAPH_RESERVED_MEM"] == "0.3"
        assert flags[flags.index("--gpu-memory-utilization") + 1] == "0.85"
        assert "--enable-prefix-caching" in flags
        status, found = plan(*flags, "--contexts=19000", "--batch-sizes=1", env={})
    [memory] = found["memory"]
    cache = found["cache"]
    assert (status, found["profile"], found["quantization"]) == (0, "gaudi2", "fp8")
    assert cache["tokens"] >= 623_359
    state = 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)
    assert memory["states"] == (32 + 1) * state
    assert memory["cache"] == (cache["blocks"] + 1) * 896 * 64 * 1024
    assert sum(memory.values()) - memory["total"] < memory["total"]
    # A sequence has 22 blocks of K and V, and one in each of the three tables of states.
    assert cache["sequences"][0]["in_cache"] == (cache["blocks"] - 1) // (22 + 3)
    decode = found["steps"][0]
    of_attention = decode["blocks_read"] * 896 * 64 * 1024
    of_states = 2 * decode["padded_tokens"] * state
    assert decode["cache_bytes"] == pytest.approx(of_attention + of_states, rel=1e-3)


# gpt-oss's windows alternate.
@pytest.mark.parametrize(
    "family", [MIXTURES["gpt-oss"], HYBRIDS["Qwen3.5"]], ids=["windows", "states"]
)
def test_counting_like_layers_once_changes_no_count(tiny_model, family):
    kind, changes = family
    model = tiny_model(kind, **changes | {"num_hidden_layers": 4})
    flags = model, "--memory-gib=0.1", *flags_of(LIMITS | {"max_num_batched_tokens": 64})
    _, once = plan(*flags, "--contexts=200", "--batch-sizes=8")
    with patch.object(Meter, "once", lambda self, key, part: part()):
        _, each = plan(*flags, "--contexts=200", "--batch-sizes=8")
    assert (once["steps"], once["memory"]) == (each["steps"], each["memory"])


def test_a_dry_run_traces_nothing_and_counts_the_attention_at_cuts(tmp_path):
    model = save_config(tmp_path, "llama3-8b", num_hidden_layers=2)
    flags = "--contexts=8192", "--batch-sizes=1", "--max-num-seqs=1"
    with patch("hpu_attn.device.graph_backend.capture_on_cpu", side_effect=AssertionError):
        _, found = plan(model, *flags, "--max-num-batched-tokens=2048", env={})
    prompts = {step["context"]: step for step in found["steps"] if step["kind"] == "prompt"}
    added = prompts[8192]["multiplications"] - prompts[2048]["multiplications"]
    assert added >= 2 * 2048 * 6144 * 32 * 256  # layers, queries, cached keys, heads, K and V


def test_ranks_and_stages_divide_the_weights_and_the_cache(tmp_path):
    model = save_config(tmp_path, "mixtral-8x7b", num_hidden_layers=2)
    flags = "-tp=2", "-pp=2", "--enable-expert-parallel", "--num-gpu-blocks-override=299"
    status, found = plan(model, *flags, *ONE_STEP)
    attention, expert, embedding = 4096 * 128 * (32 + 8) * 2, 3 * 4096 * 14336, 32000 * 4096
    rotary = 32768 * 128 * 2
    assert status == 0
    for stage in found["memory"]:
        # Half of each, in bfloat16. vLLM's Mixtral has its embedding and LM head in every stage.
        weights = attention + 8 * expert + 2 * embedding + rotary
        assert stage["weights"] == pytest.approx(weights, rel=1e-4)
        assert stage["cache"] == 300 * 2 * 128 * 4 * 128 * 2
    # The one token chooses two experts, of which a rank has one on average.
    read = 2 * (attention + 2 * expert) + embedding
    assert found["steps"][0]["weight_bytes"] == pytest.approx(read, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause", "smallest"),
    [
        # The weights take 2.8 GiB, and one sequence's cache takes 1 GiB.
        (["--memory-gib=1.5"], "The weights take 2.80 GiB on a card that has 1.50 GiB", 4),
        (["--memory-gib=3.5"], "estimated maximum model length is", 2),
        (["--memory-gib=5", "--kv-cache-memory-bytes=3G"], "a cache of that size take", 2),
        (["--memory-gib=0.01"], "The weights take", None),
    ],
)
def test_a_model_that_does_not_fit_gets_the_smallest_tp(tmp_path, flags, cause, smallest):
    model = save_config(tmp_path, "llama3-8b", num_hidden_layers=2, max_position_embeddings=2**17)
    status, found = plan(model, *flags, *ONE_STEP, "--max-num-batched-tokens=128")
    assert (status, found["fits"], found["cache"]) == (1, False, None)
    assert cause in found["shortage"]
    assert found["smallest_tensor_parallel_size"] == smallest


@pytest.mark.parametrize(
    ("flags", "offers"),
    [
        # The weights take 3.6 GiB, or 2.0 in FP8. One sequence's cache takes 4 GiB, or 2.
        (["--memory-gib=8"], ["--quantization fp8", "--kv-cache-dtype fp8"]),
        (["--memory-gib=6.6"], ["--kv-cache-dtype fp8"]),
        (["--memory-gib=6"], ["--quantization fp8 --kv-cache-dtype fp8"]),
        (["--memory-gib=6", "--kv-cache-dtype=fp8"], ["--quantization fp8"]),
        (["--memory-gib=3"], []),
        (["--memory-gib=8", "--profile=gaudi1"], []),
    ],
)
def test_a_model_that_does_not_fit_is_offered_the_fp8_that_would_fit(tmp_path, flags, offers):
    sizes = {"num_hidden_layers": 8, "max_position_embeddings": 2**17, "vocab_size": 12000}
    model = save_config(tmp_path, "llama3-8b", **sizes)
    flags = model, *flags, *ONE_STEP, "--max-num-batched-tokens=128"
    status, found = plan(*flags)
    assert (status, found["fp8_flags_that_fit"]) == (1, offers)
    if len(offers) == 2:
        assert "these cards with --quantization fp8, or with --kv-cache" in printed(*flags)[1]


def test_latencies_add_up_the_steps_and_warm_up_follows_the_layers(tmp_path):
    model = save_config(tmp_path, "llama3-8b", num_hidden_layers=4)
    flags = "--contexts=4096", "--batch-sizes=1", "--max-num-seqs=1", "--max-model-len=4096"
    _, found = plan(model, *flags, "--max-num-batched-tokens=2048")
    ms = {(step["tokens"], step["context"]): step["expected_ms"] for step in found["steps"]}
    lm_head_ms = 1e3 * CardTime(load_profile("gaudi3"), LLAMA_3_8B).lm_head(1)
    assert found["latencies"] == [
        {
            "context": 4096,
            "first_token_ms": pytest.approx(ms[2048, 2048] - lm_head_ms + ms[2048, 4096]),
            "between_tokens_ms": pytest.approx(ms[1, 4096]),
        }
    ]
    graphs = found["graphs"]
    assert graphs["warm_up_seconds"] == (graphs["decode"] + graphs["prompt"]) * 5 * 4 / 32


def test_buckets_of_a_named_model_are_priced_and_limited_as_it_is_served(tmp_path):
    model = save_config(tmp_path, "llama3-70b", num_hidden_layers=4)
    flags = "--max-num-seqs=4", "--max-model-len=1024", "-tp=2", "--quantization=fp8"
    _, planned = plan(model, *flags, "--contexts=128")
    status, out, _ = printed("--model", model, *flags, "--json", command="buckets")
    found = json.loads(out)
    assert (status, found["limits"]["num_blocks"]) == (0, planned["cache"]["blocks"])
    assert found["estimated_warm_up_seconds"] == planned["graphs"]["warm_up_seconds"]


def test_buckets_refuses_a_model_that_does_not_fit_and_vllms_flags_without_a_model(tmp_path):
    model = save_config(tmp_path, "llama3-70b")
    status, _, error = printed("--model", model, command="buckets")
    assert (status, "does not fit. The weights take 131." in error) == (2, True)
    status, _, error = printed("--model", model, "--recording=steps", command="buckets")
    assert (status, "--model cannot go with it" in error) == (2, True)
    with pytest.raises(SystemExit, match="2"):
        printed("--tensor-parallel-size=2", command="buckets")


@pytest.mark.parametrize(
    ("kind", "changes", "arguments"),
    [
        ("llama", {}, {"enable_sleep_mode": True}),
        ("llama", {}, {"quantization": "inc"}),
        ("mixtral", MIXTURES["Mixtral"][1], {"enable_return_routed_experts": True}),
        ("deepseek_v3", MIXTURES["DeepSeek V3"][1] | {"n_group": 5}, {}),  # while it is built
    ],
)
def test_a_refusal_is_in_the_words_of_serving(engine, tiny_model, kind, changes, arguments):
    from hpu_attn.cli.mistakes import one_line

    model = tiny_model(kind, **changes)
    with pytest.raises(ValueError, match="support") as refusal, engine(model, **arguments):
        pass
    expected = f"hpu-attn: error: {one_line(refusal.value)}\n"
    assert plan(model, *flags_of(arguments)) == (2, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype=float16"], "float16 models on a Gaudi"),
        (["--profile=gaudi1", "--kv-cache-dtype=fp8"], "gaudi1 profile has no FP8"),
        (["--contexts=257"], "A context of 257 is longer than --max-model-len 256"),
        (["--max-num-sequences=3"], "unrecognized arguments: --max-num-sequences"),
        (["--plot=plan.txt"], "must end in .png"),
    ],
)
def test_a_mistake_is_one_line(tiny_model, flags, message):
    status, error = plan(tiny_model(), *flags)
    assert (status, len(error.splitlines())) == (2, 1)
    assert message in error


def test_the_text_is_labelled_and_names_the_way_out(tiny_model):
    status, text, _ = printed(tiny_model(), "--memory-gib=0.1", *ONE_STEP)
    assert (status, text[:8]) == (0, "ESTIMATE")
    assert all(words in text for words in ("It fits.", "Decode steps", "Prompt steps", "4 decode"))
    assert all(words in text for words in ("to the first token", "between tokens"))
    status, text, _ = printed(tiny_model(), "--memory-gib=0.00001")
    assert (status, text[:8]) == (1, "ESTIMATE")
    assert "No --tensor-parallel-size up to 64 fits" in text


def test_replicas_have_the_figures_of_one(tiny_model):
    kind, config = MIXTURES["Mixtral"]
    flags = [tiny_model(kind, **config), "-tp", "2", "--enable-expert-parallel", *ONE_STEP]
    _, alone = plan(*flags)
    status, replicas = plan(*flags, "-dp", "5")
    assert (status, replicas) == (0, alone | {"data_parallel_size": 5})
    _, text, _ = printed(*flags, "-dp", "5")
    assert "5 replicas take 10 cards. The figures are for one. All must be in one server" in text
