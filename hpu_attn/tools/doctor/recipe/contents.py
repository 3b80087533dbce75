"""What a recipe holds, and what we say of each of its flags."""

from dataclasses import dataclass, field
from typing import Literal

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.budget import Budget

# Stands in a value for what only running the file could tell. Unicode keeps it out of real text.
UNKNOWN = "\uffff"
READS_ANOTHER_FILE = "The recipe reads another file. Give that one first, with --recipe."
MOST_SERVERS = 256

Verdict = Literal["keep", "drop", "changed"]


@dataclass
class Server:
    place: str = field(compare=False)  # such as "start.sh, line 12"
    variables: dict[str, str]
    arguments: list[str] | None  # what follows `vllm serve`; None if the recipe does not say
    config_arguments: list[str] | None = None  # the flags in its file for --config, if it was given


@dataclass
class Recipe:
    servers: list[Server] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # those that a later file starts with
    config_arguments: list[str] | None = None  # the flags in a file for vLLM's --config
    budget: Budget = field(default_factory=Budget)
    _notes: dict[str, None] = field(default_factory=dict)  # a set that keeps its order

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def note_unread_server(self, place: str) -> None:
        self.note(
            f"{place}: a server's command stands here as text, and is not judged. If it is run, "
            "give it to --recipe in a file of its own."
        )

    def add_server(self, server: Server) -> None:
        """Add a server, unless one with the same variables and arguments is there already."""
        self.budget.spend(steps=len(self.servers), characters=len(server.variables))
        if server in self.servers:
            return
        if len(self.servers) == MOST_SERVERS:
            raise InputError(f"it starts more than {MOST_SERVERS} different servers.")
        self.servers.append(server)


@dataclass(frozen=True)
class Finding:
    name: str
    value: str | None  # None if it is unknown, or could be a secret
    verdict: Verdict
    reason: str
    stops_start: bool = False
