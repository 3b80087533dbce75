"""Device profiles: versioned YAML in which every figure names its source."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.resources import files
from os import PathLike, fspath
from typing import Annotated, Generic, TypeVar

import msgspec
import yaml

from hpu_attn.config import strict_yaml
from hpu_attn.config.errors import InputError
from hpu_attn.config.fields import Positive, check_version, convert
from hpu_attn.config.files import read_at_most

FORMAT_VERSION = 3  # Version 2 lacks the `_TIME_FIGURES`, and 1 also the keys that are optional.
SHIPPED = ("cpu", "gaudi1", "gaudi2", "gaudi3")
_BASES = ("published", "measured", "estimated")
_MOST_KIB = 64
_TIME_FIGURES = (
    "matrix_tflops",
    "fp8_tflops",
    "attention_tflops",
    "tile_tokens",
    "launch_us",
    "collective_us",
    "link_gb_s",
    "experts_us",
    "fp8_experts_us",
    "expert_passes",
)


@dataclass(frozen=True)
class Provenance:
    basis: str  # one of _BASES
    source: str


@dataclass(frozen=True)
class Profile:
    name: str
    provenance: Mapping[str, Provenance] = field(compare=False)  # by figure
    memory_gb: float | None
    bandwidth_gb_s: float
    fp8_max: float | None  # None: the device has no FP8
    block_size: int
    decode_graphs: int
    prompt_graphs: int
    seconds_per_graph: float
    gathered_block_cost: float
    sliced_block_cost: float
    hysteresis: float
    # With the bandwidth, these are the constants of `cost/card_time.py`.
    matrix_tflops: float  # of a large product in bfloat16
    fp8_tflops: float | None  # None: FP8 is multiplied no faster
    attention_tflops: float  # of dense attention after a context, with its softmax
    tile_tokens: int  # The matrix engine rounds a product's rows up to a multiple of this.
    launch_us: float  # of one graph
    collective_us: float  # of a small all-reduce, without the launch of the graph that it ends
    link_gb_s: float  # from one card to one other, in one direction
    experts_us: float  # of one call of the experts' operator, beside its products
    fp8_experts_us: float  # likewise, for FP8 experts
    expert_passes: float  # that this operator makes over all hidden states, for each chosen expert
    # What the portable kernel pays to read a block once for many readers, and for each query that
    # meets it: by plain operators, and by FusedSDPA. None leaves it to the cost meter's count.
    shared_block_cost: float | None = None
    shared_query_cost: float | None = None
    sdpa_shared_block_cost: float | None = None
    sdpa_shared_query_cost: float | None = None
    # How and where it was measured.
    calibration: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def prefers_contiguous(self) -> bool:
        """Whether slicing beats gathering on a compact cache."""
        return self.sliced_block_cost < self.gathered_block_cost

    def to_document(self) -> dict[str, object]:
        """What its file holds, which `profile_from` reads back."""
        document: dict[str, object] = {"format_version": FORMAT_VERSION, "name": self.name}
        if self.calibration:
            document["calibration"] = dict(self.calibration)
        for key in _File.__struct_fields__:
            if key in self.provenance:
                document[key] = {"value": getattr(self, key), **asdict(self.provenance[key])}
        return document

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_document(), sort_keys=False, allow_unicode=True, width=96)


_Value = TypeVar("_Value")
_AboveZero = Annotated[float, msgspec.Meta(gt=0)]
_Cost = Annotated[float, msgspec.Meta(ge=0)]
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_Text = Annotated[str, msgspec.Meta(pattern=r"\S")]


class _Figure(msgspec.Struct, Generic[_Value], forbid_unknown_fields=True):
    value: _Value
    basis: str
    source: _Text


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    name: _Text
    memory_gb: _Figure[_AboveZero | None]
    bandwidth_gb_s: _Figure[_AboveZero]
    fp8_max: _Figure[_AboveZero | None]
    block_size: _Figure[Positive]
    decode_graphs: _Figure[Positive]
    prompt_graphs: _Figure[Positive]
    seconds_per_graph: _Figure[_AboveZero]
    gathered_block_cost: _Figure[_AboveZero]
    sliced_block_cost: _Figure[_AboveZero]
    hysteresis: _Figure[_Share]
    matrix_tflops: _Figure[_AboveZero] | None = None
    fp8_tflops: _Figure[_AboveZero | None] | None = None
    attention_tflops: _Figure[_AboveZero] | None = None
    tile_tokens: _Figure[Positive] | None = None
    launch_us: _Figure[_Cost] | None = None
    collective_us: _Figure[_Cost] | None = None
    link_gb_s: _Figure[_AboveZero] | None = None
    experts_us: _Figure[_Cost] | None = None
    fp8_experts_us: _Figure[_Cost] | None = None
    expert_passes: _Figure[_Cost] | None = None
    shared_block_cost: _Figure[_Cost | None] | None = None
    shared_query_cost: _Figure[_Cost | None] | None = None
    sdpa_shared_block_cost: _Figure[_Cost | None] | None = None
    sdpa_shared_query_cost: _Figure[_Cost | None] | None = None
    calibration: dict[object, object] = {}  # YAML may have read a note as a number or a date.


def load_profile(name_or_path: str | PathLike[str]) -> Profile:
    """Load a shipped profile by its name, or a user's file by its path."""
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
    content = files("hpu_attn.configs").joinpath(f"{name}.yaml").read_bytes()
    return profile_from(strict_yaml.load(content))


def profile_from(document: object) -> Profile:
    """Check what a profile's file holds, and build the profile."""
    check_version(document, FORMAT_VERSION)
    file = convert(document, _File)
    values = {}
    provenance = {}
    for key, figure in msgspec.structs.asdict(file).items():
        if not isinstance(figure, _Figure):
            continue
        if figure.value == math.inf:
            raise InputError(f"{key}.value=inf must be a finite number.")
        basis = figure.basis.strip().lower()
        if basis not in _BASES:
            raise InputError(f"{key}.basis={figure.basis!r} must be one of {', '.join(_BASES)}.")
        values[key] = figure.value
        provenance[key] = Provenance(basis, figure.source.strip())
    for key in _TIME_FIGURES:
        if key in values:
            continue
        if file.format_version >= 3:
            raise InputError(f"the file lacks the key {key!r}.")
        nearest = _nearest_shipped(file)
        values[key] = getattr(nearest, key)
        source = f"Format {file.format_version} lacks it, so it is the {nearest.name} profile's"
        provenance[key] = Provenance("estimated", source)
    notes = {}
    for topic, note in file.calibration.items():
        if isinstance(note, dict | list):
            raise InputError(f"calibration.{topic}={note!r:.60} must be text.")
        notes[str(topic)] = str(note)
    return Profile(file.name.strip().lower(), provenance, calibration=notes, **values)


def _nearest_shipped(file: _File) -> Profile:
    """That of the file's name, or else of a device of its kind with the nearest bandwidth."""
    name = file.name.strip().lower()
    if name in SHIPPED:
        return _shipped(name)
    if file.memory_gb.value is None:
        return _shipped("cpu")
    cards = [_shipped(name) for name in SHIPPED if name != "cpu"]
    bandwidth = math.log(file.bandwidth_gb_s.value)
    return min(cards, key=lambda card: abs(math.log(card.bandwidth_gb_s) - bandwidth))
