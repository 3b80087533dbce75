"""The prefix cache and the KV pool know an image by its content and its processor's settings."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags

from hpu_attn.config.errors import InputError
from tests.engines import counters
from tests.image_hosts import data_url, image_host, saved
from tests.images import check_images, picture, prompt_with, save_image_model
from tests.pool.pooled import pool

FAMILY = "Qwen2.5-VL"
ENGINE = {"skip_tokenizer_init": False, "max_model_len": 256}
CAT = picture(32, 32, seed=1)
DOG = picture(32, 32, seed=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("images"), FAMILY)


@pytest.fixture(scope="module")
def running(engine, model, tmp_path_factory):
    arguments = pool(tmp_path_factory.mktemp("pool")) | {"allowed_media_domains": ["127.0.0.1"]}
    with engine(model, **ENGINE, **arguments) as started:
        yield started


def prompt_of(first, second):
    """It has 57 tokens. The images' are those from 11 to 26, and from 35 to 50."""
    prompt = prompt_with(FAMILY, 10, first, 6, second, 5)
    return prompt | {"multi_modal_uuids": {"image": ["the first", "the second"]}}


def reused(running, model, prompt):
    """Checks the logprobs against transformers, and gives how many tokens were not computed."""
    before = counters(running)["tokens"]
    [result] = check_images(running.llm, model, [prompt], count=1, prompt_logprobs=False)
    return len(result.prompt_token_ids) - (counters(running)["tokens"] - before)


@pytest.mark.parametrize("holder", ["prefix cache", "pool"])
def test_blocks_are_shared_only_up_to_the_first_image_that_differs(engine, model, tmp_path, holder):
    with engine(model, **ENGINE, **(pool(tmp_path) if holder == "pool" else {})) as running:
        for images, expected in [
            ((CAT, CAT), 0),
            ((CAT.copy(), CAT.copy()), 56),
            ((CAT, DOG), 32),
            ((DOG, CAT), 8),
            ((CAT, DOG), 56),
            ((picture(16, 64), CAT), 8),  # The same bytes and number of tokens, in two shapes.
            ((picture(64, 16), CAT), 8),
        ]:
            if holder == "pool":
                assert running.llm.reset_prefix_cache()
            assert reused(running, model, prompt_of(*images)) == expected


def test_another_engine_loads_an_images_blocks_only_under_the_same_settings(
    engine, model, tmp_path
):
    from vllm import SamplingParams

    for expected in (0, 56):
        with engine(model, **ENGINE, **pool(tmp_path)) as running:
            assert reused(running, model, prompt_of(CAT, DOG)) == expected
    settings = {"mm_processor_kwargs": {"image_mean": [0.0, 0.0, 0.0]}}
    with engine(model, **ENGINE, **pool(tmp_path), **settings) as running:
        running.llm.generate(prompt_of(CAT, DOG), SamplingParams(max_tokens=1), use_tqdm=False)
        assert running.pool_counters()["hit_blocks"] == 1


def test_a_block_that_a_decode_fills_is_known_by_each_of_its_images(running):
    from vllm import SamplingParams

    engine = running.llm.llm_engine
    core = engine.engine_core.engine_core
    hashes = []
    for seed in (1, 2):
        prompt = prompt_with(FAMILY, 8, picture(8, 8, seed), picture(8, 8))
        message = engine.input_processor.process_inputs("", prompt, SamplingParams(), ("generate",))
        request, _ = core.preprocess_add_request(message)
        request.append_output_token_ids([50, 50])
        hashes.append(request.block_hashes)
    assert [ours == theirs for ours, theirs in zip(*hashes, strict=True)] == [True, False]


def test_an_image_is_the_same_however_it_is_given(running, monkeypatch):
    from vllm import SamplingParams

    monkeypatch.setenv("no_proxy", "*")
    params = SamplingParams(max_tokens=1)
    image = picture(32, 40, seed=5)
    turned = image.rotate(90, expand=True)
    turned.getexif()[ExifTags.Base.Orientation] = 6
    hits = []
    for given in (image, np.asarray(image), image.convert("RGBA"), turned):
        prompt = prompt_with(FAMILY, image, 1) | {"multi_modal_data": {"image": given}}
        hits += running.llm.generate(prompt, params, use_tqdm=False)
    with image_host({"/": saved(image, "BMP")}) as host:
        for url in (host.url, data_url(saved(image))):
            part = {"type": "image_url", "image_url": {"url": url}}
            hits += running.llm.chat([{"role": "user", "content": [part]}], params, use_tqdm=False)
    assert [result.num_cached_tokens for result in hits] == [0, 16, 16, 16, 16, 16]


def test_the_encoders_cache_keeps_salts_apart():
    from vllm.multimodal.inputs import MultiModalFeatureSpec

    from hpu_attn.vllm_plugin.versions.server.access import salt_with_tenant

    images = [MultiModalFeatureSpec(None, "image", "name", None, "name")]
    names = []
    for salt in (None, "a", "b", "a"):
        request = SimpleNamespace(cache_salt=salt, mm_features=images)
        salt_with_tenant(None, request)
        names += [image.identifier for image in request.mm_features]
    assert [names.index(name) for name in names] == [0, 1, 2, 1]


def test_tensors_and_other_media_in_place_of_an_image_are_refused(running, model):
    from copy import deepcopy

    import torch
    from vllm import SamplingParams

    prompt = prompt_with(FAMILY, CAT)
    for media, cause in [
        ({"image": torch.zeros(16, 64)}, "embeddings in place of images"),
        ({"image": [None]}, "ignores a uuid"),
        ({"video": np.zeros((2, 8, 8, 3), np.uint8)}, "does not support video"),
        ({"image": CAT, "audio": np.zeros(9)}, "does not support audio"),
        ({"image": [CAT, DOG]}, r"cannot take this prompt with its images \(32x32, 32x32\)"),
    ]:
        with pytest.raises(InputError, match=cause):
            running.llm.generate(prompt | {"multi_modal_data": media}, use_tqdm=False)
    engine = running.llm.llm_engine
    [rendered] = engine.renderer.render_cmpl([prompt])
    with pytest.raises(InputError, match="processed elsewhere"):
        engine.add_request("id", deepcopy(rendered), SamplingParams())
    check_images(running.llm, model, [prompt])


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ({"enable_mm_embeds": True}, {}, "--enable-mm-embeds"),
        ({"mm_processor_cache_type": "shm"}, {}, "--mm-processor-cache-type shm"),
        ({"allowed_media_domains": ["https://images.test"]}, {}, "is not one host"),
        ({"allowed_local_media_path": "absent"}, {}, "absent is not a folder"),
        ({}, {"VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": "-1"}, "must be a whole number"),
        ({}, {"VLLM_MEDIA_CACHE": "cache"}, "VLLM_MEDIA_CACHE"),
    ],
)
def test_start_up_refuses_a_setting_for_images(model, monkeypatch, arguments, variables, cause):
    from vllm import EngineArgs, envs

    envs.disable_envs_cache()  # An earlier engine of this process has frozen them.
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=cause):
        EngineArgs(model, **arguments).create_engine_config()
