"""Device profiles: versioned YAML in which every figure names its source."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import yaml

from hpu_attn.errors import InputError, finite_float, positive_float, positive_int

FORMAT_VERSION = 1
SHIPPED = ("cpu", "gaudi1", "gaudi2", "gaudi3")
BASES = ("published", "measured", "estimated")


@dataclass(frozen=True)
class Provenance:
    basis: str  # one of BASES
    source: str


def _share(name: str, value: object) -> float:
    if not 0 <= (share := finite_float(name, value)) < 1:
        raise InputError(f"{name}={value!r} must be at least 0 and below 1.")
    return share


def _positive_or_null(name: str, value: object) -> float | None:
    return None if value is None else positive_float(name, value)


def _figure(check: Callable[[str, object], object]) -> Any:
    return field(metadata={"check": check})


@dataclass(frozen=True)
class Profile:
    name: str
    provenance: Mapping[str, Provenance] = field(compare=False)  # by figure
    memory_gb: float | None = _figure(_positive_or_null)
    bandwidth_gb_s: float = _figure(positive_float)
    fp8_max: float | None = _figure(_positive_or_null)  # None: the device has no FP8
    block_size: int = _figure(positive_int)
    decode_graphs: int = _figure(positive_int)
    prompt_graphs: int = _figure(positive_int)
    seconds_per_graph: float = _figure(positive_float)
    gathered_block_cost: float = _figure(positive_float)
    sliced_block_cost: float = _figure(positive_float)
    hysteresis: float = _figure(_share)

    @property
    def prefers_contiguous(self) -> bool:
        """Whether slicing beats gathering on a compact cache."""
        return self.sliced_block_cost < self.gathered_block_cost

    def to_yaml(self) -> str:
        figures = {
            key: {"value": getattr(self, key), **asdict(self.provenance[key])} for key in _FIGURES
        }
        document = {"format_version": FORMAT_VERSION, "name": self.name, **figures}
        return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=96)


_FIGURES = {f.name: f.metadata["check"] for f in fields(Profile) if f.metadata}


def load_profile(name_or_path: str | PathLike[str]) -> Profile:
    """A shipped profile by name, or a user's file by path."""
    if not isinstance(name_or_path, str | PathLike):
        raise InputError(f"profile={name_or_path!r} must be a profile's name or a file's path.")
    text = fspath(name_or_path)
    if text.strip().lower() in SHIPPED:
        return _shipped(text.strip().lower())
    try:
        content = Path(text).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"Profile {text!r} is not one of {', '.join(SHIPPED)}, "
            f"and cannot be read as a file: {error.strerror}."
        ) from None
    return _parse(content, text)


@cache
def _shipped(name: str) -> Profile:
    return _parse(files("hpu_attn.configs").joinpath(f"{name}.yaml").read_bytes(), f"{name}.yaml")


class _Loader(yaml.SafeLoader):
    """PyYAML, but a repeated key is an error instead of a silent override."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise InputError(f"{key.value!r} is given again on line {key.start_mark.line + 1}.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, where 1e3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse(content: bytes, file: str) -> Profile:
    try:
        return _build(yaml.load(content, _Loader))  # Given bytes, PyYAML reads the BOM.
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise InputError(f"Profile {file} is not valid YAML: {cause}") from None
    except ValueError as error:
        raise InputError(f"Profile {file}: {error}") from None


def _build(document: Any) -> Profile:
    # The version comes first: a later format's new keys are no typos.
    if isinstance(document, dict) and "format_version" in document:
        version = positive_int("format_version", document["format_version"])
        if version > FORMAT_VERSION:
            raise InputError(
                f"format_version={version} is newer than this release reads ({FORMAT_VERSION}). "
                "Upgrade hpu_attn."
            )
    _check_keys(document, ("format_version", "name", *_FIGURES), "the file")
    values, provenance = {}, {}
    for key, check in _FIGURES.items():
        figure = document[key]
        _check_keys(figure, ("value", "basis", "source"), key)
        values[key] = check(f"{key}.value", figure["value"])
        basis = _text(f"{key}.basis", figure["basis"]).lower()
        if basis not in BASES:
            raise InputError(f"{key}.basis={figure['basis']!r} must be one of {', '.join(BASES)}.")
        provenance[key] = Provenance(basis, _text(f"{key}.source", figure["source"]))
    return Profile(name=_text("name", document["name"]).lower(), provenance=provenance, **values)


def _check_keys(mapping: object, keys: Collection[str], owner: str) -> None:
    if not isinstance(mapping, dict):
        raise InputError(f"{owner} must be a mapping of {', '.join(keys)}, not {mapping!r:.60}.")
    for key in mapping:
        if key not in keys:
            close = get_close_matches(str(key).lower(), keys, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(keys)}."
            raise InputError(f"{owner} has the unknown key {key!r}. {advice}")
    for key in keys:
        if key not in mapping:
            raise InputError(f"{owner} lacks the key {key!r}.")


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name}={value!r} must be text.")
    return value.strip()
