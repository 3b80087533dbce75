"""Gives the host a default for VLLM_CONTIGUOUS_PA, from the device's profile."""

import logging
import os
import sys
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple

from hpu_attn.compat.contiguous_risks import contiguous_risks
from hpu_attn.compat.hosts import HOMES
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
    return device_for(device).runtime.profile_name()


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


def guard_contiguous(host: str, choice: Choice) -> None:
    """Check a contiguous choice against each engine's configuration, before the host acts on it.

    Where that path is not known to be right, our default gives way and a user's choice is kept with
    a warning. vllm-gaudi's platform sees the configuration first, and turns prefix caching off if
    the flag is still true. A worker sees it again, and that is the only chance with the extension
    or with a configuration that was built before any plugin had loaded.
    """
    warned: set[str] = set()

    def check(config: Any, prefix_caching: bool) -> None:
        if choice.profile and os.environ.get(FLAG) != "true":
            return  # Our default has given way already.
        if not (risks := ", ".join(contiguous_risks(host, config, prefix_caching))):
            return
        problem = f"The contiguous path of {host} may give wrong results with {risks}"
        if choice.profile:
            logger.warning("%s, so hpu_attn changes its default to %s=false.", problem, FLAG)
            os.environ[FLAG] = "false"
            forget_reading(HOMES[host])
        elif risks not in warned:
            warned.add(risks)
            logger.warning("%s. Unset %s, or set it to false.", problem, FLAG)

    # vLLM loads the platform before our plugin. If it is not loaded, another one is in charge.
    if platform := getattr(sys.modules.get(f"{host}.platform"), "HpuPlatform", None):
        check_and_update_config = platform.check_and_update_config.__func__

        @wraps(check_and_update_config)
        def in_front_end(cls: type, vllm_config: Any) -> Any:
            check(vllm_config, prefix_caching=False)
            return check_and_update_config(cls, vllm_config)

        platform.check_and_update_config = classmethod(in_front_end)

    try:
        environment: Any = import_module(f"{HOMES[host]}.environment")
        set_vllm_config = environment.set_vllm_config
    except (ModuleNotFoundError, AttributeError):
        return  # A host this old is contiguous by default, so our default changes nothing.

    @wraps(set_vllm_config)
    def in_worker(cfg: Any) -> Any:
        check(cfg, cfg.cache_config.enable_prefix_caching)
        return set_vllm_config(cfg)

    environment.set_vllm_config = in_worker
