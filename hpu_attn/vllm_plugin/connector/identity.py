"""Works out an engine's key space: all that decides what its blocks hold.

What was not in the key from the start enters it only where it differs from its default, so that
stored entries go on hitting. `tests/pool/settings.yaml` classes every setting as in the key or not.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices

from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.engine.options import Options
from hpu_attn.pool.keys import HybridSpace, KeySpace, digest_of
from hpu_attn.pool.weights import repository_of
from hpu_attn.vllm_plugin.connector.checkpoint import Checkpoint, Fields, model_fields
from hpu_attn.vllm_plugin.connector.code import library_versions
from hpu_attn.vllm_plugin.connector.messages import Loaded, StageLayers
from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.translation.config import options_of
from hpu_attn.vllm_plugin.translation.quantization import has_fp8_blocks, keeps_fp8_blocks
from hpu_attn.vllm_plugin.translation.speculation import has_head, method_of
from hpu_attn.vllm_plugin.versions.corrections import corrections_of

# Settings of vLLM that enter the key as they are, each with its default. A version may lack some.
_KEYED_FIELDS: dict[str, Fields] = {
    "model_config": {
        "code_revision": None,
        "model_class_overrides": {},
        "override_attention_dtype": None,
    },
    "load_config": {"ignore_patterns": ["original/**/*"], "model_loader_extra_config": {}},
    "attention_config": {"use_non_causal": False},
    "cache_config": {"kv_sharing_fast_prefill": False},
    "lora_config": {"target_modules": None},
    "parallel_config": {"worker_cls": "hpu_attn.vllm_plugin.worker.Worker"},
}
_KEYED_VARIABLES = (
    "VLLM_MLA_DISABLE",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
    "VLLM_USE_HW_AGNOSTIC",
    "VLLM_USE_MODELSCOPE",
)
_FILE_OF_FORMAT = {"hf": "config.json", "mistral": "params.json"}


def key_spaces(config: VllmConfig, layerwise: bool, ranks: Sequence[Loaded]) -> list[KeySpace]:
    """The one to save in, and then those in which the first release saved this model."""
    options = options_of(config, DEVICE)
    checkpoints = [rank.checkpoint for rank in ranks if rank.checkpoint]
    checkpoint = checkpoints[0]
    common: Fields = {}
    if config.model_config.quantization:
        common["quantization"] = _quantization(config, options)
    departures = _departures(config, options, ranks, checkpoints)
    current = common | {"weights": checkpoint.weights, "config": _as_given(config, checkpoint)}
    if departures:  # The first release knew nothing of these, so its entries may be wrong.
        models = [current | {"departures": departures}]
    else:
        models = [current]
        for weights in checkpoint.released_weights:
            models.append(common | {"weights": weights, "config": _as_loaded(config)})
    spaces = (_space(config, options, digest_of(model), layerwise) for model in models)
    if any(rank.layers.with_states for rank in ranks):  # The first release served no such model.
        stages = [rank.layers for rank in ranks[:: config.parallel_config.tensor_parallel_size]]
        return [_with_states(next(spaces), stages)]
    return list(dict.fromkeys(spaces))


def space_of_tenant(space: KeySpace, tenant: str) -> KeySpace:
    return replace(space, model=digest_of({"model": space.model, "tenant": tenant}))


def model_name(config: VllmConfig) -> str:
    """For people. Offline, vLLM has replaced a hub model's name with its folder in the cache."""
    source = config.model_config.model_weights or config.model_config.model
    folder = Path(source).absolute()
    return repository_of(folder) or (str(folder) if folder.exists() else source)


def _space(config: VllmConfig, options: Options, digest: str, layerwise: bool) -> KeySpace:
    model = config.model_config
    layers = model.get_total_num_hidden_layers() + has_head(config)  # which has only one stage
    stages = config.parallel_config.pipeline_parallel_size
    cache_dtype = str(options.cache_dtype).removeprefix("torch.")
    if options.cache_dtype == FP8:  # Gaudi 2 reads what lies above its maximum as Inf or NaN.
        cache_dtype += f" up to {fp8_max(options.profile):g}"
    return KeySpace(
        model=digest,
        dtype=str(model.dtype).removeprefix("torch."),
        cache_dtype=cache_dtype,
        block_size=config.cache_config.block_size,
        kv_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        tp_size=config.parallel_config.tensor_parallel_size,
        stage_layers=tuple(len(range(*get_pp_indices(layers, i, stages))) for i in range(stages)),
        layerwise=layerwise,
    )


def _with_states(space: KeySpace, stages: Sequence[StageLayers]) -> HybridSpace:
    space = replace(space, stage_layers=tuple(stage.with_kv for stage in stages))
    return HybridSpace(
        **asdict(space),
        state_layers=tuple(stage.with_states for stage in stages),
        state_dtypes=max(stage.state_dtypes for stage in stages),  # A stage may have none.
    )


