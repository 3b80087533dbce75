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
from hpu_attn.config.fields import check_version, convert
from hpu_attn.config.files import read_at_most
from hpu_attn.tools.bench.processor import processor_name

FORMAT_VERSION = 1
QUICK_MARK = "(quick cases: the times mean little)"  # in a label
_MOST_KIB = 8192
_MOST_CELLS = 500_000
_PACKAGES = ("hpu-attn", "torch", "numpy", "vllm", "transformers", "habana-torch-plugin")


@dataclass(frozen=True)
class Timing:
    """Milliseconds: the median and the quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def exactly(cls, ms: float) -> "Timing":
        """Make an estimate's timing, which has no noise."""
        return cls(ms, ms, ms)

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
        figures = {}
        for ratio in ratios:
            above, below = ratio.split("/")
            if above in ms and below in ms:
                figures[ratio] = ms[above].median / ms[below].median
        return cls(case, ms, figures)

    def with_estimates(self, seconds: dict[str, float]) -> "Row":
        """Add what the model of time expects of these rivals, and how far each is from that."""
        figures = dict(self.figures)
        for rival, estimate in seconds.items():
            figures[f"{rival} estimate"] = 1000 * estimate
            if estimate > 0:
                figures[f"{rival}/estimate"] = self.ms[rival].median / (1000 * estimate)
        return Row(self.case, self.ms, figures)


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
        if not self.verdicts:
            del document["verdicts"]
        return document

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
    """Each suite has its own names of cases, rivals and figures."""

    case: dict[str, Any]
    ms: dict[str, object]
    figures: dict[str, object]

    def as_row(self, path: str) -> Row:
        """The values are checked one by one, so that a message can name the rival or figure."""
        row = Row(self.case)
        for rival, value in self.ms.items():
            timing = convert(value, _StoredTiming, f"{path}.ms.{rival}")
            row.ms[rival] = Timing(timing.median, timing.low, timing.high)
        for name, value in self.figures.items():
            row.figures[name] = convert(value, float, f"{path}.figures.{name}")
        return row


class _StoredResults(msgspec.Struct):
    label: str
    estimated: bool
    created: str
    versions: dict[str, str]
    hardware: dict[str, Any]
    suites: dict[str, object]  # checked one by one, so that a message can name the suite
    verdicts: list[Verdict] = []


def _from_json(content: bytes) -> Results:
    document = strict_json.load(content)
    check_version(document, FORMAT_VERSION)
    stored = convert(document, _StoredResults)
    suites = {}
    cells = 0
    for name, value in stored.suites.items():
        rows = convert(value, list[_StoredRow], f"suites.{name}")
        suites[name] = [row.as_row(f"suites.{name}[{i}]") for i, row in enumerate(rows)]
        columns = {key for row in rows for key in (*row.case, *row.ms, *row.figures)}
        cells += len(rows) * len(columns)
    if cells > _MOST_CELLS:
        raise InputError(f"its tables have more than {_MOST_CELLS} cells.")
    return Results(
        label=stored.label,
        estimated=stored.estimated,
        created=stored.created,
        versions=stored.versions,
        hardware=stored.hardware,
        suites=suites,
        verdicts=stored.verdicts,
    )
