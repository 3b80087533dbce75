"""Draft heads and draft models under vLLM's scheduler."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_attn.attention.cache.layout import FP8
from tests.adapters import check_mixed_batch, save_adapter
from tests.drafters import (
    HEADS,
    best_allowed,
    check_acceptance,
    draft_metrics,
    narrow_greedy,
    save_as,
    save_head,
    speculation,
)
from tests.engines import check_greedy, counters, vllm_metric
from tests.fp8_oracle import Checkpoint, Format
from tests.hybrids import save_hybrid
from tests.images import check_images, mixed_prompts, save_image_model
from tests.mixtures import MIXTURES
from tests.models import DISTILGPT2, GPT2, assert_greedy, random_prompts, reference_logprobs
from tests.pool.pooled import pool
from tests.towers import worker_of

[PROMPT] = random_prompts([41])
# No prompt comes near the end of a hybrid's block, where steps have no drafts.
WITHOUT_CHECKPOINTS = {"enable_prefix_caching": False}
WINDOWED = {"kind": "gpt_oss"} | MIXTURES["gpt-oss"][1]
WINDOWED["layer_types"] = ["sliding_attention", "full_attention"] * 2


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    saved = {}

    def head(name):
        if name not in saved:
            saved[name] = save_head(tmp_path_factory.mktemp("head"), name)
        return saved[name]

    return head


@pytest.mark.parametrize("name", HEADS)
def test_a_heads_logits_and_vllms_metrics_are_the_oracles(engine, heads, name):
    head = heads(name)
    with engine(head.model, **head.arguments, **WITHOUT_CHECKPOINTS) as running:
        assert running.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        drafter = worker_of(running).drafter
        found = []
        original = drafter.logits

        def logits(hidden_states):
            found.append(original(hidden_states))
            return found[-1]

        with patch.object(drafter, "logits", logits):
            steps = check_acceptance(running, head, PROMPT)
    expected = torch.stack([row for rows, _ in steps for row in rows])
    torch.testing.assert_close(torch.cat(found)[: len(expected)], expected, atol=2e-3, rtol=0)


def assert_narrow_greedy(model, prompts, outputs):
    for prompt, output in zip(prompts, outputs, strict=True):
        logprobs = reference_logprobs(model, prompt + output[:-1])[len(prompt) - 1 :]
        assert output == [best_allowed(row) for row in logprobs]


@pytest.mark.parametrize("name", ["EAGLE-3", "Qwen3.5"])
def test_two_ranks_accept_the_drafts_that_the_oracle_has_right(engine, heads, name):
    head = heads(name)
    arguments = head.arguments | WITHOUT_CHECKPOINTS
    with engine(head.model, tensor_parallel_size=2, **arguments) as running:
        check_acceptance(running, head, PROMPT)


@pytest.mark.parametrize(
    ("name", "changes", "arguments"),
    [
        ("DeepSeek V3", {}, {"num_gpu_blocks_override": 17}),
        ("GLM-4.5", {}, {"num_gpu_blocks_override": 17, "async_scheduling": False}),
        ("Qwen3.5", {}, {"num_gpu_blocks_override": 16, "block_size": 16}),
        ("EAGLE-3", WINDOWED, {"num_gpu_blocks_override": 60}),
    ],
)
def test_hits_preemption_and_the_contexts_end_change_no_token(
    engine, tmp_path, name, changes, arguments
):
    head = save_head(tmp_path, name, **changes)
    prompts = random_prompts([3, 14, 1, 22, 9, 5], shared=33)
    with engine(head.model, max_model_len=96, **head.arguments, **arguments) as running:
        outputs = narrow_greedy(running, prompts, 96)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        assert draft_metrics(running)["accepted_tokens"] > 20
        # Later requests go on from the blocks and states that steps with drafts have left.
        follow_ups = [prompt + output[:30] for prompt, output in zip(prompts, outputs, strict=True)]
        check_greedy(running, head.model, follow_ups[::-1], 4)
    assert_narrow_greedy(head.model, prompts, outputs)
    assert {len(a) + len(b) for a, b in zip(prompts, outputs, strict=True)} == {96}


def test_ngrams_draft_for_a_hybrid_too(engine, tmp_path):
    model = save_hybrid(tmp_path, "Granite 4.0-H", mamba_d_state=4)
    ngrams = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    prompts = random_prompts([3, 14, 22], shared=17)
    with engine(model, block_size=16, speculative_config=ngrams | {"prompt_lookup_min": 1}) as ours:
        outputs = narrow_greedy(ours, prompts, 40)
        metrics = draft_metrics(ours)
    assert_narrow_greedy(model, prompts, outputs)
    assert 0 < metrics["accepted_tokens"] < metrics["draft_tokens"]


def sampled(engine, prompts, **sampling):
    from vllm import SamplingParams

    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = [
        SamplingParams(max_tokens=40, ignore_eos=True, seed=seed, logprobs=2, **sampling)
        for seed in range(len(prompts))
    ]
    outputs = [result.outputs[0] for result in engine.llm.generate(inputs, params, use_tqdm=False)]
    logprobs = [x.logprob for output in outputs for row in output.logprobs for x in row.values()]
    return [output.token_ids for output in outputs], logprobs


def test_a_model_that_drafts_for_itself_has_its_drafts_accepted_also_when_it_samples(
    engine, tiny_model
):
    model = tiny_model()
    prompts = random_prompts([3, 30, 1, 22], shared=16)
    settings = [
        {"temperature": 0},
        {"temperature": 1.2},
        {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "frequency_penalty": 1.0},
    ]
    with engine(model) as alone:
        expected = [sampled(alone, prompts, **sampling) for sampling in settings]
    with engine(model, **speculation("draft_model", model)) as drafting:
        for sampling, (tokens, logprobs) in zip(settings, expected, strict=True):
            before = draft_metrics(drafting)
            found = sampled(drafting, prompts, **sampling)
            assert found == (tokens, pytest.approx(logprobs, abs=1e-3))
            metrics = draft_metrics(drafting) - before
            assert metrics["accepted_tokens"] >= 0.98 * metrics["draft_tokens"] > 100


def test_the_engine_stops_drafts_that_do_not_pay(engine, tiny_model):
    """A draft of the model's own costs as much as the token that it saves."""
    model = tiny_model()
    config = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    with engine(model, speculative_config=config) as running:
        check_greedy(running, model, [PROMPT], 60)
        assert 0 < draft_metrics(running)["drafts"] <= 3


