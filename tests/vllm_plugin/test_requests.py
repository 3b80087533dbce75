"""A request that fails, or whose client falls silent, changes nothing for the others."""

import random
from collections import Counter
from itertools import count

import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions import since
from tests.engines import check_greedy, vllm_metric
from tests.faulty_model import POISON, save_faulty_model
from tests.generated_parameters import FIELDS, IDS, A, B, C
from tests.models import VOCABULARY, assert_greedy

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
ENGINES = {
    "asynchronous": {},
    "speculative": {"speculative_config": NGRAM, "scheduling_policy": "priority"},
}
CROWDED = {"num_gpu_blocks_override": 17, "max_num_seqs": 4, "skip_tokenizer_init": False}
STEPS = 20_000  # Many are empty, while a grammar compiles in another thread.
_IDS = map(str, count())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_faulty_model(tmp_path_factory.mktemp("faulty"))


@pytest.fixture(scope="module", params=ENGINES)
def running(request, engine, model):
    with engine(model, **CROWDED, **ENGINES[request.param]) as started:
        yield started


def text(generator, length):
    return generator.choices(range(POISON), k=length)


def sampling(**options):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    if regex := options.pop("regex", None):
        options["structured_outputs"] = StructuredOutputsParams(regex=regex)
    return SamplingParams(**{"temperature": 0, "max_tokens": 8} | options)


def add(running, prompt, **options):
    id = next(_IDS)
    running.llm.llm_engine.add_request(id, {"prompt_token_ids": prompt}, sampling(**options))
    return id


def finish(running):
    """Gives the choices of each request."""
    engine, results = running.llm.llm_engine, {}
    for _ in range(STEPS):
        if not engine.has_unfinished_requests():
            return results
        for result in engine.step():
            results.setdefault(result.request_id, {}).update({x.index: x for x in result.outputs})
    raise AssertionError("The queue has stopped moving.")


@pytest.mark.parametrize(
    ("prompt", "options", "output", "cause"),
    [
        ([5, POISON, 6], {"prompt_logprobs": 1}, "", "logits are not finite"),
        ([5], {"allowed_token_ids": [POISON], "logprobs": 1}, "\f", "logits are not finite"),
        ([5], {"regex": "a", "allowed_token_ids": [B]}, "", "No token is left"),
        ([5], {"regex": "abc", "min_tokens": 6}, "abc", "No token is left"),
        # The prompt makes "bc" the draft after "a".
        ([A, B, C, 5], {"regex": "abc", "bad_words": ["bc"]}, "ab", "No token is left"),
        ([5], {"regex": "ab", "ignore_eos": True}, "ab", "grammar has ended"),
    ],
)
def test_a_fault_ends_its_request_alone_and_says_why(
    running, model, prompt, options, output, cause
):
    other = add(running, [7, 8, 9], ignore_eos=True, logprobs=2)
    failing = add(running, prompt, **options)
    results = finish(running)
    failed = results[failing][0]
    assert failed.text[: len(output)] == output
    if since("0.30") and options.get("ignore_eos"):  # vLLM goes on without the grammar.
        assert failed.finish_reason == "length"
    else:
        assert failed.finish_reason == "error"
        assert cause in failed.stop_reason
    assert options.get("ignore_eos") or len(failed.token_ids) == len(output)
    assert_greedy(model, [[7, 8, 9]], [results[other][0].token_ids], 8)


def test_our_commands_report_a_failed_request(running):
    with pytest.raises(InputError, match="logits are not finite"):
        running.generate([{"prompt_token_ids": [POISON]}])


def test_a_request_that_stops_on_a_draft_does_not_fail_on_the_next(running):
    id = add(running, [A, B, C, 5], regex="abc", bad_words=["bc"], max_tokens=2)
    result = finish(running)[id][0]
    assert (result.text, result.finish_reason) == ("ab", "length")


