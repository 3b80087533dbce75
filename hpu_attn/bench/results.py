"""A benchmark run's results, and their versioned JSON."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hpu_attn.errors import InputError, finite_float, positive_int

FORMAT_VERSION = 1
_PACKAGES = ("hpu-attn", "torch", "numpy", "vllm", "transformers", "habana-torch-plugin")


@dataclass(frozen=True)
class Timing:
    """Milliseconds: the median and the quartiles."""

    median: float
    low: float
    high: float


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

    @classmethod
    def start(cls, label: str, estimated: bool, **hardware: Any) -> "Results":
        installed = {d.name.lower().replace("_", "-"): d.version for d in distributions() if d.name}
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        if not estimated:
            hardware |= {"processor": processor_name(), "cores": os.cpu_count()}
        created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return cls(
            label,
            estimated,
            created,
            {"python": platform.python_version()} | versions,
            hardware,
            {},
        )

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | asdict(self)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.as_json(), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())  # Given bytes, json reads the BOM.
            version = positive_int("format_version", document["format_version"])
            if version > FORMAT_VERSION:
                raise InputError(f"format_version={version} is newer than this release reads")
            suites = {
                name: [
                    Row(dict(row["case"]), _timings(row["ms"]), _numbers(row["figures"]))
                    for row in rows
                ]
                for name, rows in document["suites"].items()
            }
            label, estimated, created = (document[key] for key in ("label", "estimated", "created"))
            if not isinstance(label, str):
                raise InputError(f"label={label!r} must be text")
            facts = dict(document["versions"]), dict(document["hardware"])
            return cls(label, estimated, created, *facts, suites)
        except KeyError as error:
            raise InputError(f"Results file {path} lacks the key {error}.") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"Results file {path} cannot be read: {error}") from None


def _numbers(mapping: dict[str, Any]) -> dict[str, float]:
    return {name: finite_float(name, value) for name, value in mapping.items()}


def _timings(mapping: dict[str, Any]) -> dict[str, Timing]:
    return {name: Timing(**_numbers(timing)) for name, timing in mapping.items()}


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()
