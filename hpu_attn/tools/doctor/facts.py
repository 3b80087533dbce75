"""What is installed and how it is set up. Nothing here imports torch, which may be the fault."""

import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from hpu_attn.config.settings import Settings
from hpu_attn.device import habana

_PACKAGES = ("hpu-attn", "torch", "vllm", "habana-torch-plugin", "vllm-gaudi", "vllm-hpu-extension")
_RUNTIME_PREFIXES = (
    "PT_HPU_",
    "PT_ENABLE_",
    "PT_RECIPE_",
    "FUSER_",
    "HABANA_VISIBLE_",
    "HLS_MODULE_ID",
)
_OF_A_SECRET = re.compile(r"_(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)")


@dataclass(frozen=True)
class Setting:
    value: object
    source: str


def version_of(package: str) -> str | None:
    """None for a package that is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version(), **{name: version_of(name) for name in _PACKAGES}}


def shown_value(name: str, text: str) -> str | None:
    """For a variable of Habana's, which we know only by its prefix. None for a secret."""
    return None if _OF_A_SECRET.search(name) or "://" in text else text


def describe_settings(settings: Settings, decided: Mapping[str, Setting]) -> dict[str, Setting]:
    """Each flag's value and source. `decided` gives both, by attribute, for flags left open."""
    rows = {}
    for flag, attribute in Settings.flags().items():
        value = getattr(settings, attribute)
        decision = decided.get(attribute)
        if decision and (value is None or decision.source == "command line"):
            rows[flag] = decision
        else:
            rows[flag] = Setting(value, "environment" if flag in settings.given else "default")
    for flag, value in settings.bucket_ranges.items():
        rows[flag] = Setting(value, "environment")
    for name in sorted(os.environ):
        if name.startswith(_RUNTIME_PREFIXES):
            source = "hpu_attn" if name in habana.defaulted else "environment"
            rows[name] = Setting(shown_value(name, os.environ[name]), source)
    return rows
