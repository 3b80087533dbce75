"""Prompts with images, against transformers."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from hpu_attn.config.errors import InputError
from hpu_attn.engine.sampling import FAILURES, LOGITS_NOT_FINITE
from hpu_attn.vllm_plugin.versions import since
from tests.adapters import save_adapter
from tests.engines import GRAPHS_ON_DEMAND, vllm_metric
from tests.fp8_oracle import CT, Checkpoint, Format
from tests.images import (
    IMAGE_MODELS,
    assert_matches,
    check_images,
    greedy_params,
    mixed_prompts,
    picture,
    prompt_with,
    save_image_model,
    save_processor,
)
from tests.models import reference_model

# Padded to buckets and on the portable kernel, but without the time that tracing takes.
BUCKETS = GRAPHS_ON_DEMAND | {"HPU_ATTN_GRAPHS": "false", "VLLM_ENABLE_BUCKETING": "true"}


def limits(family, **changes):
    """An image of Gemma 4 has up to 70 tokens, which one step has to hold."""
    arguments = {"skip_tokenizer_init": False, "max_model_len": 256}
    if "Gemma 4" in family:
        arguments["num_gpu_blocks_override"] = 256
    if family == "Gemma 4":
        arguments["max_num_batched_tokens"] = 80
    if "Qwen3.5" in family and not since("0.30"):
        arguments["enable_prefix_caching"] = False
    return arguments | changes


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = save_image_model(tmp_path_factory.mktemp("images"), family)
        return folders[family]

    return folder


def runner_of(running):
    return running.llm.llm_engine.model_executor.driver_worker.worker.runner


@contextmanager
def noting_chunks(running):
    """Gives a set that gains "starts" or "ends" when a chunk does so within an image."""
    images = runner_of(running).images
    prepare = images.prepare
    within = set()

    def note(scheduled, is_steady):
        step = scheduled.step
        edges = zip(scheduled.requests, step.num_computed_tokens, step.seq_lens, strict=True)
        for request, start, stop in edges:
            for image in request.images:
                for name, edge in (("starts", start), ("ends", stop)):
                    if {edge - 1, edge} <= set(image.positions):
                        within.add(name)
        prepare(scheduled, is_steady)

    with patch.object(images, "prepare", note):
        yield within


@pytest.mark.parametrize("family", IMAGE_MODELS)
def test_images_and_text_in_shared_steps_match_transformers(engine, image_model, family):
    model = image_model(family)
    with engine(model, **limits(family)) as running, noting_chunks(running) as within:
        check_images(running.llm, model, mixed_prompts(family))
    # Where an image's tokens see each other, the scheduler keeps them in one chunk.
    assert ("ends" in within) == (family not in ("Gemma 3", "Gemma 4"))


@pytest.mark.parametrize("family", ["Gemma 3", "Gemma 4", "Qwen3-VL"])
def test_buckets_and_the_portable_kernel_match_transformers(engine, image_model, family):
    model = image_model(family)
    with engine(model, BUCKETS, **limits(family)) as running:
        assert runner_of(running).buckets
        check_images(running.llm, model, mixed_prompts(family))


@pytest.mark.parametrize(("family", "blocks"), [("Gemma 3", 26), ("Qwen3-VL", 17), ("Qwen3.5", 13)])
def test_preempted_requests_and_hits_within_an_image_match_transformers(
    engine, image_model, family, blocks
):
    model = image_model(family)
    shared = picture(48, 32)
    prompts = [prompt_with(family, 13, shared, 9, picture(32, 24, seed), 2) for seed in range(1, 5)]
    arguments = limits(family, max_model_len=96, num_gpu_blocks_override=blocks)
    if family == "Qwen3.5" and not since("0.30"):
        with (
            pytest.raises(InputError, match="can hang on a prompt with two images"),
            engine(model, **arguments | {"enable_prefix_caching": True}),
        ):
            pass
        return
    with engine(model, **arguments) as running, noting_chunks(running) as within:
        for _ in range(2):
            check_images(running.llm, model, prompts, count=24, prompt_logprobs=False)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert vllm_metric(running, "vllm:prefix_cache_hits") > 0
        # This prompt's last full block ends within its image, whatever the others left cached.
        ends_with_image = prompt_with(family, 10, shared)
        for _ in range(2):
            check_images(running.llm, model, [ends_with_image], prompt_logprobs=False)
    assert "starts" in within


def test_a_request_that_hit_its_image_can_compute_it_after_a_preemption(engine, image_model):
    """vLLM would have sent it to the worker without the pixels."""
    model = image_model("Qwen2.5-VL")
    prompt = prompt_with("Qwen2.5-VL", 3, picture(32, 32), 20)
    with engine(model, **limits("Qwen2.5-VL", async_scheduling=False)) as running:
        check_images(running.llm, model, [prompt], prompt_logprobs=False)
        core = running.llm.llm_engine
        core.reset_encoder_cache()
        core.add_request("again", prompt, greedy_params(4))
        [first] = core.step()
        assert first.num_cached_tokens > 3 + 16
        assert core.reset_prefix_cache(reset_running_requests=True)
        while core.has_unfinished_requests():
            results = core.step()
        assert_matches(model, prompt, results[0])


def test_drafts_after_an_image_take_its_rotary_positions(engine, image_model):
    model = image_model("Qwen2.5-VL")
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    arguments = limits("Qwen2.5-VL", speculative_config=speculation | {"prompt_lookup_max": 2})
    with engine(model, **arguments) as running:
        check_images(running.llm, model, mixed_prompts("Qwen2.5-VL"), 24, prompt_logprobs=False)
        assert vllm_metric(running, "vllm:spec_decode_num_draft_tokens") > 0


def test_a_steady_decode_sends_nothing_for_its_images(engine, image_model):
    model = image_model("Qwen3-VL")
    with engine(model, BUCKETS, **limits("Qwen3-VL")) as running:
        on_device = runner_of(running).images._on_device
        with patch.object(on_device, "load", wraps=on_device.load) as load:
            check_images(running.llm, model, [prompt_with("Qwen3-VL", 3, picture(32, 32), 3)], 20)
    assert load.call_count == 2  # for the prompt, and for the first decode


def test_a_prompt_may_end_with_a_chunk_of_one_image_token(engine, image_model):
    """That chunk runs as a decode, and the steady one after it must not take the image again."""
    model = image_model("Qwen3-VL")
    prompt = prompt_with("Qwen3-VL", 16, picture(32, 32))
    prompt["prompt"] = prompt["prompt"].removesuffix("<|vision_end|>")
    with engine(model, BUCKETS, **limits("Qwen3-VL")) as running:
        [result] = check_images(running.llm, model, [prompt], prompt_logprobs=False)
    assert len(result.prompt_token_ids) == 32 + 1


def test_an_image_and_its_crop_in_one_step_match_transformers(engine, image_model):
    """There is one crop, since the tiny tokenizer would drop the space between two."""
    model = image_model("Gemma 3")
    cropping = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    cropping |= {"pan_and_scan_max_num_crops": 1, "pan_and_scan_min_ratio_to_activate": 1.0}
    prompt = prompt_with("Gemma 3", picture(64, 24), 3) | {"mm_processor_kwargs": cropping}
    arguments = limits("Gemma 3", mm_processor_kwargs=cropping, max_num_batched_tokens=64)
    with engine(model, **arguments) as running:
        [result] = check_images(running.llm, model, [prompt])
    assert result.prompt_token_ids.count(reference_model(model).config.image_token_id) == 2 * 16


@pytest.mark.parametrize("flags", [{}, BUCKETS], ids=["exact", "buckets"])
@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3-VL"])
def test_an_image_whose_embeddings_are_nan_fails_only_its_request(
    engine, image_model, family, flags
):
    model = image_model(family)
    spoiled = prompt_with(family, 2, picture(16, 16, seed=9), 2)
    sound = [prompt_with(family, 3), *mixed_prompts(family)]
    with engine(model, flags, **limits(family)) as running:
        tower = runner_of(running).images.encoder._tower
        pieces = tower.pieces
        factors = iter([torch.nan])  # The first image that is encoded is the spoiled one.

        def spoil(fields):
            return pieces(fields | {"pixel_values": fields["pixel_values"] * next(factors, 1)})

        with patch.object(tower, "pieces", spoil):
            failed, *results = running.llm.generate([spoiled, *sound], greedy_params(4))
        assert failed.outputs[0].stop_reason == FAILURES[LOGITS_NOT_FINITE]
        for prompt, result in zip(sound, results, strict=True):
            assert_matches(model, prompt, result)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("Qwen3-VL", {"tensor_parallel_size": 2}),
        ("Qwen3-VL", {"pipeline_parallel_size": 2}),
        ("Gemma 3", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_two_ranks_match_transformers(engine, image_model, family, ranks):
    model = image_model(family)
    with engine(model, **limits(family, **ranks)) as running:
        check_images(running.llm, model, mixed_prompts(family))


def test_a_tower_that_is_stored_in_fp8_is_widened(engine, image_model, tmp_path):
    family = "Qwen2.5-VL"
    checkpoint = Checkpoint(tmp_path, Format(CT, inputs=None), plain=image_model(family))
    served = str(tmp_path / "served")
    for folder in (checkpoint.folder, served):
        save_processor(folder, family)
    with engine(checkpoint.folder, **limits(family)) as running:
        check_images(running.llm, served, mixed_prompts(family))


def test_an_adapter_changes_the_text_model_of_a_prompt_with_images(engine, image_model, tmp_path):
    model = image_model("Qwen3-VL")
    adapter = save_adapter(tmp_path, model, seed=0)
    save_processor(adapter.merged, "Qwen3-VL")
    with engine(model, **limits("Qwen3-VL", enable_lora=True, max_lora_rank=8)) as running:
        prompts = mixed_prompts("Qwen3-VL")
        check_images(running.llm, adapter.merged, prompts, lora_request=adapter.named("a", 1))


@pytest.mark.parametrize("limit", ["max_num_batched_tokens", "long_prefill_token_threshold"])
def test_a_step_must_hold_tokens_that_see_each_other(engine, image_model, limit):
    flag = limit.replace("_", "-")
    with (
        pytest.raises(InputError, match=f"{flag} is 15, but the 16 tokens of an image"),
        engine(image_model("Gemma 3"), **limits("Gemma 3", **{limit: 15})),
    ):
        pass


def test_a_missing_extra_is_named_and_the_text_needs_none(image_model):
    from vllm import EngineArgs

    from hpu_attn.vllm_plugin.versions import multimodal
    from hpu_attn.vllm_plugin.versions.models import inspect_class

    inspect_class.cache_clear()
    model = image_model("SmolVLM")
    with patch.object(multimodal, "find_spec", lambda name: None):
        with pytest.raises(InputError, match=r"torchvision and num2words.*hpu-attn\[images\]"):
            EngineArgs(model).create_engine_config()
        config = EngineArgs(model, language_model_only=True).create_engine_config()
    assert not config.model_config.is_multimodal_model
