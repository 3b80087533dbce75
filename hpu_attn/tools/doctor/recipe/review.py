"""Goes through a whole recipe, server by server."""

import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN, Finding, Recipe, Server
from hpu_attn.tools.doctor.recipe.files import read_recipe
from hpu_attn.tools.doctor.recipe.graphs import Graphs, count_graphs
from hpu_attn.tools.doctor.recipe.models import ModelVerdict, trial_of
from hpu_attn.tools.doctor.recipe.serve_flags import (
    check_typography,
    judge_flag,
    parse_flags,
    split_flags,
)
from hpu_attn.tools.doctor.recipe.variables import BUCKET_FLAGS, OF_THE_CONTAINER, judge_variable
from hpu_attn.vllm_plugin import model_trial, vocabulary
from hpu_attn.vllm_plugin.model_trial import Outcome, Trial


@dataclass
class ServerReview:
    place: str = field(compare=False)
    flags: list[Finding] = field(default_factory=list)
    model: ModelVerdict | None = None
    graphs: Graphs | None = None
    problems: list[str] = field(default_factory=list)  # what would stop it from starting


@dataclass
class Review:
    servers: list[ServerReview]
    flags: list[Finding]  # of all the servers
    graphs: Graphs | None  # of the last server


def review_recipe(recipe: Recipe, typed: list[str], asked: bool = True) -> Review:
    """`typed` are more flags of `vllm serve`, which outrank the recipe's. It adds to the notes.

    Unless the user `asked` for this review, it keeps to the variables that are plainly a server's.
    """
    reviewer = _Reviewer(recipe, typed, asked)
    reviews = [reviewer.review(server) for server in recipe.servers]
    reviewer.try_models()
    servers: list[ServerReview] = []
    for review in reviews:
        # A loop or a branch may give one command several times, with the same verdicts.
        if not any(review == other and review.place == other.place for other in servers):
            servers.append(review)
    findings = dict.fromkeys(finding for server in servers for finding in server.flags)
    return Review(servers, list(findings), servers[-1].graphs)


