"""Gives the host a default for VLLM_CONTIGUOUS_PA, from the device's profile."""

import logging
import os
import sys
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple

from hpu_attn.device import habana
from hpu_attn.device.registry import device_for
from hpu_attn.errors import InputError
from hpu_attn.profiles import load_profile
from hpu_attn.settings import Settings

FLAG = "VLLM_CONTIGUOUS_PA"
# Workers inherit the flag. This tells them that a profile set it, not the user.
MARK = "HPU_ATTN_PATH_SET_BY"

# Under vLLM's logger, since nothing else prints information in the host's process.
logger = logging.getLogger("vllm.hpu_attn")


class Choice(NamedTuple):
    contiguous: bool | None  # None: the host keeps its own default
    profile: str | None = None  # None: the user chose
    problem: str | None = None

    def __str__(self) -> str:
        if self.contiguous is None:
            return f"its own default for {FLAG}: {self.problem}"
        source = f"from the {self.profile} profile" if self.profile else "as set"
        effect = ", which excludes prefix caching" if self.contiguous else ""
        return f"{FLAG}={str(self.contiguous).lower()} {source}{effect}."


def choose() -> Choice:
    """The user's flag, or else the path that is cheaper on a compact cache."""
    # The other flags are the host's to judge.
    names = (FLAG, "HPU_ATTN_PROFILE", "HPU_ATTN_DEVICE")
    settings = Settings.from_env({name: os.environ.get(name, "") for name in names})
    if settings.contiguous is not None:
        return Choice(settings.contiguous, os.environ.get(MARK))
    try:
        name = settings.profile or _own_profile(settings.device)
    except InputError as error:  # Such as a front end on a machine without a card.
        return Choice(None, problem=str(error))
    profile = load_profile(name)
    return Choice(profile.prefers_contiguous, profile.name)


def _own_profile(device: str | None) -> str:
    device = device or ("hpu" if habana.is_installed() else "cpu")
    if device == "hpu":
        habana.load(set_defaults=False)  # The PT_HPU_* values are the host's to set.
    return device_for(device).profile_name()


def publish(choice: Choice) -> None:
    """Set the flag, in words that the host reads as we do: it takes "auto" or " 1" for false."""
    if choice.contiguous is None:
        os.environ.pop(FLAG, None)
    elif choice.profile:
        os.environ.update({FLAG: str(choice.contiguous).lower(), MARK: choice.profile})
    else:
        os.environ[FLAG] = os.environ[FLAG].strip()


def forget_reading(home: str) -> None:
    """The host keeps its first reading of a flag, which may have come before ours was set."""
    runtime = sys.modules.get(f"{home}.runtime")
    if runtime and hasattr(runtime, "clear_config"):
        runtime.clear_config()


def yield_to_prefix_caching(home: str) -> None:
    """Take back a contiguous default in a worker whose engine has prefix caching on.

    The host's contiguous path is wrong for shared blocks. vllm-gaudi turns prefix caching off if it
    sees the flag while the engine is configured, which can be before any plugin has loaded. The
    extension lets the flag override its own check. A worker shows its host the engine's
    configuration before it reads the flag, so that is where we look.
    """
    try:
        environment: Any = import_module(f"{home}.environment")
        set_vllm_config = environment.set_vllm_config
    except (ModuleNotFoundError, AttributeError):
        return  # A host this old is contiguous by default, so our default changes nothing.

    @wraps(set_vllm_config)
    def checked(cfg: Any) -> Any:
        if cfg.cache_config.enable_prefix_caching and os.environ.get(FLAG) == "true":
            logger.warning(
                "Prefix caching is on, so hpu_attn changes its default to %s=false.", FLAG
            )
            os.environ[FLAG] = "false"
            forget_reading(home)
        return set_vllm_config(cfg)

    environment.set_vllm_config = checked
