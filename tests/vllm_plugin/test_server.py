"""`hpu-attn serve` with the README's model, through the official clients."""

import json
import re
from functools import partial

import anthropic
import httpx
import openai
import pytest

from hpu_attn.vllm_plugin.versions import since
from tests.faulty_model import POISON, save_faulty_model
from tests.models import CAPITALS, SMOLLM2, VOCABULARY, assert_greedy, reference_logprobs
from tests.servers import FORKING, PLAIN_VLLM, serving, wait_for_end, wait_until

PROMPT = CAPITALS
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "small", "temperature": 0}


@pytest.fixture(scope="module")
def server():
    arguments = f"--model {SMOLLM2} --dtype float32 --served-model-name small".split()
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    # The flag adds the routes for sleep and for the workers' methods.
    with serving(*arguments, flags={"VLLM_SERVER_DEV_MODE": "1"}) as up:
        yield up


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture
def complete(server):
    def create(**options):
        common = {"model": "small", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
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
    options = {"model": "small", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    whole = server.client().chat.completions.create(**options).choices[0].message.content
    chunks = list(server.client().chat.completions.create(**options, stream=True))
    assert "Paris" in whole
    assert len(chunks) > 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def chat_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def answer(tokenizer):
    """The text of the first six tokens with which transformers answers QUESTION."""
    tokens = chat_tokens(tokenizer, QUESTION)
    for _ in range(6):
        tokens.append(reference_logprobs(SMOLLM2, tokens)[-1].argmax().item())
    return tokenizer.decode(tokens[-6:])


def test_a_chat_on_the_fused_kernel_has_the_tokens_of_transformers(server, tokenizer):
    assert "and the fused kernel" in server.log.read_text()
    story = [{"role": "user", "content": "Tell a long story about a lighthouse. " * 12}]
    reply = server.client().chat.completions.create(
        **GREEDY,
        messages=story,
        max_tokens=24,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    [choice] = reply.choices
    prompt = chat_tokens(tokenizer, story)
    assert reply.prompt_token_ids == prompt
    assert_greedy(SMOLLM2, [prompt], [choice.token_ids], 24)
    expected = reference_logprobs(SMOLLM2, prompt + choice.token_ids[:-1])[-24:].amax(-1)
    found = [token.logprob for token in choice.logprobs.content]
    assert found == pytest.approx(expected.tolist(), abs=2e-3)


def test_responses_gives_the_text_of_transformers(server, answer):
    options = GREEDY | {"input": QUESTION[0]["content"], "max_output_tokens": 6}
    whole = server.client().responses.create(**options)
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == (answer, "incomplete", 6)
    events = list(server.client().responses.create(**options, stream=True))
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == answer
    assert events[-1].response.output_text == answer
    with pytest.raises(openai.NotFoundError):  # Nothing is stored.
        server.client().responses.create(**options, previous_response_id=whole.id)


def test_messages_gives_the_text_of_transformers(server, tokenizer, answer):
    messages = server.anthropic().messages
    question = {"model": "small", "messages": QUESTION}
    options = question | {"max_tokens": 6, "extra_body": {"temperature": 0}}
    whole = messages.create(**options)
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    for reply in (whole, streamed):
        assert (reply.content[0].text, reply.stop_reason) == (answer, "max_tokens")
    assert messages.count_tokens(**question).input_tokens == len(chat_tokens(tokenizer, QUESTION))


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_message_is_a_400_of_its_api(server, stream):
    long = [{"role": "user", "content": "a b " * 8192}]
    with pytest.raises(anthropic.BadRequestError, match="context length") as refusal:
        server.anthropic().messages.create(
            model="small", messages=long, max_tokens=1, stream=stream
        )
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "strict": True}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": CITY}}


def call_in_chat(server, stream, **options):
    """The name and the arguments of the one call."""
    options = GREEDY | {"messages": QUESTION, "tools": [CHAT_TOOL], "max_tokens": 60} | options
    reply = server.client().chat.completions.create(**options, stream=stream)
    messages = [x.choices[0].delta for x in reply] if stream else [reply.choices[0].message]
    pieces = [call for message in messages for call in message.tool_calls or ()]
    arguments = "".join(piece.function.arguments or "" for piece in pieces)
    return pieces[0].function.name, json.loads(arguments)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
def test_a_forced_tool_call_follows_its_schema(server, choice, stream):
    assert call_in_chat(server, stream, tool_choice=choice) == ("weather", {"city": "Paris"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_that_the_model_writes_is_parsed(server, stream):
    """SmolLM2 was not trained to call tools, but it repeats its earlier answers."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    turn = [{"role": "user", "content": "Again."}, {"role": "assistant", "content": call}]
    messages = [*turn, *turn, *turn, turn[0]]
    assert call_in_chat(server, stream, messages=messages) == ("weather", {"city": "Paris"})


def test_a_tools_result_reaches_the_model(server, tokenizer):
    function = {"name": "weather", "arguments": '{"city": "Paris"}'}
    call = {"id": "first", "type": "function", "function": function}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "first", "content": "Sunny, 21 degrees"},
    ]
    reply = server.client().chat.completions.create(
        **GREEDY,
        messages=messages,
        tools=[CHAT_TOOL],
        max_tokens=1,
        extra_body={"return_token_ids": True},
    )
    assert "tool\nSunny, 21 degrees" in tokenizer.decode(reply.prompt_token_ids)


@pytest.mark.parametrize("stream", [False, True])
def test_responses_calls_a_tool(server, stream):
    reply = server.client().responses.create(
        **GREEDY,
        input=QUESTION,
        tools=[{"type": "function", **WEATHER, "parameters": CITY}],
        tool_choice={"type": "function", "name": "weather"},
        max_output_tokens=60,
        stream=stream,
    )
    [call] = list(reply)[-1].response.output if stream else reply.output
    assert (call.type, call.name) == ("function_call", "weather")
    assert json.loads(call.arguments) == {"city": "Paris"}


def test_messages_calls_a_tool(server):
    messages = server.anthropic().messages
    options = {"model": "small", "messages": QUESTION, "max_tokens": 60}
    options["tools"] = [WEATHER | {"input_schema": CITY}]
    options["tool_choice"] = {"type": "tool", "name": "weather"}
    options["extra_body"] = {"temperature": 0}
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    for reply in (messages.create(**options), streamed):
        [call] = reply.content
        assert (call.type, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
        assert reply.stop_reason == "tool_use"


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
        model="small",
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
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match=str(id)):
                complete(**options, stream=stream)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_k": 2**70}, f"top_k.*{2**70}"),
        ({"max_tokens": 4, "vllm_xargs": {"size": -(2**70)}}, f"{-(2**70)}|extra_args integers"),
        ({"priority": 2**70}, "priority"),
        ({"stop": ["\ud800"]}, "stop"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty=1e-300"),
        ({"bad_words": [" "]}, "only white space"),
        ({"structured_outputs": {"regex": "(a"}}, "(?i)regex|grammar"),
        ({"allowed_token_ids": [81], "bad_words": ["a"]}, "No token is left"),
    ],
)
def test_a_bad_value_is_a_400_that_names_it(server, fields, message):
    for route, given in (
        ("completions", {"prompt": PROMPT}),
        ("chat/completions", {"messages": QUESTION, "stream": True}),
    ):
        body, headers = json.dumps(given | fields), {"Content-Type": "application/json"}
        reply = httpx.post(f"{server.url}/v1/{route}", content=body, headers=headers, timeout=120)
        assert reply.status_code == 400, reply.text
        assert re.search(message, reply.json()["error"]["message"])


def test_a_bad_value_is_a_400_in_a_stream_of_responses_too(server):
    create = partial(server.client().responses.create, model="small", input="Hi", stream=True)
    with pytest.raises(openai.BadRequestError, match="repetition_penalty=1e-300"):
        create(extra_body={"repetition_penalty": 1e-300})
    assert "response.output_text.delta" in [event.type for event in create(max_output_tokens=2)]


def test_constraints_that_leave_no_token_end_the_request_with_the_cause(server, complete):
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    with pytest.raises(openai.BadRequestError, match=r"No token is left.*min_tokens"):
        complete(extra_body=choice | {"min_tokens": 6}, n=2, temperature=1)
    with pytest.raises(openai.APIError, match="No token is left"):
        list(complete(extra_body=choice | {"allowed_token_ids": [5]}, stream=True))
    if since("0.30"):  # vLLM goes on without the grammar.
        assert complete(extra_body=choice | {"ignore_eos": True}).usage.completion_tokens == 8
    else:
        with pytest.raises(openai.BadRequestError, match="Leave out ignore_eos"):
            complete(extra_body=choice | {"ignore_eos": True})
    streamed = complete(extra_body=choice, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) in ("yes", "no")
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)


def test_sleep_and_new_weights_are_refused_by_name_and_a_pause_works(server, complete):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        for route, body, name in (
            ("sleep", {}, "sleep at level 1"),
            ("sleep?level=2", {}, "sleep at level 2"),
            ("collective_rpc", {"method": "reload_weights"}, "reload_weights"),
            ("update_weights", {"update_info": {}}, "update_weights"),
        ):
            reply = client.post(route, json=body)
            assert reply.status_code == 400
            assert f"does not support {name}" in reply.json()["error"]["message"]
        if since("0.35"):
            assert "not support release_kv_cache" in client.post("release_kv_cache_memory").text
            client.get("health_generate").raise_for_status()
        assert client.get("is_sleeping").json() == {"is_sleeping": False}
        for route, sleeping in (("sleep?level=0", True), ("wake_up", False)):
            client.post(route).raise_for_status()
            assert client.get("is_sleeping").json() == {"is_sleeping": sleeping}
    assert complete().choices[0].text.startswith(" Paris")


def test_a_client_that_disconnects_frees_its_request(server, complete):
    before = server.metric("hpu_attn:tokens_total")
    with complete(max_tokens=1000, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(iter(stream))
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert complete().choices[0].text.startswith(" Paris")
    assert server.metric("hpu_attn:tokens_total") - before < 500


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
    labels = {"model_name": "small", "engine": "0"}
    for name in ("vllm:prompt_tokens_total", "hpu_attn:steps_total", "hpu_attn:tokens_total"):
        assert server.metric(name, **labels) > 0
    for unused in ("padding_tokens", "block_copies"):
        assert server.metric(f"hpu_attn:{unused}_total", **labels) == 0


def test_plain_vllm_serve_with_two_ranks_survives_bad_requests_but_not_a_killed_worker(tmp_path):
    model = save_faulty_model(tmp_path, max_position_embeddings=8192)
    flags = FORKING | {"HPU_ATTN_DEVICE": "cpu"}
    arguments = ("--skip-tokenizer-init", "--tensor-parallel-size", "2", "--dtype", "float32")
    with serving(model, *arguments, flags=flags, command=PLAIN_VLLM) as server:
        options = {"model": model, "prompt": [5, 6], "temperature": 0}
        complete = partial(server.client().completions.create, **options)
        assert_refuses(complete, VOCABULARY)
        stream = iter(complete(max_tokens=8000, stream=True, extra_body={"ignore_eos": True}))
        next(stream)
        with pytest.raises(openai.InternalServerError, match="logits are not finite"):
            complete(prompt=[5, POISON, 6])
        assert complete(max_tokens=3).usage.completion_tokens == 3
        workers = server.descendants("Worker")
        assert len(workers) == 2
        workers[1].kill()
        with pytest.raises(openai.APIError) as error:
            list(stream)
        assert not isinstance(error.value, openai.APITimeoutError)
        assert server.process.wait(90) == 1
        wait_for_end(workers)