def test_no_draft_escapes_a_grammar(running):
    """vLLM pads a request that starts at its last token with drafts of -1, and "!" is token 0."""
    prompt = text(random.Random(1), 17)
    running.generate([{"prompt_token_ids": prompt}], max_tokens=1)
    add(running, [7], ignore_eos=True, max_tokens=100)
    hits = vllm_metric(running, "vllm:prefix_cache_hits")
    for _ in range(2):
        running.llm.llm_engine.step()
    id = add(running, prompt, regex="!abc")
    result = finish(running)[id][0]
    assert (result.text, result.finish_reason) == ("!abc", "stop")
    assert vllm_metric(running, "vllm:prefix_cache_hits") == hits + 16


def test_requests_with_unequal_counts_of_drafts_each_get_their_own_grammar(running):
    wanted = ["defg" * 3, "abc" * 4, "zyxw" * 3]
    ids = [
        add(running, prompt, regex=regex, max_tokens=20)
        for prompt, regex in zip(([5], [A, B, C] * 3, [6]), wanted, strict=True)
    ]
    results = finish(running)
    assert [results[id][0].text for id in ids] == wanted


def test_generated_parameters_change_no_token_of_an_ordinary_request(running, model):
    from vllm.exceptions import VLLMValidationError

    generator, outcomes = random.Random(0), Counter()
    seeded = {"temperature": 1, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2}
    alone = add(running, [7, 8], **seeded)
    expected = finish(running)[alone][0].token_ids
    for _ in range(12):
        prompt, generated = text(generator, 12), {}
        greedy, sampled = add(running, prompt, ignore_eos=True), add(running, [7, 8], **seeded)
        for _ in range(20):
            names = generator.sample([*FIELDS], generator.randint(1, 3))
            options = {name: FIELDS[name](generator) for name in names}
            own = prompt[: generator.randrange(12)] + generator.choices(IDS)
            try:
                generated[add(running, own, **{"temperature": 1} | options)] = options
            except (VLLMValidationError, ValueError):
                outcomes["refused"] += 1
        results = finish(running)
        assert_greedy(model, [prompt], [results[greedy][0].token_ids], 8)
        assert results[sampled][0].token_ids == expected
        for id, options in generated.items():
            for result in results[id].values():
                outcomes[result.finish_reason] += 1
                assert result.finish_reason != "error" or len(result.stop_reason) > 20
                assert set(result.token_ids) <= set(options.get("allowed_token_ids", range(256)))
    assert set(outcomes) == {"refused", "error", "stop", "length"}


class Core:
    """Talks to the engine core, as the front end does for input that arrives in pieces."""

    def __init__(self, running):
        self._engine = running.llm.llm_engine
        self.client = self._engine.engine_core
        self.tokens = {}  # so far, of each request that has input to answer

    def request(self, id, prompt, resumable=False, **options):
        inputs = {"type": "token", "prompt_token_ids": list(prompt)}
        process = self._engine.input_processor.process_inputs
        return process(id, inputs, sampling(**options), ("generate",), resumable=resumable)

    def add(self, request):
        self.tokens[request.request_id] = []
        self.client.add_request(request)

    def answers(self):
        """Step until some request has answered its input. Gives their tokens and last outputs."""
        for _ in range(STEPS):
            outputs = self.client.get_output().outputs
            for output in outputs:
                self.tokens[output.request_id] += output.new_token_ids
            if ended := [output for output in outputs if output.finished]:
                return [(self.tokens.pop(output.request_id), output) for output in ended]
        raise AssertionError("The queue has stopped moving.")


def test_the_scheduler_refuses_what_the_front_end_has_not_seen(running, model):
    core = Core(running)
    request = core.request(next(_IDS), [5, 6])
    request.prompt_token_ids[1] = VOCABULARY
    core.add(request)
    [(tokens, output)] = core.answers()
    assert (tokens, str(output.finish_reason)) == ([], "error")
    assert "Token id 256 in prompt" in output.stop_reason

    request = core.request(next(_IDS), [5, 6], regex="a")
    request.sampling_params.structured_outputs.regex = "(a"
    core.add(request)
    [(tokens, output)] = core.answers()
    assert "The structured output cannot be compiled" in output.stop_reason

    session, piece = next(_IDS), text(random.Random(0), 70)
    for _ in range(2):  # Each piece fits the model, but both do not.
        core.add(core.request(session, piece, resumable=True, max_tokens=1))
        [(tokens, output)] = core.answers()
    assert "A prompt of 140 tokens" in output.stop_reason
    check_greedy(running, model, [[7, 8, 9]])