class _Reviewer:
    def __init__(self, recipe: Recipe, typed: list[str], asked: bool) -> None:
        self._note = recipe.note
        self._typed = typed
        self._asked = asked
        self._vllm_variables = vocabulary.variables()
        self._vllm_flags: Collection[str] | None = None
        self._has_asked_vllm = False
        self._trials: dict[Trial, list[ServerReview]] = {}
        self._graphs: dict[object, Graphs] = {}

    def review(self, server: Server) -> ServerReview:
        review = ServerReview(server.place)
        variables = {name: text for name, text in server.variables.items() if text.strip()}
        self._judge_variables(variables, review)
        stopping = {finding.name for finding in review.flags if finding.stops_start}
        usable = {
            name: text
            for name, text in variables.items()
            if UNKNOWN not in text and name not in stopping
        }

        words = [*(server.arguments or []), *self._typed]
        implied: list[str] = []
        # Beside a command, these would be only the script's own variables.
        if server.arguments is None and server.config_arguments is None and self._asked:
            implied = _container_flags(variables, review)
            words = [*_extra_args(variables), *words]
            if not words and not implied:
                self._note(f"{server.place} shows no vllm serve, so only its variables are judged.")
        model = words[0] if words and not words[0].startswith("-") else None
        words = self._with_config(server, words)
        flags = parse_flags(words, self._vllm_flags)
        review.flags += [judge_flag(name, text, self._vllm_flags) for name, text in flags.items()]
        self._note_unknowns(server, variables | flags, words, review)

        refused = [finding.name for finding in review.flags if finding.stops_start]
        if refused:
            review.problems.append(f"The server would not start, because of {', '.join(refused)}.")
        if not self._asked and usable.keys().isdisjoint(BUCKET_FLAGS):
            return review
        words = implied + words
        flags = parse_flags(words, self._vllm_flags)
        profile = self._profile_name(usable)
        try:
            review.graphs = self._count_graphs(usable, flags, profile)
        except InputError as error:
            review.problems.append(str(error))
            return review
        if words:
            self._plan_trial(model or flags.get("--model"), words, usable, profile, review)
        return review

    def try_models(self) -> None:
        """All in one process, since it takes long to start."""
        if not self._trials:
            return
        try:
            outcomes = model_trial.try_models(list(self._trials))
        except InputError as error:
            outcomes = [Outcome(obstacle=str(error))] * len(self._trials)
        for reviews, outcome in zip(self._trials.values(), outcomes, strict=True):
            for review in reviews:
                if outcome.refusal:
                    review.model = ModelVerdict("refused", outcome.refusal)
                    review.problems.append("The server would not start with its model.")
                elif outcome.obstacle:
                    review.model = ModelVerdict("not checked", outcome.obstacle)
                else:
                    review.model = ModelVerdict("served", "start-up accepts its configuration")

    def _judge_variables(self, variables: dict[str, str], review: ServerReview) -> None:
        may_be_lazy = variables.get("PT_HPU_LAZY_MODE", "0") != "0"
        for name, text in variables.items():
            if finding := judge_variable(name, text, self._vllm_variables, may_be_lazy):
                review.flags.append(finding)
        if "HPU_ATTN_DROP_IN" in variables:
            self._note("This is for our worker. Under the drop-in, vllm-gaudi keeps its flags.")

    def _with_config(self, server: Server, words: list[str]) -> list[str]:
        """The words, after the flags in the file of --config."""
        check_typography(words)
        config = server.config_arguments
        if config or any(word.startswith("-") for word in words):
            self._ask_for_flags()
        path = parse_flags(words, self._vllm_flags).get("--config")
        if config is None and path and os.path.isfile(path):
            config = read_recipe([path]).config_arguments
        elif config is None and path:
            self._note("The file of --config is not here. Give it too, with --recipe.")
        # vLLM leaves out a switch that is false, unless it has a --no- form.
        known = self._vllm_flags or ()
        kept = [
            word
            for word in config or ()
            if not word.startswith("--no-") or word.replace("_", "-") in known
        ]
        return kept + words

    def _ask_for_flags(self) -> None:
        if self._has_asked_vllm:
            return
        self._has_asked_vllm = True
        try:
            self._vllm_flags = vocabulary.serve_flags()
        except InputError as error:
            self._note(f"The names of vLLM's flags were not checked. {error}")

    def _note_unknowns(
        self, server: Server, values: dict[str, str], words: list[str], review: ServerReview
    ) -> None:
        judged = {finding.name for finding in review.flags}
        if unknown := [name for name, text in values.items() if UNKNOWN in text and name in judged]:
            self._note(f"Only running the recipe would give the value of {', '.join(unknown)}.")
        for index, word in enumerate(words[1:]):
            follows_flag = words[index].startswith("-") and "=" not in words[index]
            is_value = follows_flag and not word.startswith("-")
            if word.lstrip("-").startswith(UNKNOWN) and not is_value:
                self._note(f"{server.place}: only running it would give some of its arguments.")

    def _profile_name(self, variables: dict[str, str]) -> str:
        name = variables.get("HPU_ATTN_PROFILE") or os.environ.get("HPU_ATTN_PROFILE", "")
        if name.strip():
            return name.strip()
        self._note(
            "The count of graphs assumes a Gaudi 3. For a Gaudi 2, set HPU_ATTN_PROFILE=gaudi2."
        )
        return "gaudi3"

    def _count_graphs(
        self, variables: dict[str, str], flags: dict[str, str], profile: str
    ) -> Graphs:
        """Servers often differ only in what has no bearing on their graphs, such as the port."""
        settings = [item for item in variables.items() if item[0].startswith(("VLLM_", "HPU_"))]
        sizes = [item for item in flags.items() if item[0] not in ("--port", "--model")]
        key = (*settings, *sizes)
        if key not in self._graphs:
            self._graphs[key] = count_graphs(variables, flags, load_profile(profile))
        return self._graphs[key]

    def _plan_trial(
        self,
        model: str | None,
        words: list[str],
        variables: dict[str, str],
        profile: str,
        review: ServerReview,
    ) -> None:
        if self._vllm_variables is None:
            review.model = ModelVerdict("not checked", "vLLM is not installed")
            return
        refused = {finding.name for finding in review.flags if finding.stops_start}
        trial = trial_of(model, split_flags(words, self._vllm_flags), refused, variables, profile)
        if isinstance(trial, ModelVerdict):
            review.model = trial
        else:
            self._trials.setdefault(trial, []).append(review)


def _container_flags(variables: dict[str, str], review: ServerReview) -> list[str]:
    """Judge the variables that vllm-gaudi's container turns into flags, and return those flags."""
    words = []
    for name, flag in OF_THE_CONTAINER.items():
        if name in variables:
            reason = f"only vllm-gaudi's container reads it: give {flag} to hpu-attn serve"
            review.flags.append(Finding(name, None, "changed", reason))
            if " " not in flag:  # The others are advice, and not one flag.
                words += [flag, variables[name]]
    return words


def _extra_args(variables: dict[str, str]) -> list[str]:
    try:
        return shlex.split(variables.get("EXTRA_ARGS", ""))
    except ValueError:
        raise InputError("A quote in the recipe's EXTRA_ARGS is never closed.") from None
