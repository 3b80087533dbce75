"""Works out an engine's key space: all that decides what its blocks hold."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices

from hpu_attn.cache.fp8 import fp8_max
from hpu_attn.cache.layout import FP8
from hpu_attn.errors import InputError
from hpu_attn.pool.keys import KeySpace, digest_of
from hpu_attn.pool.weights import file_digests
from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.translation.config import options_of


def key_space(config: VllmConfig, layerwise: bool) -> KeySpace:
    model, ranks = config.model_config, config.parallel_config
    layers, stages = model.get_total_num_hidden_layers(), ranks.pipeline_parallel_size
    options = options_of(config, DEVICE)
    cache_dtype = str(options.cache_dtype).removeprefix("torch.")
    if options.cache_dtype == FP8:  # Gaudi 2 reads what lies above its maximum as Inf or NaN.
        cache_dtype += f" up to {fp8_max(options.profile):g}"
    identity: dict[str, object] = {"weights": _weights(config), "config": _model_config(config)}
    if model.quantization:  # Only then, so that the keys of an unquantized model stay as they are.
        identity["quantization"] = {
            "method": model.quantization,
            "by_channel": options.settings.fp8_by_channel,
            "fp8_max": fp8_max(options.profile),  # Weights and activations are scaled to it.
        }
    return KeySpace(
        model=digest_of(identity),
        dtype=str(model.dtype).removeprefix("torch."),
        cache_dtype=cache_dtype,
        block_size=config.cache_config.block_size,
        kv_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        tp_size=ranks.tensor_parallel_size,
        stage_layers=tuple(len(range(*get_pp_indices(layers, i, stages))) for i in range(stages)),
        layerwise=layerwise,
    )


def _model_config(config: VllmConfig) -> dict[str, object]:
    """As vLLM runs it, so with --hf-overrides."""
    model = config.model_config
    fields = json.loads(model.hf_config.to_json_string(use_diff=False))
    for name in ("_name_or_path", "transformers_version"):
        fields.pop(name, None)
    return {
        "fields": fields,
        "sliding_window": model.get_sliding_window(),
        # LongRoPE picks its factors by the longest length that is allowed.
        "max_model_len": model.max_model_len if "longrope" in json.dumps(fields) else None,
        "implementation": model.model_impl,
        "load_format": config.load_config.load_format,
    }


def _weights(config: VllmConfig) -> dict[str, object]:
    model, load = config.model_config, config.load_config
    if name := config.kv_transfer_config.get_from_extra_config("weights", None):
        return {"name": name, "revision": model.revision}
    if load.load_format == "dummy":
        return {"seed": model.seed}
    source = model.model_weights or model.model
    if Path(source).exists():
        if files := file_digests(Path(source)):
            return {"files": files, "revision": model.revision}
    elif commit := _commit(source, model.revision, load.download_dir):
        return {"repository": source, "commit": commit}
    raise InputError(
        f"The KV pool cannot tell which weights {source} holds. Name them, with "
        '"weights": "a name of your choice" in kv_connector_extra_config.'
    )


def _commit(repository: str, revision: str | None, cache_dir: str | None) -> str | None:
    """A branch moves, so ask the local cache which commit the workers have just loaded."""
    try:
        snapshot = snapshot_download(
            repository,
            revision=revision,
            cache_dir=cache_dir,
            local_files_only=True,
            allow_patterns=[],
        )
    except (OSError, ValueError):
        return None
    return Path(snapshot).name
