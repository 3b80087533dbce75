"""The pool's place in vLLM's configuration. It imports no vLLM, so that commands fail early.

vLLM prints its arguments and hands its configuration around. So a URL with a password moves to the
environment, which its processes inherit, and `env:NAME` stands in for it.
"""

import copy
import json
import logging
import os
import re
from contextlib import suppress
from itertools import count
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.pool.address import parse_address
from hpu_attn.pool.connection import connect
from hpu_attn.vllm_plugin.versions.wrapping import replace

CONNECTOR = "PoolConnector"
_MODULE = "hpu_attn.vllm_plugin.connector"
_OPTIONS = ("url", "weights")
_URL_IN_JSON = re.compile(r'("url"\s*:\s*)("(?:[^"\\]|\\.)*")')
_URL_IN_REPR = re.compile(r"""('url': )(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
# All from a Redis URL's scheme on, since a password that was not encoded may hold any character.
_FROM_A_REDIS_URL = re.compile(r"(rediss?://).*", re.IGNORECASE | re.DOTALL)
# pydantic quotes both ends of a value, and so perhaps a password without its URL's scheme.
_QUOTED_INPUT = re.compile(r"input_value=.*?, (?=input_type=)", re.DOTALL)


def transfer_config(url: str) -> dict[str, Any]:
    """What `--kv-pool URL` stands for. The store must answer."""
    return {
        "kv_connector": CONNECTOR,
        "kv_connector_module_path": _MODULE,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"url": _checked(url)},
    }


def is_ours(transfer: Any) -> bool:
    module = transfer.kv_connector_module_path
    return transfer.kv_connector == CONNECTOR and module in (None, _MODULE)


def completed(transfer: Any) -> Any:
    """A checked copy of a KVTransferConfig that names our connector."""
    options = transfer.kv_connector_extra_config
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(
            f"{CONNECTOR} has no option {unknown[0]!r}. Use {' or '.join(_OPTIONS)} in "
            "kv_connector_extra_config; the store's options go in the URL's query."
        )
    if not isinstance(options.get("url"), str):
        raise InputError(f'{CONNECTOR} needs "kv_connector_extra_config": {{"url": "..."}}.')
    transfer = copy.copy(transfer)
    transfer.kv_connector_extra_config = options | {"url": _checked(options["url"])}
    transfer.kv_connector_module_path = _MODULE
    # vLLM's default fails the request, and any entry may be evicted just before its load.
    replace(transfer, "kv_load_failure_policy", "recompute")
    return transfer


def concealed_flags(flags: list[str]) -> list[str]:
    """vLLM quotes a flag that it cannot parse, and does so before any plugin sees it."""

    def conceal(found: re.Match[str]) -> str:
        with suppress(json.JSONDecodeError):
            return found[1] + json.dumps(_concealed(json.loads(found[2])))
        raise InputError(f"The url of {CONNECTOR} is not a valid JSON string.")

    return [_URL_IN_JSON.sub(conceal, flag) if CONNECTOR in flag else flag for flag in flags]


def mask_url(record: logging.LogRecord) -> bool:
    """A filter for the loggers that print vLLM's arguments."""
    if CONNECTOR in (message := record.getMessage()):
        record.msg = _URL_IN_REPR.sub(r"\1'***'", message)
        record.args = ()
    return True


def without_credentials(message: str) -> str:
    """For a message that quotes a flag which could not be parsed."""
    if "transfer" in message:
        message = _QUOTED_INPUT.sub("", message)
    return _FROM_A_REDIS_URL.sub(r"\1*** (The rest is hidden: it may hold a password.)", message)


def _checked(url: str) -> str:
    connect(parse_address(url)).close()
    return _concealed(url)


def _concealed(url: str) -> str:
    if url.startswith("env:") or not parse_address(url).secrets:
        return url
    names = (f"HPU_ATTN_KV_POOL_URL_{i}" for i in count())
    return "env:" + next(name for name in names if os.environ.setdefault(name, url) == url)