def _quantization(config: VllmConfig, options: Options) -> Fields:
    if has_fp8_blocks(config.model_config):
        by_channel = not keeps_fp8_blocks(options)
    else:
        by_channel = options.settings.fp8_by_channel is not False
    return {
        "method": config.model_config.quantization,
        "by_channel": by_channel,
        "fp8_max": fp8_max(options.profile),  # Weights and activations are scaled to it.
    }


def _departures(
    config: VllmConfig, options: Options, ranks: Sequence[Loaded], checkpoints: list[Checkpoint]
) -> Fields:
    """All else that changes K or V, as far as it differs from its default."""
    first = checkpoints[0]
    found = {
        "settings": _changed_settings(config),
        "config_format": _chosen_format(config, first),
        "corrections": corrections_of(config.model_config),
        "versions": library_versions(config, is_verified=not options.settings.unverified_model),
        "code": sorted({digest for rank in ranks for digest in rank.foreign_code}),
        # The first releases had a softmax and rotary tables in forms that a card gets wrong.
        "device": "gaudi" if DEVICE.ops.hpu is not None else None,
        "precision": _unusual_precision(config, ranks[0].precision),
        "kv_scales": {name: pair for rank in ranks for name, pair in rank.kv_scales.items()},
        "draft_head": _draft_head(config, ranks),
        "other_hosts": [other.weights for other in checkpoints if other.weights != first.weights],
    }
    return _as_json({name: value for name, value in found.items() if value})


def _draft_head(config: VllmConfig, ranks: Sequence[Loaded]) -> Fields | None:
    """A head's K and V cannot be computed again without the model, so each entry holds them."""
    if not has_head(config):
        return None
    checkpoints = [checkpoint for rank in ranks for checkpoint in rank.head_checkpoints]
    identities = {digest_of(asdict(checkpoint)) for checkpoint in checkpoints}
    return {"method": method_of(config), "checkpoints": sorted(identities)}


def _changed_settings(config: VllmConfig) -> Fields:
    changed = {name: getattr(envs, name) for name in _KEYED_VARIABLES if getattr(envs, name, None)}
    for group, defaults in _KEYED_FIELDS.items():
        for name, default in defaults.items():
            value = getattr(getattr(config, group), name, default)
            if value != default:
                changed[name] = value
    return changed


def _chosen_format(config: VllmConfig, checkpoint: Checkpoint) -> str | None:
    """--config-format, unless it names the only kind of file that the checkpoint has."""
    asked = config.model_config.config_format
    present = [name for name, file in _FILE_OF_FORMAT.items() if file in checkpoint.configuration]
    return None if asked == "auto" or present == [asked] else asked


def _has_levels(dtype: torch.dtype) -> bool:
    """The CPU is always exact, and so is a card for any other dtype."""
    return DEVICE.torch_device.type != "cpu" and dtype == torch.bfloat16


def _unusual_precision(config: VllmConfig, in_use: Precision) -> str | None:
    model = config.model_config
    if not _has_levels(model.dtype):
        return None
    usual = Settings().precision(model.hf_text_config.model_type)
    # A model that needs more than the lowest level has entries that were rounded all the same.
    return None if in_use == usual == Precision.DEFAULT else in_use.name


def _as_given(config: VllmConfig, checkpoint: Checkpoint) -> Fields:
    """The checkpoint's own configuration and the user's overrides, with no library's defaults."""
    model = config.model_config
    if not checkpoint.configuration or callable(model.hf_overrides):
        return _as_loaded(config)  # Only the result tells what those come to.
    given = _as_json({"files": checkpoint.configuration, "overrides": model.hf_overrides})
    return given | _of_the_engine(config) | {"windows": not model.disable_sliding_window}


def _as_loaded(config: VllmConfig) -> Fields:
    """As vLLM runs it, with transformers' defaults. The first release's keys rest on this."""
    window = config.model_config.get_sliding_window()
    return {"fields": _loaded_fields(config), "sliding_window": window} | _of_the_engine(config)


def _of_the_engine(config: VllmConfig) -> Fields:
    model = config.model_config
    # LongRoPE picks its factors by the longest length that is allowed.
    is_long = "longrope" in json.dumps(_loaded_fields(config))
    return {
        "max_model_len": model.max_model_len if is_long else None,
        "implementation": model.model_impl,
        "load_format": config.load_config.load_format,
    }


def _loaded_fields(config: VllmConfig) -> Fields:
    return model_fields(config.model_config.hf_config.to_json_string(use_diff=False))


def _as_json(fields: dict[str, Any]) -> Fields:
    """What JSON cannot hold becomes text."""
    return json.loads(json.dumps(fields, default=str))
