"""Embeddings and scores from an offline engine, beside transformers'."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

from hpu_attn.vllm_plugin.translation.pooling import ENCODERS, TYPES_KEY
from tests.engines import GRAPHS, GRAPHS_ON_DEMAND, counters, vllm_metric
from tests.models import VOCABULARY, random_prompts
from tests.pool.pooled import pool
from tests.pooling import (
    PAD,
    POSITIONS,
    assert_close,
    check_embeddings,
    check_image_embeddings,
    check_isolation,
    check_logits,
    check_pairs,
    pooled,
    reference_embedding,
    reference_logits,
    save_pooling_model,
)

WHOLE = {"max_model_len": None, "max_num_batched_tokens": 96, "num_gpu_blocks_override": None}
MIXED = random_prompts([1, 9, 30, 2, POSITIONS, 17, 17])
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture(scope="module")
def engine(engine):
    """vLLM needs a tokenizer for any model that can score."""
    return partial(engine, skip_tokenizer_init=False)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    folders = {}

    def folder(architecture, **changes):
        key = repr((architecture, changes))
        if key not in folders:
            home = tmp_path_factory.mktemp(architecture)
            folders[key] = save_pooling_model(home, architecture, **changes)
        return folders[key]

    return folder


def pooling_by(method):
    from vllm.config import PoolerConfig

    return {"runner": "pooling", "pooler_config": PoolerConfig(pooling_type=method)}


@pytest.mark.parametrize("architecture", sorted(ENCODERS))
def test_each_encoder_gives_the_numbers_of_transformers(engine, model_of, architecture):
    model = model_of(architecture)
    prompts = [*MIXED, [PAD, 7, PAD, PAD, 9, 11]]  # RoBERTa's positions pass over a pad token.
    with engine(model, **WHOLE) as running:
        assert running.llm.model_config.max_model_len == POSITIONS
        if architecture.endswith("Classification"):
            check_logits(running, model, prompts)
        else:
            check_embeddings(running, model, prompts, "CLS")


@pytest.mark.parametrize("form", ["Model", "ForCausalLM", "ForSequenceClassification"])
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_each_decoder_gives_the_numbers_of_transformers(engine, model_of, family, form):
    model = model_of(family + form)
    with engine(model, runner="pooling") as running:
        if form.endswith("Classification"):
            check_logits(running, model, MIXED)
        else:
            check_embeddings(running, model, MIXED, "LAST")


@pytest.mark.parametrize("is_tied", [False, True])
def test_qwen3_embedding_needs_no_flag_and_no_lm_head_as_it_is_published(engine, tmp_path, is_tied):
    """Its config names the class that generates, and its tensors are those of the bare model."""
    model = save_pooling_model(tmp_path, "Qwen3Model", tie_word_embeddings=is_tied)
    expected = torch.stack([reference_embedding(model, prompt, "LAST") for prompt in MIXED])
    config = Path(model, "config.json")
    config.write_text(config.read_text().replace("Qwen3Model", "Qwen3ForCausalLM"))
    save_modules(model, "Normalize", {"pooling_mode_lasttoken": True, "include_prompt": True})
    with engine(model) as running:
        assert_close(pooled(running, MIXED), normalize(expected))


def save_modules(model, last_module, pooling_settings):
    """Add the files of Sentence Transformers."""
    kinds = ["Transformer", "Pooling", last_module]
    modules = [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    Path(model, "modules.json").write_text(json.dumps(modules))
    Path(model, "Pooling").mkdir()
    Path(model, "Pooling", "config.json").write_text(json.dumps(pooling_settings))


@pytest.mark.parametrize("flags", [{}, GRAPHS], ids=["exact", "graphs"])
@pytest.mark.parametrize(
    ("architecture", "method"),
    [("BertModel", "MEAN"), ("RobertaModel", "CLS"), ("Qwen3Model", "MEAN")],
)
def test_inputs_share_one_pass_and_a_nan_stays_in_its_own(
    engine, model_of, architecture, method, flags
):
    model = model_of(architecture, poisoned=True)
    prompts = random_prompts([20, 1, 33, 6])
    options = WHOLE | pooling_by(method) | {"max_model_len": POSITIONS}
    with engine(model, flags, **options) as running:
        check_embeddings(running, model, prompts, method)
        assert counters(running)["forward_passes"] == 1
        assert counters(running)["tokens"] == 60
        check_isolation(running, model, prompts, method)
        check_embeddings(running, model, MIXED, method)


@pytest.mark.parametrize(
    ("flags", "overlaps"), [({}, False), (GRAPHS, True)], ids=["exact", "graphs, async"]
)
def test_chunks_hits_and_preemption_leave_the_last_tokens_embedding_right(
    engine, model_of, flags, overlaps
):
    model = model_of("Qwen3Model")
    # The cache holds one of the long prompts, and they advance side by side.
    options = {"num_gpu_blocks_override": 18, "long_prefill_token_threshold": 16}
    options |= {"scheduler_reserve_full_isl": False, "async_scheduling": overlaps}
    with engine(model, flags, **options) as running:
        check_embeddings(running, model, random_prompts([128, 97, 1]), "LAST")
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        before = counters(running)["tokens"]
        for prompt in random_prompts([1, 1, 8], shared=40, seed=1):
            check_embeddings(running, model, [prompt], "LAST")
        assert counters(running)["tokens"] - before == 41 + 1 + 8


@pytest.mark.parametrize("flags", [{}, GRAPHS_ON_DEMAND], ids=["exact", "graphs"])
def test_qwen3_vl_embeds_images_beside_texts(engine, tmp_path, flags):
    pytest.importorskip("torchvision")
    from tests.images import picture, prompt_with, save_image_model

    model = save_image_model(tmp_path, "Qwen3-VL")
    prompts = [
        prompt_with("Qwen3-VL", 20, picture(40, 32), 3, picture(16, 24, seed=1), 1),
        prompt_with("Qwen3-VL", 5),
        prompt_with("Qwen3-VL", 20, picture(40, 32, seed=2), 3),
    ]
    with engine(model, flags, runner="pooling") as running:
        check_image_embeddings(running, model, prompts)


def test_the_text_model_of_qwen3_vl_embeds_without_its_tower(engine, tmp_path):
    pytest.importorskip("torchvision")
    from tests.images import save_image_model

    model = save_image_model(tmp_path, "Qwen3-VL")
    with engine(model, runner="pooling", language_model_only=True) as running:
        check_embeddings(running, model, [[*range(100, 140)], [200]], "LAST")


def test_a_second_engine_embeds_from_the_kv_pool(engine, model_of, tmp_path):
    model = model_of("Qwen3Model")
    for computed in (43 + 32, 3 + 1):
        with engine(model, **pool(f"file://{tmp_path}")) as running:
            check_embeddings(running, model, random_prompts([43, 32]), "LAST")
            assert counters(running)["tokens"] == computed


def test_each_input_of_a_step_has_its_own_dimensions_and_normalisation(engine, model_of):
    from vllm import PoolingParams

    model = model_of("Qwen3Model")
    [prompt] = random_prompts([7])
    whole = reference_embedding(model, prompt, "LAST")
    cases = [
        (PoolingParams(), normalize(whole, dim=0)),
        (PoolingParams(dimensions=5), normalize(whole[:5], dim=0)),
        (PoolingParams(dimensions=9, use_activation=False), whole[:9]),
    ]
    with engine(model, hf_overrides={"is_matryoshka": True}) as running:
        inputs = [{"prompt_token_ids": prompt}] * len(cases)
        params = [params for params, _ in cases]
        outputs = running.llm.embed(inputs, pooling_params=params, use_tqdm=False)
    for output, (_, expected) in zip(outputs, cases, strict=True):
        assert_close(output.outputs.embedding, expected)


def test_a_cross_encoder_reads_token_types_and_calibrates_its_score(engine, model_of):
    from vllm.config import PoolerConfig

    model = model_of("BertForSequenceClassification", num_labels=1)
    calibration = PoolerConfig(logit_mean=0.5, logit_sigma=2)
    with engine(model, pooler_config=calibration, **WHOLE) as running:
        check_pairs(running, model, lambda logits: ((logits - 0.5) / 2).sigmoid())
        # Padding after the second text has type 0 again.
        types = {"extra_kwargs": {TYPES_KEY: (1, 3)}, "use_activation": False}
        [ours] = pooled(running, [[8, 9, 10, PAD]], "classify", **types)
    assert_close(ours, (reference_logits(model, [8, 9, 10, PAD], [0, 1, 1, 0]) - 0.5) / 2)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_original_qwen3_reranker_scores_yes_against_no(engine, model_of, is_tied):
    model = model_of("Qwen3ForCausalLM", tie_word_embeddings=is_tied)
    template = "w20 {{ messages[0].content }} w21 {{ messages[1].content }}"
    with engine(model, hf_overrides=RERANKER) as running:
        documents = ["w10", "w11 w12 " * 30]
        outputs = running.llm.score("w8 w9", documents, chat_template=template, use_tqdm=False)
    assert outputs[0].prompt_token_ids == [3, 20, 8, 9, 21, 10, 4]
    for output in outputs:
        no_and_yes = reference_logits(model, output.prompt_token_ids)[-1, 5:7]
        assert_close(output.outputs.score, no_and_yes.softmax(0)[1])


def test_an_answer_token_that_the_tokenizer_lacks_is_refused(engine, model_of):
    overrides = RERANKER | {"classifier_from_token": ["no", "ja"]}
    model = model_of("Qwen3ForCausalLM", tie_word_embeddings=True)
    with (
        pytest.raises(ValueError, match="'ja' in classifier_from_token is not one of its tokens"),
        engine(model, hf_overrides=overrides),
    ):
        pass


def test_a_bad_input_is_refused_and_the_engine_goes_on(engine, model_of):
    from vllm.exceptions import VLLMValidationError

    model = model_of("RobertaModel")
    cases = [
        ([], {}, "empty|at least one"),
        ([5] * (POSITIONS + 1), {}, "64"),
        ([5, VOCABULARY], {}, "256 .*vocabulary"),
        ([-1], {}, "-1 .*vocabulary"),
        ([5, 6], {"extra_kwargs": {TYPES_KEY: 1}}, "type_vocab_size=1"),
        ([5, 6], {"extra_kwargs": {TYPES_KEY: -1}}, "from 0 to 2"),
        ([5, 6], {"extra_kwargs": {TYPES_KEY: [0, 1]}}, "type_vocab_size=1"),
        ([5, 6], {"extra_kwargs": {TYPES_KEY: [1, 3]}}, "from 0 to 2"),
        ([5, 6], {"extra_kwargs": {TYPES_KEY: [0, 1, 1]}}, "from 0 to 2"),
        ([5, 6], {"extra_kwargs": {"colour": 1}}, "colour in extra_kwargs"),
        ([5, 6], {"dimensions": 8}, "(?i)matryoshka"),
        ([5, 6], {"task": "token_embed"}, "token_embed"),
    ]
    with engine(model, **WHOLE) as running:
        for prompt, params, message in cases:
            with pytest.raises((ValueError, VLLMValidationError), match=message):
                pooled(running, [[7, 8], prompt], **params)
        with pytest.raises(ValueError, match="would drop this prompt's token_type_ids"):
            running.llm.embed({"prompt_token_ids": [5, 6], "token_type_ids": [0, 1]})
        check_embeddings(running, model, MIXED, "CLS")


def configure(model, **arguments):
    from vllm import EngineArgs
    from vllm.config import PoolerConfig

    pooler = PoolerConfig(**arguments.pop("pooler", {}))
    arguments |= {"runner": "pooling", "pooler_config": pooler, "skip_tokenizer_init": True}
    return EngineArgs(model, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("architecture", "arguments", "message"),
    [
        ("BertForTokenClassification", {}, "BertForTokenClassification as a pooling model"),
        ("GraniteForCausalLM", {}, "GraniteForCausalLM as a pooling model"),
        ("BertModel", {"pooler": {"task": "token_embed"}}, "the task token_embed"),
        ("BertModel", {"pooler": {"pooling_type": "ALL"}}, "ALL pooling"),
        ("BertModel", {"enable_chunked_prefill": True}, "chunked-prefill with an encoder"),
        ("BertModel", {"enable_prefix_caching": True}, "prefix-caching with an encoder"),
        ("BertModel", {"hf_overrides": {"is_decoder": True}}, "is_decoder"),
        ("BertModel", {"quantization": "fp8"}, "a quantized encoder"),
        ("BertModel", {"model_impl": "transformers"}, "transformers' code"),
        ("RobertaModel", {"max_model_len": POSITIONS + 1}, "inputs of up to 64 tokens"),
        ("Qwen3Model", {"enable_lora": True}, "LoRA with a pooling model"),
        ("Qwen3Model", {"pipeline_parallel_size": 2}, "pipeline parallelism with a pooling"),
        ("Qwen3Model", {"hf_overrides": {"is_causal": False}}, "not causal"),
        ("Qwen3Model", {"hf_overrides": {"attention_bias": True}}, "attention_bias=True"),
        (
            "Qwen3Model",
            {"pooler": {"pooling_type": "MEAN"}, "enable_prefix_caching": True},
            "prefix-caching with MEAN pooling",
        ),
    ],
)
def test_what_is_not_served_is_refused_by_name(model_of, architecture, arguments, message):
    with pytest.raises(ValueError, match=message):
        configure(model_of(architecture), **arguments)


@pytest.mark.parametrize(
    ("last_module", "settings", "message"),
    [
        ("Dense", {"pooling_mode_cls_token": True}, "the Dense module"),
        ("Normalize", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("Normalize", {"pooling_mode": "mean_sqrt_len_tokens"}, "mean_sqrt_len_tokens"),
        ("Normalize", {"pooling_mode": ["cls", "mean"]}, "'cls', 'mean'"),
    ],
)
def test_a_module_of_sentence_transformers_that_vllm_would_get_wrong_is_refused(
    tmp_path, last_module, settings, message
):
    model = save_pooling_model(tmp_path, "BertModel")
    save_modules(model, last_module, settings)
    with pytest.raises(ValueError, match=message):
        configure(model)


@pytest.mark.parametrize(
    ("arguments", "tokens"),
    [
        ({"runner": "pooling"}, 2048),
        ({"runner": "pooling", "max_num_batched_tokens": 4096}, 4096),
        ({"runner": "generate"}, 8192),
    ],
)
def test_the_cpu_gives_an_offline_pooling_model_the_servers_steps(model_of, arguments, tokens):
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    engine = EngineArgs(model_of("Qwen3ForCausalLM"), skip_tokenizer_init=True, **arguments)
    config = engine.create_engine_config(UsageContext.LLM_CLASS)
    assert config.scheduler_config.max_num_batched_tokens == tokens


def test_the_cpu_runs_a_pooling_model_in_float32_unless_float16_is_asked_for(model_of):
    model = model_of("BertModel")
    assert configure(model).model_config.dtype == torch.float32
    assert configure(model, dtype="float16").model_config.dtype == torch.float16
