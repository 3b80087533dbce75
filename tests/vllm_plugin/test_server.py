"""The OpenAI server, through the real client."""

import json
from functools import partial

import openai
import psutil
import pytest

from tests.models import SMOLLM2, VOCABULARY, reference_logprobs
from tests.servers import PLAIN_VLLM, serving, wait_until

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    with serving(
        SMOLLM2, "--dtype", "float32", "--max-model-len", "2048", "--served-model-name", "smol"
    ) as up:
        yield up


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture
def complete(server):
    def create(**options):
        common = {"model": "smol", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
        return server.client().completions.create(**common | options)

    return create


def test_a_completion_with_logprobs_matches_transformers(complete, tokenizer):
    [choice] = complete(logprobs=2).choices
    prompt, output = tokenizer.encode(PROMPT), tokenizer.encode(choice.text)
    best = reference_logprobs(SMOLLM2, prompt + output[:-1])[len(prompt) - 1 :].max(-1)
    assert choice.text.startswith(" Paris")
    assert output == best.indices.tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    assert all(len(top) == 2 for top in choice.logprobs.top_logprobs)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompts_logprobs(complete, tokenizer, max_tokens):
    [choice] = complete(echo=True, logprobs=1, max_tokens=max_tokens).choices
    prompt = tokenizer.encode(PROMPT)
    expected = reference_logprobs(SMOLLM2, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert choice.text.startswith(PROMPT)
    assert choice.logprobs.token_logprobs[1 : len(prompt)] == pytest.approx(
        expected.tolist(), abs=1e-3
    )


def test_chat_streams_the_same_text(server):
    options = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    whole = server.client().chat.completions.create(**options).choices[0].message.content
    chunks = list(server.client().chat.completions.create(**options, stream=True))
    assert "Paris" in whole
    assert len(chunks) > 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def test_seeded_choices_differ_and_repeat(complete):
    first, again = (
        [c.text for c in complete(n=3, seed=7, temperature=1.2).choices] for _ in range(2)
    )
    assert first == again
    assert len(set(first)) == 3


def test_penalties_break_a_repetition(complete, tokenizer):
    def ones(**options):  # The bias makes it repeat, by less than the penalties can undo.
        bias = {str(tokenizer.encode(" one")[0]): 8}
        return (
            complete(prompt="one " * 11 + "one", logit_bias=bias, **options)
            .choices[0]
            .text.count(" one")
        )

    assert ones() == 8
    assert ones(frequency_penalty=2, presence_penalty=2) < 8
    assert ones(extra_body={"repetition_penalty": 10}) < 8


def test_a_stop_string_ends_the_text(complete):
    [choice] = complete(stop=["."]).choices
    assert (choice.text, choice.finish_reason) == (" Paris", "stop")


def test_structured_output_follows_its_schema(server):
    properties = {"city": {"enum": ["Lyon", "Nice"]}, "coastal": {"type": "boolean"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    reply = server.client().chat.completions.create(
        model="smol",
        messages=QUESTION,
        temperature=0,
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
    )
    answer = json.loads(reply.choices[0].message.content)
    assert answer["city"] in ("Lyon", "Nice")
    assert isinstance(answer["coastal"], bool)


@pytest.mark.parametrize("id", [-1, 49152, 2**70])
def test_an_id_outside_the_vocabulary_is_a_400_and_the_server_lives(complete, id):
    assert_refuses(complete, id)
    assert complete().choices[0].text.startswith(" Paris")


def assert_refuses(complete, id):
    for options in (
        {"prompt": [5, id]},
        {"extra_body": {"min_tokens": 2, "stop_token_ids": [id]}},
        {"extra_body": {"allowed_token_ids": [id]}},
        {"logit_bias": {str(id): 1}},
    ):
        with pytest.raises(openai.BadRequestError, match=str(id)):
            complete(**options)


def test_a_client_that_disconnects_frees_its_request(server, complete):
    before = server.metric("hpu_attn:tokens_total")
    with complete(max_tokens=2000, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(iter(stream))
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert complete().choices[0].text.startswith(" Paris")
    assert server.metric("hpu_attn:tokens_total") - before < 1000


def test_our_counters_are_on_the_metrics_page(server, complete):
    def steps():
        return sum(
            server.metric("hpu_attn:steps_total", path=path) for path in ("gather", "contiguous")
        )

    before = steps(), server.metric("hpu_attn:blocks_in_use_total")
    complete(max_tokens=5)
    assert (steps(), server.metric("hpu_attn:blocks_in_use_total")) == (
        before[0] + 4,
        before[1] + 4,
    )
    assert server.metric("hpu_attn:blocks_read_per_block_in_use") == 1
    for unused in ("padding_tokens", "block_copies"):
        assert server.metric(f"hpu_attn:{unused}_total") == 0


def test_plain_vllm_serve_with_two_ranks_survives_a_bad_id_but_not_a_killed_worker(tiny_model):
    model = tiny_model(max_position_embeddings=8192)
    arguments = ("--skip-tokenizer-init", "--tensor-parallel-size", "2", "--dtype", "float32")
    with serving(model, *arguments, flags={"HPU_ATTN_DEVICE": "cpu"}, command=PLAIN_VLLM) as server:
        options = {"model": model, "prompt": [5, 6], "extra_body": {"ignore_eos": True}}
        complete = partial(server.client().completions.create, **options)
        assert_refuses(complete, VOCABULARY)
        stream = iter(complete(max_tokens=8000, stream=True))
        next(stream)
        family = psutil.Process(server.process.pid).children(recursive=True)
        workers = [child for child in family if "Worker" in " ".join(child.cmdline())]
        assert len(workers) == 2
        workers[1].kill()
        with pytest.raises(openai.APIError) as error:
            list(stream)
        assert not isinstance(error.value, openai.APITimeoutError)
        server.process.wait(90)
        wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in workers))
