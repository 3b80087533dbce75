"""Small changes to vLLM, or to torch for it, that belong to no larger topic."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import vllm.envs

from hpu_attn.config.settings import Settings
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.target_checks import require
from hpu_attn.vllm_plugin.versions.wrapping import replace

_Variables = dict[str, Callable[[], object]]  # vLLM's reader of each environment variable


def choose_first_runner(variables: _Variables) -> None:
    flag = "VLLM_USE_V2_MODEL_RUNNER"
    require(flag in variables, f"the variable {flag} is missing")
    os.environ[flag] = "0"


def declare_flags(variables: _Variables) -> None:
    for name in Settings.from_env().given:
        variables.setdefault(name, partial(os.getenv, name))


def vllm_has_a_log_handler() -> bool:
    """Whether it has one or will have one. From 0.35 it is set up once the arguments are read."""
    is_due = since("0.35") and vllm.envs.VLLM_CONFIGURE_LOGGING
    return bool(is_due or logging.getLogger("vllm").handlers)


def empty_no_cache() -> None:
    """Neither of our devices has a cache that torch could empty."""


def empty_no_host_cache(accelerator: Any) -> None:
    accelerator.empty_host_cache = empty_no_cache


def make_parameters_plain(model: torch.nn.Module) -> None:
    """vLLM's subclasses of Parameter serve loading only, and tracers cannot follow them."""
    for parameter in model.parameters():
        parameter.__class__ = torch.nn.Parameter
        parameter.requires_grad_(False)


def bypass_lookup_by_name(attention: Any) -> None:
    """Have vLLM's Attention call our layer directly, so that one graph can serve every layer."""
    replace(attention, "forward", attention.impl.forward_unnamed)
