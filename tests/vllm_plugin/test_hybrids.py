"""Models with Gated DeltaNet or Mamba-2 layers, through vLLM, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions import since
from scripts.sweep.tiny import Family
from tests.engines import GRAPHS_ON_DEMAND, check_prompt_logprobs
from tests.fp8_oracle import CT, Checkpoint, Format
from tests.hybrids import HYBRIDS, TWO_LAYERS, save_hybrid
from tests.models import random_prompts, reference_logprobs, reference_model

# A block grows until it holds a state, which for these models takes at most 32 tokens in float32.
PROMPTS = random_prompts([1, 9, 50, 23], shared=35)
# In bfloat16 it takes more, and before vLLM 0.30 a step must hold a block.
LONGER_STEPS = {} if since("0.30") else {"max_num_batched_tokens": 64}
NEW_TOKENS = 8
TOP = 5
# Qwen leaves these unquantized, and so does --quantization fp8.
GATES = tuple(f"model.layers.0.linear_attn.in_proj_{gate}" for gate in "ab")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folders = {}

    def folder(family, **changes):
        if (key := repr((family, changes))) not in folders:
            folders[key] = save_hybrid(tmp_path_factory.mktemp("hybrid"), family, **changes)
        return folders[key]

    return folder


def errors_of(engine, model, least_cached=0):
    """Give the errors of the likeliest logprobs of each new token."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=TOP)
    inputs = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    errors = []
    for result in engine.llm.generate(inputs, params, use_tqdm=False):
        assert result.num_cached_tokens >= least_cached
        [output] = result.outputs
        tokens = [*result.prompt_token_ids, *output.token_ids[:-1]]
        expected = reference_logprobs(model, tokens)[-NEW_TOKENS:]
        for row, wanted in zip(output.logprobs, expected, strict=True):
            errors += [abs(found.logprob - wanted[token]) for token, found in row.items()]
    return torch.stack(errors)


def check_with_hits(engine, model):
    assert errors_of(engine, model).max() < 2e-3
    assert errors_of(engine, model, least_cached=1).max() < 2e-3


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("states", ["conv_states", "recurrent_states"])
def test_the_oracle_notices_a_lost_state(hybrid, family, states):
    model = reference_model(hybrid(family))
    tokens = torch.tensor([PROMPTS[2]])
    with torch.inference_mode():
        cache = model(tokens[:, :-1], use_cache=True).past_key_values
        getattr(cache.layers[0], states)[0].zero_()
        logprobs = model(tokens[:, -1:], past_key_values=cache).logits[0, -1].log_softmax(-1)
    assert (logprobs - reference_logprobs(hybrid(family), PROMPTS[2])[-1]).abs().max() > 0.2


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("is_async", [False, True])
def test_chunks_and_prefix_hits_give_the_logprobs_of_transformers(engine, hybrid, family, is_async):
    model = hybrid(family)
    with engine(model, async_scheduling=is_async) as running:
        check_with_hits(running, model)
        check_prompt_logprobs(running, model, PROMPTS[2])


@pytest.mark.parametrize("family", ["Qwen3.5", "Granite 4.0-H"])
def test_graphs_give_the_logprobs_of_transformers(engine, hybrid, family):
    model = hybrid(family, **TWO_LAYERS)
    with engine(model, GRAPHS_ON_DEMAND) as running:
        check_with_hits(running, model)


@pytest.mark.parametrize("family", ["Qwen3.5", "Granite 4.0-H"])
def test_prefix_caching_can_be_turned_off(engine, hybrid, family):
    with engine(hybrid(family), enable_prefix_caching=False) as running:
        assert errors_of(running, hybrid(family)).max() < 2e-3


