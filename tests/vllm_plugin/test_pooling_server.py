"""Real MiniLM models behind a server, beside transformers."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from tests.pooling import (
    CROSS_ENCODER,
    MINILM,
    POISON,
    assert_close,
    reference_embedding,
    reference_logits,
    save_pooling_model,
)
from tests.servers import serving, wait_until

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Grüße aus Köln, 你好",
    "The lighthouse keeper lit the lamp. " * 20,
]


def minilm_embeddings(texts, **options):
    inputs = AutoTokenizer.from_pretrained(MINILM)(texts, **options).input_ids
    return normalize(torch.stack([reference_embedding(MINILM, ids, "MEAN") for ids in inputs]))


def post(server, route, **body):
    return httpx.post(f"{server.url}/{route}", json=body, timeout=120)


def scores_of(reply):
    return [item["score"] for item in reply.raise_for_status().json()["data"]]


@pytest.fixture(scope="module")
def minilm():
    with serving(MINILM, command=None) as server:
        yield server


def embed(server, inputs, model=MINILM, **options):
    reply = server.client().embeddings.create(model=model, input=inputs, **options)
    return [item.embedding for item in reply.data]


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_minilm_gives_the_embeddings_of_transformers(minilm, encoding):
    texts = [*TEXTS, ""]
    assert_close(embed(minilm, texts, encoding_format=encoding), minilm_embeddings(texts))


def test_an_embedding_model_scores_by_the_cosine(minilm):
    expected = minilm_embeddings(TEXTS) @ minilm_embeddings([QUERY])[0]
    assert_close(scores_of(post(minilm, "score", queries=QUERY, documents=TEXTS)), expected)


def test_a_text_that_is_too_long_is_refused_unless_it_may_be_cut(minilm):
    text = TEXTS[-1] * 2
    with pytest.raises(openai.BadRequestError, match="256 tokens"):
        embed(minilm, [QUERY, text])
    ours = embed(minilm, [text], extra_body={"truncate_prompt_tokens": -1})
    assert_close(ours, minilm_embeddings([text], truncation=True, max_length=256))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("v1/embeddings", {"input": []}, "(?i)empty|at least one"),
        ("v1/embeddings", {"input": [[101, 30522]]}, "30522 .*vocabulary"),
        ("v1/embeddings", {"input": [[101, 2**70]]}, "vocabulary"),
        ("v1/embeddings", {"input": "a", "dimensions": 8}, "(?i)matryoshka"),
        ("pooling", {"input": "a", "task": "token_embed"}, "token_embed"),
    ],
)
def test_a_bad_request_gets_a_400_and_the_server_goes_on(minilm, route, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        minilm.client().post(f"{minilm.url}/{route}", body=body, cast_to=object)
    assert_close(embed(minilm, [QUERY]), minilm_embeddings([QUERY]))


def test_the_cross_encoder_scores_and_reranks_as_transformers_does():
    pairs = AutoTokenizer.from_pretrained(CROSS_ENCODER)([QUERY] * len(TEXTS), TEXTS)
    inputs = zip(pairs.input_ids, pairs.token_type_ids, strict=True)
    expected = torch.cat([reference_logits(CROSS_ENCODER, ids, types) for ids, types in inputs])
    with serving(CROSS_ENCODER, command=None) as server:
        scores = scores_of(post(server, "score", queries=QUERY, documents=TEXTS))
        ranked = post(server, "rerank", query=QUERY, documents=TEXTS, top_n=2).json()["results"]
    assert_close(scores, expected)
    best = expected.topk(2)
    assert [result["index"] for result in ranked] == best.indices.tolist()
    assert_close([result["relevance_score"] for result in ranked], best.values)
    assert ranked[0]["document"]["text"] == TEXTS[1]


def test_a_nan_gets_a_500_and_an_input_that_outlasts_the_drain_a_503(tmp_path):
    model = save_pooling_model(tmp_path, "Qwen3Model", poisoned=True)
    flags = ["--max-model-len=64", "--num-gpu-blocks-override=8", "--shutdown-timeout=0"]
    flags.append("--enable-log-requests")
    with ThreadPoolExecutor() as threads, serving(model, *flags, command=None) as server:
        with pytest.raises(openai.InternalServerError, match="holds NaN or Inf"):
            embed(server, [[8, POISON]], model)
        expected = normalize(reference_embedding(model, [8, 9], "LAST")[None])
        assert_close(embed(server, [[8, 9]], model), expected)

        [engine] = server.descendants("EngineCore")
        engine.suspend()
        waiting = threads.submit(embed, server, [[8, 9]], model)
        wait_until(lambda: server.log.read_text().count("Added request") == 3)
        server.process.terminate()
        with pytest.raises(openai.InternalServerError, match="shutting down") as refusal:
            waiting.result()
        engine.resume()
    assert refusal.value.status_code == 503
