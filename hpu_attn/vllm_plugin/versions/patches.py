"""Where we change vLLM, or torch for it, because it offers no seam. See also `engine_patches`."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import vllm.envs

from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.wrapping import add, filter_log, replace, require


def choose_first_runner() -> None:
    """While vLLM has two model runners, `steps.py` reads the output that is made for the first."""
    if not since("0.35"):
        flag = "VLLM_USE_V2_MODEL_RUNNER"
        require(flag in vllm.envs.environment_variables, f"the variable {flag} is missing")
        os.environ[flag] = "0"


def vllm_has_a_log_handler() -> bool:
    """Or will have one: from 0.35 it is set up only once the arguments are read."""
    is_due = since("0.35") and vllm.envs.VLLM_CONFIGURE_LOGGING
    return bool(is_due or logging.getLogger("vllm").handlers)


def declare_flags(names: Iterable[str]) -> None:
    """Or vLLM would warn that it does not know our flags."""
    for name in names:
        vllm.envs.environment_variables.setdefault(name, partial(os.getenv, name))


def filter_logged_arguments(mask: Callable[[logging.LogRecord], bool]) -> None:
    """`vllm serve` and `vllm.LLM` log their arguments before a plugin can take a password out."""
    start = "common.startup" if since("0.35") else "serve.utils.api_utils"
    grpc = "launchers.grpc_server" if since("0.30") else "grpc_server"
    modules = [start, grpc, "cli.run_batch", "openai.run_batch"]
    if since("0.30"):
        modules.append("launchers.run_batch")
    for module in modules:
        filter_log(f"vllm.entrypoints.{module}", "args: %s", mask)


def skip_emptying_of_caches() -> None:
    """vLLM empties the accelerator's caches at shutdown, which raises on both of our devices."""
    replace(torch.accelerator, "empty_cache", lambda: None)
    # torch 2.11 lacks this one, and vLLM calls it all the same.
    install = replace if hasattr(torch.accelerator, "empty_host_cache") else add
    install(torch.accelerator, "empty_host_cache", lambda: None)


def make_parameters_plain(model: torch.nn.Module) -> None:
    """vLLM's subclasses of Parameter serve loading only, and tracers cannot follow them."""
    for parameter in model.parameters():
        parameter.__class__ = torch.nn.Parameter
        parameter.requires_grad_(False)


def bypass_lookup_by_name(attention: Any) -> None:
    """vLLM's Attention finds its layer by name, and such a graph could serve no other layer.

    It also writes an `empty`, which a lazy graph would keep.
    """
    replace(attention, "forward", attention.impl.forward_unnamed)