def test_distilgpt2_drafts_for_gpt2_with_and_without_a_grammar(engine):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    schema = {"type": "object", "properties": {"name": {"enum": ["Paris", "Rome"]}}}
    schema |= {"required": ["name"], "additionalProperties": False}
    grammars = [None, {"regex": r"( [a-z]{1,8}){9}\."}, {"json": schema}]
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=24,
            structured_outputs=grammar and StructuredOutputsParams(**grammar),
        )
        for grammar in grammars
    ]
    prompts = ["The capital of France is a city that", "He said that", 'As JSON: {"name": "Rome"}']
    arguments = {"skip_tokenizer_init": False, "max_model_len": 64}
    arguments["structured_outputs_config"] = {"backend": "xgrammar", "disable_any_whitespace": True}
    with engine(GPT2, **arguments) as alone:
        expected = alone.llm.generate(prompts, params, use_tqdm=False)
    with engine(GPT2, **arguments, **speculation("draft_model", DISTILGPT2)) as drafting:
        found = drafting.llm.generate(prompts, params, use_tqdm=False)
        metrics = draft_metrics(drafting)
    tokens = [list(result.outputs[0].token_ids) for result in found]
    assert tokens == [list(result.outputs[0].token_ids) for result in expected]
    assert_greedy(GPT2, [found[0].prompt_token_ids], tokens[:1], 24)
    assert json.loads(found[2].outputs[0].text)["name"] in ("Paris", "Rome")
    assert metrics["accepted_tokens"] > metrics["draft_tokens"] / 5


