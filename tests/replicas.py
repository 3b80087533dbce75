"""A real server with two replicas, and requests for one of them."""

from tests.models import assert_greedy, random_prompts
from tests.servers import serving

FLAGS = "--skip-tokenizer-init --dtype float32 --served-model-name tiny --block-size 8 -dp 2"
PROMPT = random_prompts([20])[0]


def start(model, *arguments, **options):
    return serving(model, *FLAGS.split(), *arguments, command=None, **options)


def complete(server, replica, count=6, key="none", **options):
    """Each call has a new connection, so it may reach any API server."""
    return server.client(key=key).completions.create(
        **{"model": "tiny", "prompt": PROMPT, "temperature": 0} | options,
        max_tokens=count,
        extra_body={"ignore_eos": True, "return_token_ids": True},
        extra_headers={} if replica is None else {"X-data-parallel-rank": str(replica)},
    )


def check_each_replica(server, reference, **options):
    tokens = [complete(server, replica, **options).choices[0].token_ids for replica in (0, 1)]
    assert_greedy(reference, [PROMPT] * 2, tokens, 6)
