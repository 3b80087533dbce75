"""`hpu-attn plan` for models that embed or score."""

import pytest

from tests.engines import counters
from tests.models import random_prompts
from tests.pooling import pooled, save_pooling_model
from tests.tools.on_vllm.test_plan import UNWARMED, flags_of, plan, printed
from tests.towers import worker_of

LIMITS = {"max_model_len": 64, "max_num_seqs": 8, "max_num_batched_tokens": 256}


@pytest.mark.parametrize(
    ("architecture", "task"),
    [("BertForSequenceClassification", "classify"), ("Qwen3Model", "embed")],
)
def test_the_graphs_and_padded_steps_are_a_real_engines(engine, tmp_path, architecture, task):
    model = save_pooling_model(tmp_path, architecture)
    arguments = LIMITS | {"num_gpu_blocks_override": 40, "block_size": 16, "dtype": "float32"}
    flags = [*flags_of(arguments), "--profile=cpu", "--contexts=1,50", "--batch-sizes=3"]
    status, found = plan(model, *flags, env=UNWARMED)
    assert (status, found["task"]) == (0, task)
    assert (found["cache"] is None) == architecture.startswith("Bert")
    steps = found["steps"]
    assert [(x["sequences"], x["context"]) for x in steps] == [(3, 1), (8, 1), (3, 50), (5, 50)]
    assert [latency["between_tokens_ms"] for latency in found["latencies"]] == [None, None]

    with engine(model, UNWARMED, skip_tokenizer_init=False, **arguments) as running:
        buckets = worker_of(running).runner.buckets
        pooled(running, random_prompts([50] * 5), task)
        padding = counters(running)["padding_tokens"]
    assert (found["graphs"]["decode"], found["graphs"]["prompt"]) == (0, buckets.prompt_graphs)
    assert steps[-1]["padded_tokens"] == 250 + padding


def test_an_encoder_is_shown_without_a_cache_or_decodes_and_is_drawn(tmp_path):
    model = save_pooling_model(tmp_path, "BertModel")
    plot = tmp_path / "plan.svg"
    status, text, _ = printed(model, *flags_of(LIMITS), "--profile=gaudi2", "--plot", plot)
    assert status == 0
    assert "to the result" in text
    assert "Steps of inputs" in text
    assert "KV cache" not in text
    assert "between tokens" not in text
    assert "Inputs in a step" in plot.read_text()


def test_an_encoders_largest_step_holds_its_mask(tmp_path):
    model = save_pooling_model(tmp_path, "BertModel", max_position_embeddings=8192)
    _, found = plan(model, "--profile=gaudi2", "--contexts=8192")
    [card] = found["memory"]
    assert card["largest_step"] >= 8192**2 * 2  # in bfloat16
    assert card["graphs"] == (card["total"] - card["weights"]) // 10


def test_buckets_are_not_fitted_to_a_pooling_model(tmp_path):
    model = save_pooling_model(tmp_path, "BertModel")
    status, _, error = printed("--model", model, command="buckets")
    assert status == 2
    assert "is a pooling model" in error