@pytest.mark.parametrize("family", HYBRIDS)
def test_bfloat16_errs_at_most_twice_as_much_as_in_transformers(engine, hybrid, family):
    """These are medians, since rounding may flip an expert."""
    model = hybrid(family)
    with engine(model, dtype="bfloat16", **LONGER_STEPS) as running:
        ours = torch.cat([errors_of(running, model), errors_of(running, model)])
    rounded = Family(HYBRIDS[family][0]).load(model, torch.bfloat16)
    with torch.inference_mode():
        logprobs = rounded(torch.tensor([PROMPTS[2]])).logits[0].float().log_softmax(-1)
    exact, likeliest = reference_logprobs(model, PROMPTS[2]).topk(TOP)
    assert ours.median() <= 2 * (logprobs.gather(1, likeliest) - exact).abs().median()


@pytest.mark.parametrize(
    ("family", "changes", "tensor", "pipeline"),
    [
        ("Qwen3.5", {"tie_word_embeddings": True}, 2, 2),
        ("Qwen3-Next", {}, 2, 1),
        ("Granite 4.0-H", {"mamba_proj_bias": True}, 2, 2),
        ("Granite 4.0-H", {"mamba_n_groups": 2}, 2, 1),
        ("Qwen3.5-MoE", TWO_LAYERS, 1, 2),  # One stage has no attention, and the other no state.
    ],
)
def test_ranks_give_the_logprobs_of_transformers(engine, hybrid, family, changes, tensor, pipeline):
    model = hybrid(family, **changes)
    with engine(model, tensor_parallel_size=tensor, pipeline_parallel_size=pipeline) as running:
        check_with_hits(running, model)


@pytest.mark.parametrize(
    ("family", "form", "ranks"),
    [
        ("Qwen3.5", Format("fp8", "tensor", "static"), 1),
        ("Qwen3.5", Format(None, ignore=GATES), 1),
        ("Qwen3.5-MoE", Format("fp8", "block", ignore=GATES, block=(16, 16)), 1),
        ("Qwen3-Next", Format(CT, "channel"), 1),
        ("Granite 4.0-H", Format(CT, "channel", inputs=None), 2),
    ],
)
def test_fp8_weights_give_the_logprobs_of_transformers(
    engine, hybrid, tmp_path, family, form, ranks
):
    plain = hybrid(family, **TWO_LAYERS)
    checkpoint = Checkpoint(tmp_path, form, ranks=ranks, keeps_blocks=True, plain=plain)
    with engine(checkpoint.folder, tensor_parallel_size=ranks, **checkpoint.arguments) as running:
        checkpoint.check(running, PROMPTS[:2], count=4)


@pytest.mark.parametrize("family", ["Qwen3.5", "Granite 4.0-H"])
def test_an_fp8_cache_is_calibrated_through_the_recurrent_layers(engine, hybrid, tmp_path, family):
    """These values would all saturate with a scale of 1."""

    def enlarge_values(tensors):
        for name, tensor in tensors.items():
            if name.endswith("v_proj.weight"):
                tensor *= 4096
            elif name.endswith("o_proj.weight"):
                tensor /= 4096

    model = edited(hybrid(family, **TWO_LAYERS), tmp_path, enlarge_values)
    with engine(model, kv_cache_dtype="fp8", max_num_batched_tokens=128) as running:
        [(_, value_scale)] = running.reports()[0]["kv_scales"].values()
        assert value_scale > 1
        for _ in range(2):
            assert errors_of(running, model).median() < 0.05


def edited(model, folder, edit):
    tensors = load_file(Path(model, "model.safetensors"))
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(Path(model, "config.json").read_text())
    return str(folder)


@pytest.mark.parametrize(
    ("family", "tensor", "named"),
    [
        ("Qwen3.5", "linear_attn.A_log", "linear_attn.A_log"),
        ("Qwen3.5", "linear_attn.in_proj_a.weight", "linear_attn.in_proj_a.weight"),
        ("Qwen3.5", "linear_attn.in_proj_z.weight", "linear_attn.in_proj_qkvz.weight"),
        ("Qwen3-Next", "linear_attn.conv1d.weight", "linear_attn.conv1d.weight"),
        ("Granite 4.0-H", "mamba.D", "mamba.D"),
        ("Granite 4.0-H", "mamba.conv1d.bias", "mamba.conv1d.bias"),
    ],
)
def test_a_missing_tensor_is_named(engine, hybrid, tmp_path, family, tensor, named):
    def remove(tensors):
        [name] = [name for name in tensors if name.endswith(f"layers.0.{tensor}")]
        del tensors[name]

    model = edited(hybrid(family), tmp_path, remove)
    with pytest.raises(InputError, match=rf"lacks model\.layers\.0\.{named}\."), engine(model):
        pass


