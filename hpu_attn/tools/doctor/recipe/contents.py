"""What a recipe holds, and what we say of each of its flags."""

from dataclasses import dataclass, field
from typing import Literal

# Stands in a value for what only running the file could tell. No real value can hold it.
UNKNOWN = "\0"

Verdict = Literal["keep", "drop", "changed"]


@dataclass
class Recipe:
    variables: dict[str, str] = field(default_factory=dict)
    arguments: list[str] | None = None  # what follows `vllm serve`; None without such a command
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def serve(self, arguments: list[str]) -> None:
        if self.arguments is not None:
            self.note("The recipe starts several servers. These are the flags of the last.")
        self.arguments = arguments


@dataclass(frozen=True)
class Finding:
    name: str
    value: str | None  # None if it is unknown, or could be a secret
    verdict: Verdict
    reason: str
    stops_start: bool = False
