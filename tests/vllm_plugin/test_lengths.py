"""An engine offers no length at which its model's positions would be wrong, or out of range."""

import pytest

from hpu_attn.config.errors import InputError
from tests.engines import GRAPHS_ON_DEMAND, check_greedy, check_prompt_logprobs
from tests.models import random_prompts

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0] * 8}
MODELS = {
    "dynamic": ("llama", {"max_position_embeddings": 32, "rope_parameters": DYNAMIC}),
    "longrope": ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE}),
}


@pytest.mark.parametrize(
    ("implementation", "flags"), [("auto", {}), ("transformers", GRAPHS_ON_DEMAND)]
)
@pytest.mark.parametrize("rope", MODELS)
def test_the_default_length_ends_where_the_rope_would_change(
    engine, tiny_model, rope, implementation, flags
):
    kind, changes = MODELS[rope]
    model = tiny_model(kind, **changes)
    with engine(model, flags, max_model_len=None, model_impl=implementation) as running:
        assert running.llm.llm_engine.model_config.max_model_len == 32
        check_greedy(running, model, random_prompts([5, 30]), 2)
        check_prompt_logprobs(running, model, random_prompts([31])[0])


@pytest.mark.parametrize("rope", MODELS)
def test_a_length_past_that_is_refused(engine, tiny_model, rope):
    kind, changes = MODELS[rope]
    with (
        pytest.raises(
            InputError, match=f"-len 33: past 32 tokens its {rope} RoPE.*-len 32 or less"
        ),
        engine(tiny_model(kind, **changes), max_model_len=33),
    ):
        pass


def test_with_the_flag_longrope_matches_transformers_on_long_prompts(engine, tiny_model):
    kind, changes = MODELS["longrope"]
    model = tiny_model(kind, **changes)
    with engine(model, {"HPU_ATTN_ALLOW_UNVERIFIED_MODEL": "true"}) as running:
        check_prompt_logprobs(running, model, random_prompts([100])[0])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_length_past_a_table_of_positions_is_refused(engine, tiny_model, kind):
    longer = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with (
        pytest.raises(InputError, match="holds 256 positions, but --max-model-len is 257"),
        engine(tiny_model(kind), longer, max_model_len=257),
    ):
        pass
