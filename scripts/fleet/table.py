"""Reads `deployments.yaml`."""

import shlex
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path

import yaml

_FILE = Path(__file__).with_name("deployments.yaml")
_LAZY_MODE = {"compile": "0", "lazy": "1"}


@dataclass(frozen=True)
class Model:
    type: str
    billions: float
    sizes: dict
    periodic: dict = field(default_factory=dict)
    tiny: dict = field(default_factory=dict)
    tower: dict = field(default_factory=dict)
    pixels: dict = field(default_factory=dict)

    def full_sizes(self):
        layers = self.sizes["num_hidden_layers"]
        by_layer = {name: list(islice(cycle(x), layers)) for name, x in self.periodic.items()}
        return self.sizes | by_layer


@dataclass(frozen=True)
class Deployment:
    name: str
    model: Model
    weights: str
    cards: int
    mode: str
    flags: str
    images: bool = False
    variables: dict = field(default_factory=dict)
    buckets: dict = field(default_factory=dict)
    cache_tokens: int | None = None

    @property
    def pools(self):
        return "--runner pooling" in self.flags

    def serve_flags(self, ranks):
        return [*shlex.split(self.flags), f"--tensor-parallel-size={ranks}"]

    def without_images(self):
        if not self.images:
            return self
        return replace(self, images=False, flags=f"{self.flags} --language-model-only")

    def environment(self):
        variables = self.variables | {"PT_HPU_LAZY_MODE": _LAZY_MODE[self.mode]}
        for axis, numbers in self.buckets.items():
            for part, number in zip(("MIN", "STEP", "MAX"), numbers, strict=True):
                variables[f"VLLM_{axis}_BUCKET_{part}"] = number
        return {name: str(value).lower() for name, value in variables.items()}


def deployments():
    """By name."""
    table = yaml.safe_load(_FILE.read_text())
    models = {name: Model(**fields) for name, fields in table["models"].items()}
    rows = [Deployment(**row | {"model": models[row["model"]]}) for row in table["deployments"]]
    return {row.name: row for row in rows}
