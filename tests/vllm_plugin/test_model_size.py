"""The size that the engine measures of a model, against sizes worked out by hand."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.model_size import LLAMA_3_8B, ExpertsSize, Weights
from tests.four_bit import Int4
from tests.hybrids import HYBRIDS
from tests.mixtures import MIXTURES
from tests.tools.sizing.configs import save_config


@contextmanager
def started(*flags, profile="gaudi2", **variables):
    """Give the `CardTime` of each pipeline stage."""
    from hpu_attn.vllm_plugin.probes.dry_run import config_of, dry_run

    variables |= {"HPU_ATTN_PROFILE": profile, "VLLM_ENABLE_BUCKETING": "false"}
    variables |= {"HPU_ATTN_GRAPHS": "false"}
    card = load_profile(profile)
    with (
        patch.dict(os.environ, variables),
        dry_run(config_of([*flags, "--max-num-seqs=2"], card), card, 94 * 2**30) as run,
    ):
        yield [stage.runner.time.card for stage in run.stages]


@pytest.mark.parametrize("mode", ["0", "1"])
def test_llama_3_8b_is_its_stand_in_and_the_mode_is_known(tmp_path, mode):
    with started(save_config(tmp_path, "llama3-8b"), PT_HPU_LAZY_MODE=mode) as [card]:
        assert (card.model, card.is_lazy) == (LLAMA_3_8B, mode == "1")


def test_ranks_and_stages_divide_the_experts_and_the_last_has_the_head(tmp_path):
    model = save_config(tmp_path, "mixtral-8x7b", num_hidden_layers=4, num_local_experts=17)
    flags = "-tp=2", "-pp=2", "--enable-expert-parallel", "--quantization=fp8"
    with started(model, *flags) as [first, last]:
        parameters = 3 * 4096 * 14336
        expert = Weights(parameters, parameters, True, 2 * (2 * 4096 + 3 * 14336))
        # The other rank holds 8 experts, and must have the same size all the same.
        assert first.model.experts == ExpertsSize(2, 17, 9, 2, expert, most_gathered_tokens=1)
        attention_and_router = 4096 * 128 * (32 + 8) + 4096 * 17
        assert first.model.linears.parameters == 2 * attention_and_router
        assert first.model.linears.in_fp8
        assert (first.model.tensor_ranks, first.model.all_reduces) == (2, 1 + 2 * 2)
        assert (first.model.sent_bytes, first.model.lm_head) == (2 * 8192, Weights())
        assert (last.model.sent_bytes, last.model.lm_head.parameters) == (0, 16000 * 4096)


def test_each_group_has_its_window_and_a_tied_head_is_counted(tmp_path):
    with started(save_config(tmp_path, "gemma3-27b", num_hidden_layers=6)) as [card]:
        windows = [group.window for group in card.model.attention for _ in range(group.layers)]
        assert windows == [None, *[1024] * 5]
        assert card.model.lm_head.parameters == 262208 * 5376


def test_latent_attention_is_priced_as_plain_operators(tmp_path):
    model = save_config(tmp_path, "deepseek-v3", num_hidden_layers=4, n_routed_experts=16)
    with started(model) as [card]:
        [group] = card.model.attention
        assert (group.program, group.head_size, group.value_size) == ("plain", 576, 512)
        assert (card.model.layers, card.model.experts.layers) == (4, 1)


def test_int4_is_counted_packed_and_only_where_the_config_has_it(tmp_path):
    described = Int4("gptq", 128).described() | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}
    model = save_config(
        tmp_path, "mixtral-8x7b", num_hidden_layers=1, quantization_config=described
    )
    with started(model) as [card]:
        parameters = 3 * 4096 * 14336
        stored = parameters // 128 * (64 * 2 + 2 * 2 + 1) // 2  # values, a scale and a zero point
        expert = Weights(parameters, stored, False, 2 * (2 * 4096 + 3 * 14336), 4 * parameters)
        assert card.model.experts == ExpertsSize(1, 8, 8, 2, expert, 4, widens_every_expert=True)
        assert card.model.linears.stored_bytes == 2 * card.model.linears.parameters
    described = Int4("awq", 128).described() | {"modules_to_not_convert": ["model.layers.0."]}
    model = save_config(tmp_path, "llama3-8b", num_hidden_layers=2, quantization_config=described)
    with started(model) as [card]:
        of_a_layer = LLAMA_3_8B.linears.parameters // 32
        assert card.model.linears.parameters == 2 * of_a_layer
        assert card.model.linears.stored_bytes == of_a_layer * (2 + 66.5 / 128)
        assert card.model.linears.widening_bytes == 4 * of_a_layer


def test_ranks_that_would_cut_int4_too_finely_are_refused(tmp_path):
    changes = {"intermediate_size": 96, "quantization_config": Int4("awq").described()}
    model = save_config(tmp_path, "mixtral-8x7b", num_hidden_layers=1, **changes)
    message = "48 columns of model.layers.0.*multiple of 32. Use --enable-expert-parallel"
    with pytest.raises(InputError, match=message), started(model, "-tp=2"):
        pass


def test_a_gaudi_runs_every_one_of_gpt_osss_experts(tiny_model):
    kind, changes = MIXTURES["gpt-oss"]
    with started(tiny_model(kind, **changes), "--dtype=bfloat16") as [card]:
        assert card.model.experts.runs_every_expert


@pytest.mark.parametrize(("family", "all_reduces"), [("Qwen3.5", 2 * 4), ("Granite 4.0-H", 10)])
def test_recurrent_layers_are_counted_with_their_share_of_a_state(tiny_model, family, all_reduces):
    """Each of Mamba's two layers has a third all-reduce, in its norm. The embedding has one."""
    kind, changes = HYBRIDS[family]
    changes = changes | {"num_local_experts": 0} if family == "Granite 4.0-H" else changes
    with started(tiny_model(kind, **changes), "-tp=2", "--dtype=bfloat16") as [card]:
        size = card.model.recurrent
        assert (card.model.layers, size.layers, card.model.all_reduces) == (4, 2, all_reduces + 1)
        channels = 2 * size.key_heads * 8 + size.heads * 16
        assert size.heads == (2 if size.has_delta_rule else 4)
        assert size.state_bytes == size.heads * 8 * 16 * 4 + 3 * channels * 2