def test_qwen3_5_is_served_with_a_tower_stacked_experts_and_a_head_for_drafts(engine, tmp_path):
    def as_published(tensors):
        tensors["mtp.fc.weight"] = torch.zeros(64, 128)
        for layer in range(2):
            experts = f"model.language_model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{experts}.{n}.{part}_proj.weight") for n in range(8)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{experts}.gate_up_proj"] = torch.cat([gate, up], 1)
            tensors[f"{experts}.down_proj"] = down

    whole = Family("qwen3_5_moe").save(tmp_path / "whole")
    model = edited(whole, tmp_path, as_published)
    with engine(model, language_model_only=True, max_model_len=48) as running:
        check_prompt_logprobs(running, whole, PROMPTS[1])


@pytest.mark.parametrize(
    ("given", "sequences"),
    [({}, 32), ({"max_num_seqs": 100}, 100), ({"max_num_batched_tokens": 16}, 16)],
)
def test_a_hybrid_caches_prefixes_and_keeps_32_states_by_default(hybrid, given, sequences):
    from vllm import EngineArgs

    config = EngineArgs(hybrid("Qwen3.5"), skip_tokenizer_init=True, **given).create_engine_config()
    assert config.cache_config.enable_prefix_caching
    assert config.scheduler_config.max_num_seqs == sequences


REFUSED = {
    "--mamba-cache-dtype float32": {"mamba_cache_dtype": "float32"},
    "--mamba-ssm-cache-dtype float16": {"mamba_ssm_cache_dtype": "float16"},
    "--mamba-block-size 64": {"mamba_block_size": 64},
    "--prefix-match-unit 8": {"prefix_match_unit": 8},
    "--disable-hybrid-kv-cache-manager": {"disable_hybrid_kv_cache_manager": True},
    "--no-enable-chunked-prefill": {"enable_chunked_prefill": False},
}
if since("0.30"):
    REFUSED["--use-replayssm"] = {"use_replayssm": True}
if not since("0.35"):
    REFUSED["--mamba-cache-mode all"] = {"mamba_cache_mode": "all"}


@pytest.mark.parametrize("flag", REFUSED)
@pytest.mark.parametrize("family", ["Qwen3.5", "Granite 4.0-H"])
def test_what_a_hybrid_lacks_is_refused_by_its_flag(hybrid, family, flag):
    from vllm import EngineArgs

    arguments = EngineArgs(hybrid(family), skip_tokenizer_init=True, **REFUSED[flag])
    with pytest.raises(ValueError, match=f"does not support.*{flag}"):
        arguments.create_engine_config()


@pytest.mark.parametrize(
    ("model_type", "fields"), [("jamba", {"attn_layer_offset": 1}), ("nemotron_h", {})]
)
def test_no_flag_lets_another_hybrid_through(tmp_path, monkeypatch, model_type, fields):
    from vllm import EngineArgs

    monkeypatch.setenv("HPU_ATTN_ALLOW_UNVERIFIED_MODEL", "true")
    family = Family(model_type)
    family.save_config(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(InputError, match=f"recurrent layers.*{family.architecture}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


def test_granite_is_served_as_its_publisher_describes_it(engine, hybrid, tmp_path):
    """transformers saves other names for the layers, and has other defaults."""
    published = {"position_embedding_type": "nope", "tie_word_embeddings": True}
    model = edited(hybrid("Granite 4.0-H", **published), tmp_path, lambda tensors: None)
    config = json.loads(Path(model, "config.json").read_text())
    config["layer_types"] = ["mamba", "attention"] * 2
    del config["time_step_limit"]
    Path(model, "config.json").write_text(json.dumps(config))
    with engine(model) as running:
        check_with_hits(running, model)
