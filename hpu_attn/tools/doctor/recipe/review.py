"""Goes through a whole recipe."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN, Finding, Recipe
from hpu_attn.tools.doctor.recipe.files import read_recipe
from hpu_attn.tools.doctor.recipe.graphs import count_graphs
from hpu_attn.tools.doctor.recipe.serve_flags import judge_flag, parse_flags
from hpu_attn.tools.doctor.recipe.variables import BUCKET_FLAGS, OF_THE_CONTAINER, judge_variable
from hpu_attn.vllm_plugin import vocabulary


@dataclass
class Review:
    flags: list[Finding] = field(default_factory=list)
    graphs: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what would stop the server from starting

    def summary(self) -> dict[str, Any]:
        return {"flags": [asdict(finding) for finding in self.flags], "graphs": self.graphs}


def review_recipe(recipe: Recipe, typed: list[str], asked: bool = True) -> Review:
    """`typed` are further flags of `vllm serve`, which outrank the recipe's.

    Unless the user `asked` for this review, it keeps to the variables that are plainly a server's.
    """
    review = Review(notes=list(recipe.notes))
    variables = {name: text for name, text in recipe.variables.items() if text.strip()}
    of_vllm = vocabulary.variables()
    review.flags += filter(None, (judge_variable(*item, of_vllm) for item in variables.items()))
    stopping = {finding.name for finding in review.flags if finding.stops_start}
    readable = {
        x: text for x, text in variables.items() if UNKNOWN not in text and x not in stopping
    }

    words, implied = [*(recipe.arguments or []), *typed], {}
    # Beside a command these are only the script's variables.
    if recipe.arguments is None and asked:
        for name in filter(variables.__contains__, OF_THE_CONTAINER):
            flag = OF_THE_CONTAINER[name]
            reason = f"only vllm-gaudi's container reads it: give {flag} to hpu-attn serve"
            review.flags.append(Finding(name, None, "changed", reason))
            implied[flag] = variables[name]
        with suppress(ValueError):
            words = [*shlex.split(variables.get("EXTRA_ARGS", "")), *words]
    flags = _review_serve_flags(words, review)

    judged = {finding.name for finding in review.flags}
    if unknown := [x for x, text in (variables | flags).items() if UNKNOWN in text and x in judged]:
        review.notes.append(
            f"Only running the recipe would give the value of {', '.join(unknown)}."
        )
    if "HPU_ATTN_DROP_IN" in variables:
        review.notes.append(
            "This is for our worker. Under the drop-in, vllm-gaudi keeps its flags."
        )
    if refused := [finding.name for finding in review.flags if finding.stops_start]:
        review.problems.append(f"The server would not start, because of {', '.join(refused)}.")
    if asked or readable.keys() & BUCKET_FLAGS:
        try:
            name = readable.get("HPU_ATTN_PROFILE") or os.environ.get("HPU_ATTN_PROFILE", "")
            profile = load_profile(name.strip() or "gaudi3")
            if not name.strip():
                review.notes.append(
                    "The count of graphs assumes a Gaudi 3. For a Gaudi 2, set "
                    "HPU_ATTN_PROFILE=gaudi2."
                )
            review.graphs = count_graphs(readable, implied | flags, profile)
        except InputError as error:
            review.problems.append(str(error))
    return review


def _review_serve_flags(words: list[str], review: Review) -> dict[str, str]:
    if not any(word.startswith("-") for word in words):
        return {}
    try:
        of_vllm = vocabulary.serve_flags()
    except InputError as error:
        of_vllm = None
        review.notes.append(f"The names of vLLM's flags were not checked. {error}")
    flags = parse_flags([*_from_config(parse_flags(words, of_vllm), review), *words], of_vllm)
    review.flags += [judge_flag(*item, of_vllm) for item in flags.items()]
    return flags


def _from_config(flags: dict[str, str], review: Review) -> Iterator[str]:
    if "--config" not in flags:
        return
    if UNKNOWN not in flags["--config"] and os.path.isfile(flags["--config"]):
        yield from read_recipe([flags["--config"]]).arguments or ()
    else:
        review.notes.append("The file of --config is not here. Give it last, with --recipe.")
