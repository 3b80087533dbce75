"""Works out an engine's key space: all that decides what its blocks hold."""

import json
from dataclasses import replace
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.transformers_utils.repo_utils import try_get_local_file

from hpu_attn.cache.fp8 import fp8_max
from hpu_attn.cache.layout import FP8
from hpu_attn.errors import InputError
from hpu_attn.pool.keys import KeySpace, digest_of
from hpu_attn.pool.weights import changed_files, file_digests, repository_of
from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.translation.config import options_of
from hpu_attn.vllm_plugin.versions.pool import requested_revision

_Fields = dict[str, object]
_CONFIG_FILES = ("config.json", "params.json", "hf_quant_config.json")
_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version")


def key_spaces(config: VllmConfig, layerwise: bool) -> list[KeySpace]:
    """The one to save in, and then those in which the first release saved this model."""
    model, ranks = config.model_config, config.parallel_config
    layers, stages = model.get_total_num_hidden_layers(), ranks.pipeline_parallel_size
    options = options_of(config, DEVICE)
    cache_dtype = str(options.cache_dtype).removeprefix("torch.")
    if options.cache_dtype == FP8:  # Gaudi 2 reads what lies above its maximum as Inf or NaN.
        cache_dtype += f" up to {fp8_max(options.profile):g}"
    common: _Fields = {}
    if model.quantization:
        common["quantization"] = {
            "method": model.quantization,
            "by_channel": options.settings.fp8_by_channel,
            "fp8_max": fp8_max(options.profile),  # Weights and activations are scaled to it.
        }
    weights, released_weights = _weights(config)
    space = KeySpace(
        model=digest_of(common | {"weights": weights, "config": _as_given(config)}),
        dtype=str(model.dtype).removeprefix("torch."),
        cache_dtype=cache_dtype,
        block_size=config.cache_config.block_size,
        kv_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        tp_size=ranks.tensor_parallel_size,
        stage_layers=tuple(len(range(*get_pp_indices(layers, i, stages))) for i in range(stages)),
        layerwise=layerwise,
    )
    released = (common | {"weights": x, "config": _as_loaded(config)} for x in released_weights)
    return [*dict.fromkeys([space, *(replace(space, model=digest_of(x)) for x in released)])]


def model_name(config: VllmConfig) -> str:
    """For people. Offline, vLLM has replaced a hub model's name with its folder in the cache."""
    source = config.model_config.model_weights or config.model_config.model
    folder = Path(source).absolute()
    return repository_of(folder) or (str(folder) if folder.exists() else source)


def _as_given(config: VllmConfig) -> _Fields:
    """The checkpoint's own configuration and the user's overrides, with no library's defaults."""
    model = config.model_config
    source = model.hf_config_path or model.model
    paths = {name: try_get_local_file(source, name, model.revision) for name in _CONFIG_FILES}
    files = {name: _fields(x.read_bytes()) for name, x in paths.items() if isinstance(x, Path)}
    if not files or callable(model.hf_overrides):  # Only the result tells what those come to.
        return _as_loaded(config)
    given = json.dumps({"files": files, "overrides": model.hf_overrides}, default=str)
    return (
        json.loads(given) | _of_the_engine(config) | {"windows": not model.disable_sliding_window}
    )


def _as_loaded(config: VllmConfig) -> _Fields:
    """As vLLM runs it, with transformers' defaults. The first release's keys rest on this."""
    model = config.model_config
    fields = _fields(model.hf_config.to_json_string(use_diff=False))
    return {"fields": fields, "sliding_window": model.get_sliding_window()} | _of_the_engine(config)


def _of_the_engine(config: VllmConfig) -> _Fields:
    model = config.model_config
    # LongRoPE picks its factors by the longest length that is allowed.
    is_long = "longrope" in json.dumps(_fields(model.hf_config.to_json_string(use_diff=False)))
    return {
        "max_model_len": model.max_model_len if is_long else None,
        "implementation": model.model_impl,
        "load_format": config.load_config.load_format,
    }


def _fields(text: str | bytes) -> _Fields:
    return {name: x for name, x in json.loads(text).items() if name not in _NOT_OF_THE_MODEL}


def _weights(config: VllmConfig) -> tuple[_Fields, list[_Fields]]:
    """Their identity, and those that the first release gave them."""
    model, load = config.model_config, config.load_config
    source, revision = model.model_weights or model.model, requested_revision(model)
    same: _Fields | None = None
    if name := config.kv_transfer_config.get_from_extra_config("weights", None):
        same = {"name": name, "revision": revision}
    elif load.load_format == "dummy":
        same = {"seed": model.seed}
    elif folder := _folder(source, model.revision, load.download_dir):
        files = file_digests(folder)
        if repository := repository_of(folder):
            changed = {name: files[name] for name in changed_files(folder)}
            online: _Fields = {"repository": repository, "commit": folder.name}
            offline: _Fields = {"files": files, "revision": revision}
            # The online key would not have told changed files from the commit's own.
            released = [offline] if changed and Path(source).exists() else [online, offline]
            return {"commit": folder.name, "changed": changed}, released
        same = {"files": files, "revision": revision} if files else None
    if not same:
        raise InputError(
            f"The KV pool cannot tell which weights {source} holds. Name them, with "
            '"weights": "a name of your choice" in kv_connector_extra_config.'
        )
    return same, [same]


def _folder(source: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """A branch moves, so ask the local cache which commit the workers have just loaded."""
    if Path(source).exists():
        return Path(source).absolute()
    try:
        snapshot = snapshot_download(
            source, revision=revision, cache_dir=cache_dir, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        return None
    return Path(snapshot)