def test_input_beyond_the_context_fails_a_session_that_has_already_sent_its_end(running, model):
    core, session = Core(running), next(_IDS)
    piece = text(random.Random(0), 70)
    for prompt in (piece, piece, [5]):
        core.add(core.request(session, prompt, resumable=True, max_tokens=2, ignore_eos=True))
    core.add(core.request(session, [0]))
    [(tokens, _)] = core.answers()
    assert_greedy(model, [piece], [tokens], 2)
    core.tokens[session] = []
    [(tokens, output)] = core.answers()
    assert tokens == []
    assert "A prompt of 141 tokens" in output.stop_reason


def test_sessions_that_wait_for_input_stall_nobody_and_change_no_token(running, model):
    """Together they need more blocks and more seats than there are."""
    core, generator = Core(running), random.Random(0)
    options = {"stop_token_ids": list(range(0, VOCABULARY, 9)), "ignore_eos": True}
    contexts = {next(_IDS): [] for _ in range(12)}
    sessions, dropped = [*contexts], []

    def check(answers):
        for tokens, output in answers:
            id = output.request_id
            assert_greedy(model, [contexts[id]], [tokens], len(tokens))
            assert len(tokens) == 8 or tokens[-1] in options["stop_token_ids"]
            if id in sessions:  # Its next input takes the place of its last token.
                dropped.append(contexts[id] + tokens)
                contexts[id] += tokens[:-1]

    for _ in range(50):
        silent = [id for id in sessions if id not in core.tokens and len(contexts[id]) < 100]
        for id in generator.sample(silent, min(len(silent), generator.randint(0, 3))):
            piece = text(generator, generator.randint(1, 20))
            contexts[id] += piece
            core.add(core.request(id, piece, resumable=True, **options))
        if not core.tokens or generator.random() < 0.3:
            # It would read a block that was cached under the token that a session has dropped.
            id, ending = next(_IDS), [x for x in dropped if len(x) % 8 == 0 and len(x) < 100]
            contexts[id] = [*(ending[-1] if ending else ()), 5]
            core.add(core.request(id, contexts[id], **options))
        check(core.answers())
    while core.tokens:
        check(core.answers())
    core.client.abort_requests(sessions)
    assert len(dropped) > 40


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_session_goes_on_after_a_preemption_near_its_last_token(running, model, length):
    """The two prompts fill the cache, so the first one's fifth token preempts the session."""
    core, generator = Core(running), random.Random(length)
    session, piece = next(_IDS), text(generator, 57)
    core.add(core.request(next(_IDS), text(generator, 60), ignore_eos=True))
    core.add(core.request(session, piece, resumable=True, max_tokens=length, ignore_eos=True))
    answers = {}
    while core.tokens:
        answers |= {output.request_id: tokens for tokens, output in core.answers()}
    core.add(core.request(session, [5, 6], resumable=True, max_tokens=length, ignore_eos=True))
    [(tokens, _)] = core.answers()
    core.client.abort_requests([session])
    assert_greedy(model, [[*piece, *answers[session][:-1], 5, 6]], [tokens], length)


def test_calls_that_the_workers_lack_are_refused_and_the_engine_goes_on(running, model):
    for call, message in (
        (running.llm.sleep, "does not support sleep at level 1"),
        (lambda: running.llm.collective_rpc("reload_weights"), "does not support reload_weights"),
        (running.llm.start_profile, "Start with --profiler-config"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    check_greedy(running, model, [[7, 8, 9]])
