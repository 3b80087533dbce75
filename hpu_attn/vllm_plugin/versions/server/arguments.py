"""Our defaults and checks for the arguments of `vllm serve`, and what the log may show of them."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import vllm.envs

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.pool import mask_url
from hpu_attn.vllm_plugin.translation.replicas import CARDS_VARIABLE
from hpu_attn.vllm_plugin.translation.tenants import SOLE_TENANT, tenant_of
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.wrapping import apply

# Kubernetes kills a pod 30 s after it asks it to end. This leaves 5 s for a pause before the
# signal, and 5 s for the engine to close.
DRAIN_SECONDS = 20
_SECRET_ARGUMENTS = ("api_key", "hf_token")
_PORT_MESSAGE = "port %s is used by process %s"


def adapt_parser(parser: ArgumentParser) -> None:
    parser.set_defaults(shutdown_timeout=DRAIN_SECONDS)
    apply(When.FLAGS_ARE_PARSED)


def mask_secrets(record: logging.LogRecord) -> bool:
    """A filter for the loggers that print vLLM's arguments, as a dictionary or as a Namespace."""
    if isinstance(record.args, dict):
        record.args = _masked(record.args)
    elif isinstance(record.args, tuple):
        record.args = tuple(_masked(value) for value in record.args)
    return mask_url(record)  # It comes last, since it turns the arguments into text.


def drop_command_line(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith(_PORT_MESSAGE) and isinstance(record.args, tuple):
        record.msg = _PORT_MESSAGE
        record.args = record.args[:2]
    return True


def _masked(arguments: Any) -> Any:
    if isinstance(arguments, Namespace):
        return Namespace(**_masked(vars(arguments)))
    if not isinstance(arguments, dict):
        return arguments
    return arguments | {name: "***" for name in _SECRET_ARGUMENTS if arguments.get(name)}


def read_with_keys(read: Callable[..., Any], cls: type, args: Namespace) -> Any:
    engine_args = read(cls, args)
    if hasattr(args, "api_key"):  # They are a server's.
        _check_replicas(args)
        keys = _checked_keys(args)
        if len(keys) == 1:
            tenant = {SOLE_TENANT: tenant_of(keys.pop())}
            engine_args.additional_config = engine_args.additional_config | tenant
    return engine_args


def _check_replicas(args: Namespace) -> None:
    """Refuse what the engine's configuration does not show."""
    if args.data_parallel_multi_port_external_lb:
        raise InputError(
            "hpu_attn does not support --data-parallel-multi-port-external-lb. Leave it out."
        )
    if args.device_ids and not os.environ.get(CARDS_VARIABLE):
        raise InputError(
            f"--device-ids picks from the cards in {CARDS_VARIABLE}, which is not set. List the "
            "cards there."
        )


def _checked_keys(args: Namespace) -> set[str]:
    """The server's API keys. A way of serving that would not ask for them is refused."""
    if not all(args.api_key or ()):
        raise InputError(
            "--api-key is empty, so the server would answer anyone. Give a key, or leave it out."
        )
    keys = set(filter(None, args.api_key or [vllm.envs.VLLM_API_KEY]))
    if keys and getattr(args, "grpc", False):
        raise InputError("vLLM's gRPC server checks no API key. Leave out --grpc, or the key.")
    if keys and vllm.envs.VLLM_USE_RUST_FRONTEND:
        raise InputError(
            "hpu_attn cannot guard the routes of vLLM's Rust front end, or keep its API keys' "
            "prefixes apart. Unset VLLM_USE_RUST_FRONTEND."
        )
    return keys
