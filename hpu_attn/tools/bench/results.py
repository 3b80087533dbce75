"""A benchmark run's results, and their versioned JSON."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError
from hpu_attn.config.files import read_at_most
from hpu_attn.tools.bench.processor import processor_name

FORMAT_VERSION = 1
QUICK_MARK = "(quick cases: the times mean little)"  # in a label
_MOST_KIB, _MOST_CELLS = 8192, 500_000
_PACKAGES = ("hpu-attn", "torch", "numpy", "vllm", "transformers", "habana-torch-plugin")


@dataclass(frozen=True)
class Timing:
    """Milliseconds: the median and the quartiles."""

    median: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        return abs(self.high - self.low) / 2 / self.median


@dataclass(frozen=True)
class Verdict:
    model: str
    dtype: str
    faster: str  # "gather", "contiguous" or "level"
    setting: str
    reason: str


@dataclass(frozen=True)
class Row:
    case: dict[str, Any]
    ms: dict[str, Timing] = field(default_factory=dict)  # by rival
    figures: dict[str, float] = field(default_factory=dict)

    @classmethod
    def with_ratios(cls, case: dict[str, Any], ms: dict[str, Timing], *ratios: str) -> "Row":
        """Each ratio is "a/b", of the rivals' medians. One whose rival did not run is left out."""
        pairs = {ratio: ratio.split("/") for ratio in ratios}
        return cls(
            case,
            ms,
            {r: ms[a].median / ms[b].median for r, (a, b) in pairs.items() if a in ms and b in ms},
        )


@dataclass(frozen=True)
class Results:
    label: str  # what ran where, or that nothing did
    estimated: bool
    created: str
    versions: dict[str, str]
    hardware: dict[str, Any]
    suites: dict[str, list[Row]]
    verdicts: list[Verdict] = field(default_factory=list)  # from the sweep

    @classmethod
    def start(cls, label: str, estimated: bool, **hardware: Any) -> "Results":
        if not estimated:
            hardware |= {"processor": processor_name(), "cores": os.cpu_count()}
        return cls(label, estimated, now(), installed_versions(), hardware, {})

    def as_json(self) -> dict[str, Any]:
        document = {"format_version": FORMAT_VERSION} | asdict(self)
        return {key: x for key, x in document.items() if x or key != "verdicts"}

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.as_json(), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            return _from_json(read_at_most(path, _MOST_KIB))
        except OSError as error:
            raise InputError(f"Results file {path} cannot be read: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"Results file {path} cannot be read: {error}") from None


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def installed_versions() -> dict[str, str]:
    installed = {d.name.lower().replace("_", "-"): d.version for d in distributions() if d.name}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"python": platform.python_version()} | versions


class _StoredTiming(msgspec.Struct, forbid_unknown_fields=True):
    median: Annotated[float, msgspec.Meta(gt=0)]
    low: float
    high: float


class _StoredRow(msgspec.Struct):
    """The names of cases, rivals and figures are open: each suite has its own."""

    case: dict[str, Any]
    ms: dict[str, _StoredTiming]
    figures: dict[str, float]

    def as_row(self) -> Row:
        ms = {rival: Timing(t.median, t.low, t.high) for rival, t in self.ms.items()}
        return Row(self.case, ms, self.figures)


class _Versioned(msgspec.Struct):
    format_version: Annotated[int, msgspec.Meta(ge=1)]


class _StoredResults(msgspec.Struct):
    label: str
    estimated: bool
    created: str
    versions: dict[str, str]
    hardware: dict[str, Any]
    suites: dict[str, Any]  # checked one by one, so that a message can name the suite
    verdicts: list[Verdict] = []


def _from_json(content: bytes) -> Results:
    document = strict_json.load(content)
    # The version comes first: a later format's differences are no faults.
    if (version := strict_json.convert(document, _Versioned).format_version) > FORMAT_VERSION:
        raise InputError(f"format_version={version} is newer than this release reads.")
    stored, suites, cells = strict_json.convert(document, _StoredResults), {}, 0
    for name, rows in stored.suites.items():
        rows = strict_json.convert(rows, list[_StoredRow], f"suites.{name}")
        suites[name] = [row.as_row() for row in rows]
        cells += len(rows) * len({key for r in rows for key in (*r.case, *r.ms, *r.figures)})
    if cells > _MOST_CELLS:
        raise InputError(f"its tables have more than {_MOST_CELLS} cells.")
    stored.suites = suites
    return Results(**msgspec.structs.asdict(stored))