def tokens_computed(engine, prompt):
    before = counters(engine)["tokens"]
    narrow_greedy(engine, [prompt], 1)
    return counters(engine)["tokens"] - before


@pytest.mark.parametrize("name", ["EAGLE-3", "Qwen3.5"])
def test_the_pool_holds_a_heads_keys_apart_from_the_plain_models(engine, heads, tmp_path, name):
    head = heads(name)
    [prompt] = random_prompts([65])
    arguments = pool(f"file://{tmp_path}?layerwise={name == 'EAGLE-3'}") | {"block_size": 32}
    with engine(head.model, **arguments, **head.arguments) as first:
        assert tokens_computed(first, prompt) == 65
    with engine(head.model, **arguments, **head.arguments) as second:
        assert tokens_computed(second, prompt) == 1
        check_acceptance(second, head, prompt, count=20)
    with engine(head.model, **arguments) as without_head:
        assert tokens_computed(without_head, prompt) == 65


def test_a_draft_model_computes_what_the_pool_has_given_the_model(engine, tiny_model, tmp_path):
    model = tiny_model()
    arguments = pool(f"file://{tmp_path}")
    with engine(model, **arguments) as without_drafts:
        assert tokens_computed(without_drafts, PROMPT[:25]) == 25
    with engine(model, **arguments, **speculation("draft_model", model)) as drafting:
        assert tokens_computed(drafting, PROMPT[:25]) == 1
        check_greedy(drafting, model, [PROMPT[:25]], 21)
        metrics = draft_metrics(drafting)
    assert metrics["accepted_tokens"] == metrics["draft_tokens"] == 15


def accepted_share(engine, prompt=PROMPT):
    narrow_greedy(engine, [prompt], 40)
    metrics = draft_metrics(engine)
    return metrics["accepted_tokens"] / metrics["draft_tokens"]


@pytest.mark.parametrize("method", ["fp8", None], ids=["stored", "at load"])
def test_an_mtp_head_is_in_fp8_with_its_model(engine, heads, tmp_path, method):
    head = heads("DeepSeek V3")
    form = Format(
        method, "block" if method else "channel", ignore=("model.layers.2.eh_proj",)
    )  # as it is published
    checkpoint = Checkpoint(tmp_path, form, plain=head.model, keeps_blocks=True)
    with engine(checkpoint.folder, **checkpoint.arguments, **head.arguments) as running:
        checkpoint.check(running, [PROMPT], count=8)
        weights = dict(worker_of(running).drafter.module.named_parameters())
        assert weights["model.layers.2.mtp_block.self_attn.o_proj.weight"].dtype == FP8
        assert accepted_share(running) > 0


def test_a_head_drafts_beside_images(engine, tmp_path):
    model = Path(save_image_model(tmp_path / "images", "Qwen3.5"))
    text = json.loads((model / "config.json").read_text())["text_config"]
    sizes = {name: text[name] for name in ("intermediate_size", "head_dim", "num_key_value_heads")}
    with_head = load_file(Path(save_head(tmp_path, "Qwen3.5", **sizes).model, "model.safetensors"))
    tensors = load_file(model / "model.safetensors")
    tensors |= {name: tensor for name, tensor in with_head.items() if name.startswith("mtp.")}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with engine(str(model), skip_tokenizer_init=False, **speculation("mtp")) as running:
        check_images(running.llm, str(model), mixed_prompts("Qwen3.5"), count=8)
        assert draft_metrics(running)["drafts"] > 0


