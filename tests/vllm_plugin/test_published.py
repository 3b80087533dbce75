"""Checkpoints as they are published: MiniMax-M2, GLM-4.5, Laguna, and those that need a GPU."""

import shutil
from unittest.mock import Mock

import pytest

from scripts.sweep.tiny import Family
from scripts.sweep.trial import hold
from tests.models import random_prompts
from tests.multimodal import rewrite_config
from tests.pool.pooled import pool
from tests.published import laguna_fields, published_glm, published_minimax, save_laguna

PROMPTS = random_prompts([40, 3])


def test_minimax_gives_the_logprobs_of_transformers_on_two_ranks(engine, tmp_path):
    checkpoint = published_minimax(tmp_path, ranks=2, keeps_blocks=True)
    with engine(checkpoint.folder, tensor_parallel_size=2) as running:
        checkpoint.check(running, PROMPTS, count=4)


def test_glm_gives_the_logprobs_of_transformers_also_from_the_pool(engine, tmp_path):
    checkpoint = published_glm(tmp_path)
    for hit_blocks in (0, 5):
        with engine(checkpoint.folder, **pool(tmp_path / "pool")) as running:
            checkpoint.check(running, PROMPTS, count=4)
            assert running.pool_counters()["hit_blocks"] == hit_blocks


@pytest.mark.parametrize("release", ["S-2.1", "XS.2"])
def test_laguna_gives_the_logprobs_of_transformers(tmp_path, release):
    plain = save_laguna(tmp_path / "plain")
    published = str(shutil.copytree(plain, tmp_path / "published"))
    rewrite_config(published, lambda config: config | laguna_fields(release))
    outcome = hold(published, Family("laguna").load(plain))
    assert outcome.verdict == "served", outcome.detail


@pytest.mark.parametrize("error", [ImportError, NotImplementedError])
def test_a_model_whose_code_imports_only_on_a_gpu_is_refused_by_name(error):
    from hpu_attn.vllm_plugin.versions import models

    entry = Mock(inspect_model_cls=Mock(side_effect=error("only for NVIDIA and AMD")))
    with pytest.raises(models.ClassError, match="does not support DeepseekV4ForCausalLM"):
        models.inspect_class("DeepseekV4ForCausalLM", entry)
