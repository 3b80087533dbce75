"""Multimodal checkpoints with --language-model-only, against transformers' whole model."""

import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions import since
from tests.engines import check_greedy, check_prompt_logprobs, vllm_metric
from tests.models import random_prompts
from tests.multimodal import (
    CHECKPOINTS,
    MINISTRAL_ROPE,
    add_mistrals_format,
    rewrite_config,
    save_multimodal_model,
)

PROMPTS = random_prompts([1, 9, 50, 23, 14, 30], shared=17)


def check_text(engine, model, flags=(), **arguments):
    """Gives the engine's ModelConfig, and its ranks' reports."""
    arguments = {"language_model_only": True, "num_gpu_blocks_override": 26} | arguments
    with engine(model, flags, max_model_len=96, **arguments) as running:
        check_greedy(running, model, PROMPTS, 20)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        check_prompt_logprobs(running, model, PROMPTS[2])
        return running.llm.model_config, running.reports()


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_text_matches_transformers(engine, tmp_path, family):
    check_text(engine, save_multimodal_model(tmp_path, family))


@pytest.mark.parametrize("limit", [0, {"count": 0}])
def test_a_limit_of_0_images_chooses_the_text_model(engine, tmp_path, limit):
    model = save_multimodal_model(tmp_path, "Qwen3-VL")
    with engine(model, limit_mm_per_prompt={"image": limit}) as running:
        assert not running.llm.model_config.is_multimodal_model
        check_greedy(running, model, PROMPTS[:2])


def test_two_ranks_fuse_their_all_reduces_as_for_a_text_model(engine, tmp_path):
    model = save_multimodal_model(tmp_path, "Qwen3-VL")
    _, reports = check_text(engine, model, tensor_parallel_size=2)
    assert [report["fused_all_reduces"] for report in reports] == [4, 4]


def test_a_flat_configuration_with_the_older_names_of_mrope_is_served(engine, tmp_path):
    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    model = save_multimodal_model(tmp_path, "Qwen2.5-VL")
    rewrite_config(model, flatten)
    check_text(engine, model)


def test_an_lm_head_in_the_checkpoint_is_used_though_the_configuration_ties_it(engine, tmp_path):
    model = save_multimodal_model(tmp_path, "Mistral 3", save_original_format=False)
    rewrite_config(model, lambda config: config | {"tie_word_embeddings": True})
    check_text(engine, model)


def test_mistrals_own_format_is_served(engine, tmp_path):
    model = save_multimodal_model(tmp_path, "Mistral 3")
    add_mistrals_format(model)
    config, _ = check_text(engine, model)
    assert config.architecture == "PixtralForConditionalGeneration"


def test_ministral_alone_gets_its_scales_too(engine, tiny_model):
    rope = MINISTRAL_ROPE | {"mscale": 2.0}
    check_text(engine, tiny_model("ministral3", head_dim=16, rope_parameters=rope))


def test_an_image_is_a_mistake_of_the_client_and_the_engine_goes_on(engine, tmp_path):
    from PIL import Image
    from vllm import SamplingParams
    from vllm.inputs import mm_input
    from vllm.multimodal.inputs import PlaceholderRange

    if since("0.35"):
        from vllm.renderers.chat_utils.chat_message import parse_chat_messages
    else:
        from vllm.entrypoints.chat_utils import parse_chat_messages
    if since("0.30"):
        from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
    else:
        from vllm.entrypoints.serve.utils.error_response import create_error_response

    model, image = save_multimodal_model(tmp_path, "Gemma 3"), Image.new("RGB", (28, 28))
    chat = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}]
    raw = {"prompt_token_ids": [3, 4], "multi_modal_data": {"image": image}}
    places = {"image": [PlaceholderRange(offset=0, length=1)]}
    processed = mm_input([3, 4], {"image": [None]}, {"image": ["a hash"]}, places)
    with engine(model, language_model_only=True) as running:
        for send in (
            lambda: parse_chat_messages(chat, running.llm.model_config, "openai"),
            lambda: running.llm.generate(raw),
            lambda: running.llm.llm_engine.add_request("id", processed, SamplingParams()),
        ):
            with pytest.raises(InputError, match="text only") as refusal:
                send()
            assert create_error_response(refusal.value).error.code == 400
        check_greedy(running, model, PROMPTS[:1], 2)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("mistral", {"model_impl": "transformers"}, "multimodal.*Use --model-impl vllm"),
        ("mixtral", {}, "Mistral3For.*has experts"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, text, arguments, message):
    from transformers import Mistral3Config
    from vllm import EngineArgs

    names = ["Mistral3ForConditionalGeneration"]
    Mistral3Config(architectures=names, text_config={"model_type": text}).save_pretrained(tmp_path)
    arguments = {"language_model_only": True, "skip_tokenizer_init": True} | arguments
    with pytest.raises(InputError, match=message):
        EngineArgs(str(tmp_path), **arguments).create_engine_config()