def test_a_head_drafts_beside_adapters_and_with_an_fp8_cache(engine, heads, tmp_path):
    head = heads("EAGLE-3")
    adapter = save_adapter(tmp_path, head.model, seed=0, scale=0.5)
    with engine(head.model, enable_lora=True, max_lora_rank=8, **head.arguments) as running:
        check_mixed_batch(running, head.model, [adapter], random_prompts([20, 3]), 8)
        check_acceptance(running, head, PROMPT)
    with engine(head.model, kv_cache_dtype="fp8") as alone:
        expected = narrow_greedy(alone, [PROMPT], 20)
    with engine(head.model, kv_cache_dtype="fp8", **head.arguments) as running:
        assert narrow_greedy(running, [PROMPT], 20) == expected


def changed(head, folder, drop="", **fields):
    """Give the arguments for a copy of the head's checkpoint."""
    config = head.arguments["speculative_config"]
    source = Path(config.get("model", head.model))
    tensors = load_file(source / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not (drop and drop in name)}
    copy = save_as(source, folder / "changed", kept, fields)
    if "model" not in config:
        return copy, head.arguments
    return head.model, {"speculative_config": config | {"model": copy}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("EAGLE-3", {"drop": "hidden_norm"}, r"eagle3 head of .* lacks .*hidden_norm"),
        ("EAGLE-3", {"drop": "d2t"}, "lacks draft_id_to_target_id"),
        ("EAGLE-3", {"drop": "lm_head"}, "lacks lm_head"),
        ("EAGLE-3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, r"layers \[1, 2, 9\], but"),
        ("EAGLE", {"vocab_size": 300}, "vocabulary of 300 tokens, but .* has 256"),
        ("EAGLE", {"num_hidden_layers": 2}, "an EAGLE head of several layers"),
        ("GLM-4.5", {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers of .* is 0"),
        ("Qwen3.5", {"drop": "mtp."}, r"mtp head of .* lacks model\.fc"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(
    engine, heads, tmp_path, name, changes, message
):
    model, arguments = changed(heads(name), tmp_path, **changes)
    with pytest.raises(ValueError, match=message), engine(model, **arguments):
        pass


def test_what_speculation_lacks_is_refused_by_name(tiny_model, heads, tmp_path):
    from vllm import EngineArgs

    model = tiny_model()
    hybrid = heads("Qwen3-Next").model
    granite = save_hybrid(tmp_path, "Granite 4.0-H")
    itself = speculation("draft_model", model)
    refused = {
        "speculation by medusa. Use ngram": (model, speculation("medusa", model)),
        "by mtp with LlamaForCausalLM": (model, speculation("mtp")),
        "with pipeline parallelism": (model, itself | {"pipeline_parallel_size": 2}),
        "parallel_drafting": (model, speculation("draft_model", model, parallel_drafting=True)),
        "takes it for a head": (model, speculation("draft_model", heads("GLM-4.5").model)),
        "a draft model with recurrent layers": (model, speculation("draft_model", granite)),
        "beside a hybrid model's prefix caching": (hybrid, itself),
        "holds 64 tokens, but --max-model-len is 256": (
            model,
            speculation("draft_model", tiny_model(max_position_embeddings=64)),
        ),
    }
    for message, (target, arguments) in refused.items():
        with pytest.raises(ValueError, match=message):
            EngineArgs(target, skip_tokenizer_init=True, **arguments).create_engine_config()


def test_no_draft_stands_that_the_grammar_has_not_seen(engine, tiny_model):
    """The scheduler hears of no drafts here, as for a request that has left out a step."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    model = tiny_model(vocab_size=50257)
    # Only the grammar keeps this model from saying " the" over and over.
    grammar = StructuredOutputsParams(regex="( the[0-9]){6}")
    params = SamplingParams(temperature=0, structured_outputs=grammar, logit_bias={262: 100})
    arguments = {"tokenizer": GPT2, "skip_tokenizer_init": False}
    with (
        engine(model, **arguments, **speculation("draft_model", model)) as running,
        patch.object(worker_of(running).runner.head, "take_drafts", dict),
    ):
        [result] = running.llm.generate("Once", params, use_tqdm=False)
    assert re.fullmatch(grammar.regex, result.outputs[0].text)
