"""Rotary embeddings at positions where the card's own sines and cosines are wrong."""

import os
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine

from hpu_attn.config.errors import InputError
from hpu_attn.device.host import built_on_host
from hpu_attn.vllm_plugin.launch import offline_engine
from tests import models
from tests.doubles.stand_in import DEVICE

FAR = 151_000
LENGTH = FAR + 40
_SCALED = {"factor": 4.0, "original_max_position_embeddings": LENGTH // 4}
_FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0]}
KINDS = {
    "default": {},
    "llama3": _SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _SCALED,
    "deepseek_yarn": _SCALED,
    "linear": {"factor": 1.0},
    "ntk": {"factor": 1.0},
    "dynamic": {"alpha": 4.0},
    "longrope": _SCALED | _FACTORS,
    "proportional": {"partial_rotary_factor": 0.5},
}


def test_the_doubles_cosine_fails_at_large_angles_except_on_the_host():
    angles = torch.tensor([100_000, 200_000], dtype=torch.float64)
    assert angles.cos().tolist() == pytest.approx([-0.999361, 0])
    with torch.device("cpu"):
        assert angles.cos().tolist() == pytest.approx([-0.999361, 0.997444])


def test_a_table_is_built_on_the_host_whatever_the_default_device_and_then_moved():
    card, built = torch.device("meta"), []
    with card:
        table = built_on_host(lambda: built.append(torch.arange(4.0).cos()) or built[0], card)
    assert (built[0].device.type, table.device) == ("cpu", card)


@pytest.mark.parametrize("code", ["vllm", "transformers"] if machine.lazy else ["transformers"])
def test_a_prompt_far_into_the_context_has_the_logprobs_of_transformers(tmp_path, code):
    """The model is given positions from FAR on, which spares the test the tokens before them."""
    from vllm import SamplingParams

    model = models.save_tiny_model(tmp_path, num_hidden_layers=1, max_position_embeddings=LENGTH)
    [prompt] = models.random_prompts([20])
    limits = {"max_model_len": LENGTH, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    options = {"dtype": "float32", "kv_cache_memory_bytes": 2**26, "model_impl": code}
    with (
        patch.dict(os.environ, VLLM_SKIP_WARMUP="true"),
        offline_engine(model, "hpu", skip_tokenizer_init=True, **limits, **options) as engine,
    ):
        served = engine.llm.llm_engine.model_executor.driver_worker.worker.model
        forward = served.forward
        served.forward = lambda ids, positions, received: forward(ids, positions + FAR, received)
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [result] = engine.llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    rows = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    ours = torch.tensor([row[token].logprob for token, row in rows])
    reference = models.reference_model(model)
    with torch.device("cpu"), torch.no_grad():
        positions = FAR + torch.arange(len(prompt))
        logits = reference(torch.tensor([prompt]), position_ids=positions[None]).logits[0]
    expected = logits.log_softmax(-1)[range(len(ours)), prompt[1:]]
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)
    assert not machine.eager_nodes


if machine.lazy:  # These use no graphs.

    @pytest.mark.parametrize("kind", KINDS)
    def test_each_of_vllms_tables_is_the_hosts(kind):
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.rotary_embedding import get_rope

        from hpu_attn.vllm_plugin.layers.rotary_tables import building_tables_on_host
        from hpu_attn.vllm_plugin.versions.models import forget_rotary_embeddings

        def table():
            forget_rotary_embeddings()
            parameters = {"rope_type": kind, "rope_theta": 10000.0} | KINDS[kind]
            [buffer] = get_rope(8, LENGTH, rope_parameters=parameters).buffers()
            return buffer

        config = VllmConfig()
        model = patch.object(config, "model_config", SimpleNamespace(max_model_len=LENGTH))
        with set_current_vllm_config(config), model:
            on_card = table()
            with torch.device("cpu"):
                on_host = table()
            with building_tables_on_host(DEVICE.torch_device):
                ours = table()
        assert torch.equal(ours, on_host)
        assert not torch.equal(on_card, on_host)

    def rotary_modules():
        """One for each family that transformers' code may run, with heads of 8 channels."""
        import transformers

        from hpu_attn.vllm_plugin.translation.families import BY_EITHER_CODE

        for architecture in sorted(BY_EITHER_CODE):
            kind = getattr(transformers, architecture)
            names = vars(import_module(kind.__module__))
            for name in (name for name in names if name.endswith("RotaryEmbedding")):
                config = kind.config_class()
                config.head_dim = 8
                config.max_position_embeddings = LENGTH
                yield names[name](config)

    def tabulated(module):
        from hpu_attn.vllm_plugin.layers.rotary_tables import tabulate_rotations

        model = torch.nn.ModuleDict({"rotary": module})
        config = SimpleNamespace(max_model_len=LENGTH, dtype=torch.bfloat16)
        config.using_transformers_backend = lambda: True
        tabulate_rotations(model, config, DEVICE.torch_device)
        return model.rotary

    def test_each_family_of_transformers_gets_the_hosts_sines_and_cosines():
        x, positions = torch.empty(0, dtype=torch.bfloat16), torch.tensor([[0, 7, LENGTH - 1]])
        modules = list(rotary_modules())
        assert len(modules) > 30
        for module in modules:
            tables = tabulated(module)
            by_type = isinstance(module.rope_type, dict)
            for layer_type in [(name,) for name in module.rope_type] if by_type else [()]:
                with torch.device("cpu"):
                    expected = module(x, positions, *layer_type)
                torch.testing.assert_close(tables(x, positions, *layer_type), expected)

    def test_a_rotary_module_that_takes_more_than_positions_is_refused():
        module = next(rotary_modules())
        module.forward = lambda x, position_ids, seq_len: None
        with pytest.raises(InputError, match="Its rotary takes seq_len"):
            tabulated(module)
