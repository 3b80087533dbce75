"""Good and bad images on plain `vllm serve`. Every URL here is of a server that the test starts."""

import json

import httpx
import pytest
import torch

from hpu_attn.vllm_plugin.versions import since
from tests.image_hosts import data_url, image_host, saved
from tests.images import IMAGE_MODELS, picture, reference_with_images, save_image_model
from tests.pool.pooled import pool
from tests.servers import FORKING, PLAIN_VLLM, serving

FAMILY = "Qwen2.5-VL"
PLACEHOLDER = IMAGE_MODELS[FAMILY].placeholder
ARGUMENTS = "--dtype float32 --served-model-name tiny --block-size 8 --max-model-len 256"
ARGUMENTS += " --api-key a b --enable-prompt-tokens-details --kv-cache-memory-bytes 1000000"
FLAGS = FORKING | {
    "HPU_ATTN_DEVICE": "cpu",
    "VLLM_MAX_IMAGE_PIXELS": "100000",
    "no_proxy": "*",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("images"), FAMILY)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    transfer = pool(tmp_path_factory.mktemp("pool"))["kv_transfer_config"]
    arguments = [*ARGUMENTS.split(), "--kv-transfer-config", json.dumps(transfer)]
    if since("0.30"):
        arguments.append("--enable-scale-out")
    if since("0.36"):
        arguments.append("--trust-request-mm-kwargs")
    with serving(model, *arguments, command=PLAIN_VLLM, flags=FLAGS) as running:
        yield running


def by_url(url, **fields):
    return {"type": "image_url", "image_url": {"url": url}, **fields}


def inline(image, **fields):
    return by_url(data_url(saved(image)), **fields)


def text(words):
    return {"type": "text", "text": words}


def post(server, route, key="a", **body):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(server.url + route, json=body, headers=headers, timeout=120)


def chat(server, *parts, route="/v1/chat/completions", **fields):
    messages = [{"role": "user", "content": list(parts)}]
    return post(server, route, **{"model": "tiny", "messages": messages, "max_tokens": 1} | fields)


def check_answer(server, model, image, key="a", **fields):
    """The logprobs are transformers'. Gives the number of tokens that came from the cache."""
    options = {"key": key, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    answer = chat(server, inline(image, **fields), text("w1 w2"), **options)
    assert answer.status_code == 200, answer.text
    prompt = {"prompt": f"{PLACEHOLDER}w1 w2", "multi_modal_data": {"image": [image]}}
    _, expected = reference_with_images(model, prompt)
    [row] = answer.json()["choices"][0]["logprobs"]["content"]
    ours = torch.tensor([top["logprob"] for top in row["top_logprobs"]])
    torch.testing.assert_close(ours, expected[-1].topk(5).values, atol=2e-3, rtol=0)
    return (answer.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def assert_refused(answer, cause):
    assert answer.status_code == 400, answer.text
    assert cause in answer.text


GOOD = picture(32, 32, seed=9)
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
VIDEO = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
BAD_REQUESTS = {
    "does not decode: its 9 bytes": ([inline(GOOD), by_url(data_url(b"not a PNG"))], {}),
    "truncated": ([by_url(data_url(saved(GOOD)[:-99]))], {}),
    "not valid base64": ([by_url("data:image/png;base64,?")], {}),
    "more than 100000 pixels": ([inline(GOOD.resize((250, 250)))] * 2, {}),
    "at most 200 times": ([inline(picture(402, 2))], {}),
    "32 image": ([inline(picture(8, 8))] * 33, {}),
    "256": ([inline(GOOD)] * 16, {}),
    "images of up to": ([inline(picture(200, 200))], {"mm_processor_kwargs": {"max_pixels": 9000}}),
    "may set only": ([inline(GOOD)], {"mm_processor_kwargs": {"patch_size": 2}}),
    "min_pixels=1000000000": ([inline(GOOD)], {"mm_processor_kwargs": {"min_pixels": 10**9}}),
    "ignores a uuid": ([{"type": "image_url", "image_url": None, "uuid": "cat"}], {}),
    "rgba_background_color": (
        [inline(GOOD)],
        {"media_io_kwargs": {"image": {"rgba_background_color": "red"}}},
    ),
    "does not support audio": ([AUDIO], {}),
    "does not support video": ([VIDEO], {}),
}


def test_a_bad_image_gets_a_400_and_harms_no_other_request(server, model):
    options = {"model": "tiny", "prompt": "w1 w2", "max_tokens": 250, "temperature": 0}
    options["extra_body"] = {"ignore_eos": True}
    completions = server.client(key="a").completions
    alone = completions.create(**options).choices[0].text
    stream = completions.create(**options, stream=True)
    for cause, (parts, fields) in BAD_REQUESTS.items():
        for is_stream in (False, True):
            assert_refused(chat(server, *parts, **fields, stream=is_stream), cause)
    assert "".join(chunk.choices[0].text for chunk in stream) == alone
    check_answer(server, model, GOOD)  # The processor has seen it, and the engine has not.


def test_an_images_tokens_in_the_text_do_not_end_the_engine(server, model):
    for words in (PLACEHOLDER, "<|image_pad|>", "<|vision_start|><|video_pad|>"):
        for parts in ([], [inline(GOOD)]):
            assert chat(server, text(words), *parts).status_code in (200, 400)
    check_answer(server, model, GOOD)


def test_no_route_fetches_from_a_local_address_or_reads_a_file(server, tmp_path):
    GOOD.save(tmp_path / "a.png")
    with image_host({"/a.png": saved(GOOD)}) as host:
        for url, cause in [
            (f"{host.url}/a.png", "private or local address"),
            ((tmp_path / "a.png").as_uri(), "reads no local file"),
        ]:
            assert_refused(chat(server, by_url(url)), cause)
            assert_refused(chat(server, by_url(url), route="/tokenize"), cause)
            part = {"type": "image", "source": {"type": "url", "url": url}}
            assert_refused(chat(server, part, route="/v1/messages"), cause)
            part = {"type": "input_image", "image_url": url, "detail": "auto"}
            messages = [{"role": "user", "content": [part]}]
            assert_refused(post(server, "/v1/responses", model="tiny", input=messages), cause)
        assert host.paths == []


def test_tensors_that_a_client_has_named_are_refused(server):
    rendered = chat(server, inline(GOOD), route="/v1/chat/completions/render").json()
    assert_refused(post(server, "/inference/v1/generate", **rendered), "processed elsewhere")


def test_an_image_is_known_by_its_content_and_not_by_its_uuid(server, model):
    first = picture(32, 32, seed=1)
    assert check_answer(server, model, first, uuid="cat") == 0
    assert check_answer(server, model, picture(32, 32, seed=2), uuid="cat") == 0
    assert check_answer(server, model, first, uuid="dog") == 16


def test_two_api_keys_share_nothing_of_an_image(server, model):
    image = picture(32, 32, seed=3)
    hits = server.metric("vllm:mm_cache_hits_total")
    assert [check_answer(server, model, image, key) for key in "ab"] == [0, 0]
    assert server.metric("vllm:mm_cache_hits_total") == hits
    assert check_answer(server, model, image, "b") == 16
    assert server.metric("vllm:mm_cache_hits_total") == hits + 1
