"""What the KV pool must learn or hide while vLLM reads its arguments."""

import hashlib
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from hpu_attn.vllm_plugin.translation.pool import without_credentials
from hpu_attn.vllm_plugin.versions.wrapping import wrap

_CONFIG_FILES = ("config.json", "params.json", "hf_quant_config.json")
_DIGESTS = "hpu_attn_config_files"  # in `additional_config`, which reaches every process


def requested_revision(model: Any) -> str | None:
    """As the user gave it. From 0.30, vLLM replaces a hub model's with the hub's own object."""
    return getattr(model.revision, "initial", model.revision)


def config_files(model: Any) -> dict[str, Path]:
    """The checkpoint's configuration files by name. `model` is a ModelConfig or its arguments."""
    from vllm.transformers_utils.repo_utils import try_get_local_file

    source = model.hf_config_path or model.model
    # From 0.35 `revision` is a commit of the weights' repository, and this one of the other.
    revision = getattr(model, "_hf_config_revision", None) or model.revision
    paths = {name: try_get_local_file(source, name, revision) for name in _CONFIG_FILES}
    return {name: path for name, path in paths.items() if isinstance(path, Path)}


def digests_of(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}


def digests_read_by_vllm(config: Any) -> dict[str, str]:
    """Those of the configuration files, as they were when the front end read them."""
    return config.additional_config.get(_DIGESTS, {})


def note_config_files(create: Callable[[Any], Any], arguments: Any) -> Any:
    """Create the ModelConfig, and record the digests of the files from which it is read."""
    if not arguments.kv_transfer_config:
        return create(arguments)
    is_local = Path(arguments.hf_config_path or arguments.model).is_dir()
    digests = digests_of(config_files(arguments)) if is_local else {}
    model = create(arguments)
    digests = digests or digests_of(config_files(model))  # The hub's have only now arrived.
    arguments.additional_config = arguments.additional_config | {_DIGESTS: digests}
    return model


def hide_credentials_in_errors(parser: ArgumentParser) -> None:
    def error(report: Callable[[str], Any], message: str) -> NoReturn:
        raise report(without_credentials(message))

    wrap(parser, "error", error)
