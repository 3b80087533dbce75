"""The code that computes a model, as far as it differs from the code that we have tested."""

import base64
import hashlib
import sys
from functools import cache
from importlib.metadata import files, version
from pathlib import Path

from torch import nn
from vllm.config import VllmConfig

from hpu_attn.vllm_plugin.versions import TESTED_VERSIONS

_USUAL_TRANSFORMERS = "5.14"  # that which scripts/install_vllm.sh gives the default vLLM
_LIBRARIES = ("vllm", "transformers")


def library_versions(config: VllmConfig, is_verified: bool) -> dict[str, str]:
    """The versions that may compute this model otherwise than the default install does.

    On the tested versions of vLLM a verified model gives transformers' result, so these agree.
    """
    versions = {}
    installed = version("vllm")
    if not is_verified or installed.partition("+")[0] not in TESTED_VERSIONS:
        versions["vllm"] = installed
    if config.model_config.using_transformers_backend():
        release = ".".join(version("transformers").split(".")[:2])
        if release != _USUAL_TRANSFORMERS:
            versions["transformers"] = release
    return versions


def foreign_code(model: nn.Module) -> frozenset[str]:
    """Digests of the files that define the model's layers, unless they are a library's own.

    So it covers remote code, a plugin's classes, and a file of vLLM's that someone has edited.
    """
    classes = {base for layer in model.modules() for base in type(layer).__mro__}
    digests = set()
    for name in {kind.__module__ for kind in classes if issubclass(kind, nn.Module)}:
        package = name.partition(".")[0]
        if package in ("torch", "hpu_attn"):
            continue
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file or not Path(file).is_file():  # It was typed in, and has only its name.
            digests.add(name)
            continue
        digest = _as_in_a_record(Path(file).read_bytes())
        if package not in _LIBRARIES or _installed_digests(package).get(file, digest) != digest:
            digests.add(digest)
    return frozenset(digests)


@cache
def _installed_digests(library: str) -> dict[str, str]:
    """By path, as the installer has recorded them. An editable install records none."""
    return {str(file.locate()): file.hash.value for file in files(library) or () if file.hash}


def _as_in_a_record(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
