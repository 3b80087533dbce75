"""Gives the host a default for VLLM_CONTIGUOUS_PA, and refuses a value that would be wrong."""

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any, NamedTuple

from hpu_attn.compat.contiguous_risks import ALIBI, doubtful_features, wrong_features
from hpu_attn.compat.hosts import HOMES
from hpu_attn.compat.level import logger
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.device import habana
from hpu_attn.device.registry import device_for

FLAG = "VLLM_CONTIGUOUS_PA"
# Workers inherit the flag. This tells them that a profile set it, not the user.
MARK = "HPU_ATTN_PATH_SET_BY"


class Choice(NamedTuple):
    contiguous: bool | None  # None: the host keeps its own default
    profile: str | None = None  # None: the user chose
    problem: str | None = None

    def __str__(self) -> str:
        if self.contiguous is None:
            return f"its own default for {FLAG}: {self.problem}"
        if self.contiguous and self.profile:
            return f"{FLAG}=true from the {self.profile} profile only if prefix caching is off."
        source = f"from the {self.profile} profile" if self.profile else "as set"
        effect = ", which excludes prefix caching" if self.contiguous else ""
        return f"{FLAG}={str(self.contiguous).lower()} {source}{effect}."


def choose() -> Choice:
    """The user's flag, or else the path that is cheaper on a compact cache."""
    # The other flags are the host's to judge.
    names = (FLAG, "HPU_ATTN_PROFILE", "HPU_ATTN_DEVICE")
    settings = Settings.from_env({name: os.environ.get(name, "") for name in names})
    if settings.contiguous is not None and MARK not in os.environ:
        return Choice(settings.contiguous)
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
    elif choice.profile:  # The gather path suits every engine, and none has been seen yet.
        os.environ.update({FLAG: "false", MARK: choice.profile})
    else:
        os.environ[FLAG] = os.environ[FLAG].strip()


def forget_reading(home: str) -> None:
    """The host keeps its first reading of a flag, which may have come before ours was set."""
    runtime = sys.modules.get(f"{home}.runtime")
    if runtime and hasattr(runtime, "clear_config"):
        runtime.clear_config()


def guard_contiguous(host: str, choice: Choice) -> None:
    """Check a contiguous choice against each engine's configuration, before the host acts on it.

    Our default takes that path only where it costs no feature and is known to be right. A user's
    choice is refused where it is wrong.
    """
    if choice.profile:
        follow = partial(_follow_engine, host)
        _watch_configurations(host, in_front_end=follow, in_worker=follow)
        return

    def in_front_end(config: Any) -> None:  # The host is about to turn prefix caching off.
        _refuse_wrong(host, config, prefix_caching=False)

    def in_worker(config: Any) -> None:
        _refuse_wrong(host, config, config.cache_config.enable_prefix_caching)

    _watch_configurations(host, in_front_end, in_worker)


def _follow_engine(host: str, config: Any) -> None:
    # Older releases of vLLM leave it None until after the platform has seen it.
    prefix_caching = config.cache_config.enable_prefix_caching is not False
    against = wrong_features(host, config, prefix_caching) + doubtful_features(config)
    value = "false" if against else "true"
    reason = f"for {', '.join(dict.fromkeys(against))}" if against else "as prefix caching is off"
    logger.info("hpu_attn gives %s %s=%s, %s.", host, FLAG, value, reason)
    if os.environ.get(FLAG) != value:
        os.environ[FLAG] = value
        forget_reading(HOMES[host])


def _refuse_wrong(host: str, config: Any, prefix_caching: bool) -> None:
    if not (wrong := wrong_features(host, config, prefix_caching)):
        return
    way_out = f"Unset {FLAG}, or set it to false."
    if ALIBI in wrong:
        way_out = "Its gather path refuses ALiBi, so serve this model with `hpu-attn serve`."
    raise InputError(
        f"{FLAG}={os.environ.get(FLAG)} is refused: the contiguous path of {host} gives wrong "
        f"results with {', '.join(wrong)}. {way_out}"
    )


def _watch_configurations(
    host: str, in_front_end: Callable[[Any], None], in_worker: Callable[[Any], None]
) -> None:
    """Show each VllmConfig to these functions before the host reads it.

    vllm-gaudi's platform sees it first, and turns prefix caching off if the flag is true. A worker
    sees it again, and that is the only chance with the extension or with a configuration that was
    built before any plugin had loaded.
    """
    # vLLM loads the platform before our plugin. If it is not loaded, another one is in charge.
    if platform := getattr(sys.modules.get(f"{host}.platform"), "HpuPlatform", None):
        check_and_update_config = platform.check_and_update_config.__func__

        @wraps(check_and_update_config)
        def watched_by_platform(cls: type, vllm_config: Any) -> Any:
            in_front_end(vllm_config)
            return check_and_update_config(cls, vllm_config)

        platform.check_and_update_config = classmethod(watched_by_platform)

    try:
        environment: Any = import_module(f"{HOMES[host]}.environment")
        set_vllm_config = environment.set_vllm_config
    except (ModuleNotFoundError, AttributeError):
        return  # A host this old never shows its configuration, so our default stays false.

    @wraps(set_vllm_config)
    def watched_by_worker(cfg: Any) -> Any:
        in_worker(cfg)
        return set_vllm_config(cfg)

    environment.set_vllm_config = watched_by_worker
