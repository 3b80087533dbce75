"""Device profiles: versioned YAML in which every figure names its source."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from importlib.resources import files
from os import PathLike, fspath
from typing import Any

import yaml

from hpu_attn.config import strict_yaml
from hpu_attn.config.errors import (
    InputError,
    advice_on_name,
    finite_float,
    positive_float,
    positive_int,
)
from hpu_attn.config.files import read_at_most

FORMAT_VERSION = 2  # Version 1 lacks the keys that are optional.
SHIPPED = ("cpu", "gaudi1", "gaudi2", "gaudi3")
BASES = ("published", "measured", "estimated")
_MOST_KIB = 64


@dataclass(frozen=True)
class Provenance:
    basis: str  # one of BASES
    source: str


def _share(name: str, value: object) -> float:
    if not 0 <= (share := finite_float(name, value)) < 1:
        raise InputError(f"{name}={value!r} must be at least 0 and below 1.")
    return share


def _count(name: str, value: object) -> int:
    if (count := positive_int(name, value)) >= 2**31:
        raise InputError(f"{name} must be below {2**31}.")
    return count


def _positive_or_null(name: str, value: object) -> float | None:
    return None if value is None else positive_float(name, value)


def _cost_or_null(name: str, value: object) -> float | None:
    if value is not None and finite_float(name, value) < 0:
        raise InputError(f"{name}={value!r} must be at least 0.")
    return None if value is None else finite_float(name, value)


def _optional_cost() -> Any:
    return field(default=None, metadata={"check": _cost_or_null})


def _figure(check: Callable[[str, object], object]) -> Any:
    return field(metadata={"check": check})


@dataclass(frozen=True)
class Profile:
    name: str
    provenance: Mapping[str, Provenance] = field(compare=False)  # by figure
    memory_gb: float | None = _figure(_positive_or_null)
    bandwidth_gb_s: float = _figure(positive_float)
    fp8_max: float | None = _figure(_positive_or_null)  # None: the device has no FP8
    block_size: int = _figure(_count)
    decode_graphs: int = _figure(_count)
    prompt_graphs: int = _figure(_count)
    seconds_per_graph: float = _figure(positive_float)
    gathered_block_cost: float = _figure(positive_float)
    sliced_block_cost: float = _figure(positive_float)
    hysteresis: float = _figure(_share)
    # What the portable kernel pays to read a block once for many readers, and for each query that
    # meets it: by plain operators, and by FusedSDPA. None leaves it to the cost meter's count.
    shared_block_cost: float | None = _optional_cost()
    shared_query_cost: float | None = _optional_cost()
    sdpa_shared_block_cost: float | None = _optional_cost()
    sdpa_shared_query_cost: float | None = _optional_cost()
    # How and where it was measured.
    calibration: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def prefers_contiguous(self) -> bool:
        """Whether slicing beats gathering on a compact cache."""
        return self.sliced_block_cost < self.gathered_block_cost

    def to_document(self) -> dict[str, object]:
        figures = {
            key: {"value": getattr(self, key), **asdict(self.provenance[key])}
            for key in _FIGURES
            if key in self.provenance
        }
        how = {"calibration": dict(self.calibration)} if self.calibration else {}
        return {"format_version": FORMAT_VERSION, "name": self.name, **how, **figures}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_document(), sort_keys=False, allow_unicode=True, width=96)


_FIGURES = {f.name: f.metadata["check"] for f in fields(Profile) if f.metadata}
_OPTIONAL = (*(f.name for f in fields(Profile) if f.default is None), "calibration")


def load_profile(name_or_path: str | PathLike[str]) -> Profile:
    """A shipped profile by name, or a user's file by path."""
    if not isinstance(name_or_path, str | PathLike):
        raise InputError(f"profile={name_or_path!r} must be a profile's name or a file's path.")
    text = fspath(name_or_path)
    if text.strip().lower() in SHIPPED:
        return _shipped(text.strip().lower())
    try:
        return profile_from(strict_yaml.load(read_at_most(text, _MOST_KIB)))
    except OSError as error:
        raise InputError(
            f"Profile {text!r} is not one of {', '.join(SHIPPED)}, "
            f"and cannot be read as a file: {error.strerror}."
        ) from None
    except InputError as error:
        raise InputError(f"Profile {text}: {error}") from None


@cache
def _shipped(name: str) -> Profile:
    return profile_from(
        strict_yaml.load(files("hpu_attn.configs").joinpath(f"{name}.yaml").read_bytes())
    )


def profile_from(document: Any) -> Profile:
    # The version comes first: a later format's new keys are no typos.
    if isinstance(document, dict) and "format_version" in document:
        version = _number(_count, "format_version", document["format_version"])
        if version > FORMAT_VERSION:
            raise InputError(
                f"format_version={version} is newer than this release reads ({FORMAT_VERSION}). "
                "Upgrade hpu_attn."
            )
    _check_keys(document, ("format_version", "name", *_FIGURES, "calibration"), "the file")
    values, provenance = {"calibration": _notes(document.get("calibration", {}))}, {}
    for key in filter(document.__contains__, _FIGURES):
        figure, check = document[key], _FIGURES[key]
        _check_keys(figure, ("value", "basis", "source"), key)
        values[key] = _number(check, f"{key}.value", figure["value"])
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
            advice = advice_on_name(str(key), keys)
            raise InputError(f"{owner} has the unknown key {key!r}. {advice}")
    for key in keys:
        if key not in mapping and key not in _OPTIONAL:
            raise InputError(f"{owner} lacks the key {key!r}.")


def _notes(mapping: object) -> Any:
    if not isinstance(mapping, dict) or any(isinstance(x, dict | list) for x in mapping.values()):
        raise InputError(f"calibration must be a mapping of names to text, not {mapping!r:.60}.")
    return {str(key): str(value) for key, value in mapping.items()}


def _number(check: Callable[[str, object], Any], name: str, value: object) -> Any:
    if isinstance(value, str):
        raise InputError(
            f"{name}={value!r:.60} is text. Write a number such as 3700 or 1.5, "
            "without quotes, commas, spaces or a unit."
        )
    return check(name, value)


def _text(name: str, value: object) -> str:
    if value is None or not str(value).strip():
        raise InputError(f"{name} is empty.")
    if not isinstance(value, str):
        raise InputError(f"{name}={value!r:.60} must be text. Put it in quotes.")
    return value.strip()
