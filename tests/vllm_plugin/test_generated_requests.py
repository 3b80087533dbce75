"""Seeded requests of every size, sent through a real server.

Here requests and results are encoded between processes, which an engine in the test's own skips.
"""

import asyncio
import json
import random
from collections import Counter
from itertools import product

import httpx
import pytest

from hpu_attn.vllm_plugin.versions import since
from tests.faulty_model import POISON, save_faulty_model
from tests.generated_parameters import FIELDS, IDS
from tests.models import assert_greedy, reference_logprobs
from tests.servers import serving

CONTEXT = 64
BLOCK = 8
STEP = 32
# A prompt's length and its max_tokens: one token, no output, and the full context.
SIZES = [
    *product([1, 2, BLOCK, STEP + 1, CONTEXT - 1], [0, 1]),
    (1, CONTEXT - 1),
    (STEP, CONTEXT - STEP),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_faulty_model(tmp_path_factory.mktemp("faulty"))


@pytest.fixture(scope="module")
def server(model):
    arguments = f"""{model} --dtype float32 --max-model-len {CONTEXT} --block-size {BLOCK}
        --max-num-batched-tokens {STEP} --max-num-seqs 8 --num-gpu-blocks-override 24
        --max-logprobs -1 --return-tokens-as-token-ids"""
    with serving(*arguments.split(), command=None) as up:
        yield up


def send(server, bodies):
    """Sends them all at once. Gives each one's status, and its answer or its stream's events."""

    async def post(client, body):
        content = json.dumps({"return_token_ids": True} | body)  # It lets NaN through.
        reply = await client.post("/v1/completions", content=content)
        if not reply.text.startswith("data: "):
            return reply.status_code, [reply.json()]
        *events, end = (x.removeprefix("data: ") for x in reply.text.strip().split("\n\n"))
        assert end == "[DONE]"
        return reply.status_code, [json.loads(event) for event in events]

    async def post_all():
        headers = {"Content-Type": "application/json"}
        async with httpx.AsyncClient(base_url=server.url, headers=headers, timeout=120) as client:
            return await asyncio.gather(*(post(client, body) for body in bodies))

    return asyncio.run(post_all())


def choices(answers, index=0):
    return [x for answer in answers for x in answer.get("choices", ()) if x["index"] == index]


def tokens(answers, index=0):
    return [id for choice in choices(answers, index) for id in choice["token_ids"] or ()]


def text(generator, length):
    return generator.choices(range(POISON), k=length)


def test_echo_with_logprobs_of_one_token_is_answered(server):
    body = {"prompt": "a", "max_tokens": 1, "echo": True, "logprobs": 1}
    replies = send(server, [body | {"return_token_ids": with_ids} for with_ids in (False, True)])
    assert [status for status, _ in replies] == [200, 200]
    plain, with_ids = (choices(answers)[0]["logprobs"]["token_logprobs"] for _, answers in replies)
    first, second = plain
    assert first is None
    assert second < 0
    assert len(with_ids) == (1 if since("0.36") else 2)  # vLLM then leaves the prompt's out.


@pytest.mark.parametrize("stream", [False, True])
def test_every_size_has_the_logprobs_of_transformers(server, model, stream):
    generator = random.Random(0)
    common = {"echo": True, "temperature": 0, "ignore_eos": True, "stream": stream}
    common["return_token_ids"] = False
    bodies = [
        common | {"prompt": text(generator, length), "max_tokens": count, "logprobs": logprobs}
        for (length, count), logprobs in product(SIZES, [0, 1, 5])
    ]
    for body, (status, answers) in zip(bodies, send(server, bodies), strict=True):
        assert status == 200, answers
        parts = [choice["logprobs"] for choice in choices(answers)]
        ids = [int(x.removeprefix("token_id:")) for part in parts for x in part["tokens"]]
        values = [x for part in parts for x in part["token_logprobs"]]
        prompt = body["prompt"]
        assert ids[: len(prompt)] == prompt
        assert len(ids) == len(prompt) + body["max_tokens"], body
        if body["max_tokens"]:
            assert_greedy(model, [prompt], [ids[len(prompt) :]], body["max_tokens"])
        expected = reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        assert values[0] is None
        assert values[1:] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("count", [-1, 0, 1, 200])
def test_a_short_prompt_has_the_logprobs_that_it_asks_for(server, model, length, count):
    prompt = [5, 6][:length]
    [(status, answers)] = send(server, [{"prompt": prompt, "prompt_logprobs": count}])
    assert status == 200
    first, *rows = choices(answers)[0]["prompt_logprobs"]
    assert (first, len(rows)) == (None, length - 1)
    for row in rows:
        expected = reference_logprobs(model, prompt)[0]
        best = expected.topk(len(expected) if count == -1 else count).indices.tolist()
        found = {int(id): entry["logprob"] for id, entry in row.items()}
        assert found == pytest.approx({id: expected[id].item() for id in {6, *best}}, abs=2e-3)


@pytest.mark.parametrize(("length", "count"), [(0, 1), (1, 0), (CONTEXT, 1), (CONTEXT + 1, 1)])
def test_a_size_that_does_not_fit_is_a_400(server, length, count):
    bodies = [{"prompt": [5] * length, "max_tokens": count, "stream": x} for x in (False, True)]
    assert [status for status, _ in send(server, bodies)] == [400, 400]


def test_an_output_that_does_not_fit_is_a_400_or_ends_with_the_context(server):
    [(status, answers)] = send(server, [{"prompt": [5], "max_tokens": CONTEXT, "ignore_eos": True}])
    assert (status, len(tokens(answers))) == ((200, CONTEXT - 1) if since("0.35") else (400, 0))


def generated_body(generator):
    length, count = generator.choice(SIZES)
    body = {"prompt": text(generator, length - 1) + generator.choices(IDS), "max_tokens": count}
    body["echo"] = count == 0 or generator.random() < 0.3
    body["stream"] = generator.random() < 0.3
    body["logprobs"] = generator.choice([None, 0, 1])
    for name in generator.sample([*FIELDS], generator.randint(0, 3)):
        body[name] = FIELDS[name](generator)
    if regex := body.pop("regex", None):
        body["structured_outputs"] = {"regex": regex}
    return body


def test_generated_requests_are_answered_and_change_no_token_of_an_ordinary_one(server, model):
    generator, outcomes = random.Random(0), Counter()
    seeded = {"prompt": [7, 8], "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2}
    [(_, alone)] = send(server, [seeded])
    for _ in range(20):
        prompt = text(generator, 12)
        greedy = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
        bodies = [generated_body(generator) for _ in range(20)]
        *results, (_, of_greedy), (_, of_seeded) = send(server, [*bodies, greedy, seeded])
        assert_greedy(model, [prompt], [tokens(of_greedy)], 8)
        assert tokens(of_seeded) == tokens(alone)
        for body, (status, answers) in zip(bodies, results, strict=True):
            if error := answers[-1].get("error"):
                outcomes[error["code"]] += 1
                assert error["code"] == 400 or "logits are not finite" in error["message"], body
                continue
            assert status == 200
            for index in range(body.get("n", 1)):
                outcomes[choices(answers, index)[-1]["finish_reason"]] += 1
                assert set(tokens(answers, index)) <= set(body.get("allowed_token_ids", range(256)))
    assert set(outcomes) == {400, 500, "stop", "length"}
    assert server.is_up()
