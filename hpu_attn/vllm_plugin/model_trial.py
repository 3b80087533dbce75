"""Tries models through start-up's own checks, in a process that reads no weights and no network."""

import os
import sys
from contextlib import redirect_stdout, suppress
from typing import NamedTuple
from unittest.mock import patch

import msgspec

from hpu_attn.config.profiles import load_profile
from hpu_attn.vllm_plugin.vocabulary import ask_vllm

_CONFIG_FILES = ("config.json", "params.json")  # The second is Mistral's own format.


class Trial(NamedTuple):
    folder: str
    flags: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    profile: str


class Outcome(NamedTuple):
    refusal: str | None = None  # as start-up words it
    obstacle: str | None = None  # why the trial says nothing


def local_folder(model: str, revision: str | None, hub_caches: list[str]) -> str | None:
    """The folder with the model's configuration. This machine's own cache is searched last."""
    from huggingface_hub import try_to_load_from_cache

    for name in _CONFIG_FILES:
        if os.path.isfile(os.path.join(os.path.expanduser(model), name)):
            return os.path.expanduser(model)
        for cache in (*map(os.path.expanduser, hub_caches), None):
            with suppress(ValueError, OSError):  # It is no name on the hub.
                found = try_to_load_from_cache(model, name, cache, revision)
                if isinstance(found, str):
                    return os.path.dirname(found)
    return None


def try_models(trials: list[Trial]) -> list[Outcome]:
    answer = ask_vllm(__name__, msgspec.json.encode(trials).decode())
    return msgspec.json.decode(answer, type=list[Outcome])


def _try(trial: Trial) -> Outcome:
    from hpu_attn.vllm_plugin.probes.dry_run import config_of, dry_run

    profile = load_profile(trial.profile)
    flags = [trial.folder, *trial.flags, "--skip-tokenizer-init"]
    with patch.dict(os.environ, trial.variables, HPU_ATTN_PROFILE=trial.profile):
        try:
            # On a card of one byte the run ends once the model is built, before its slow warm-up.
            with dry_run(config_of(flags, profile), profile, memory=1):
                return Outcome()
        except Exception as error:  # One model's failure must not lose the others' verdicts.
            cause = _cause(error)
            if "trust_remote_code" in cause:
                return Outcome(
                    obstacle="its configuration needs the model's code, which is not run"
                )
            if isinstance(error, ValueError) and not isinstance(error.__cause__, OSError):
                return Outcome(refusal=cause)
            return Outcome(obstacle=f"{type(error).__name__}: {cause}")


def _cause(error: Exception) -> str:
    from pydantic import ValidationError

    text = str(error)
    if isinstance(error, ValidationError):  # Its own text holds all of the input.
        text = " ".join(detail["msg"] for detail in error.errors())
    return " ".join(text.removeprefix("Value error, ").split())


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        outcomes = list(map(_try, msgspec.json.decode(sys.stdin.read(), type=list[Trial])))
    print(msgspec.json.encode(outcomes).decode())
