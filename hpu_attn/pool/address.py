"""Reads a pool's URL. No message quotes the URL, since any part of a bad one may be a password."""

import math
import os
import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, unquote_plus, urlsplit

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import BOOLEAN, Syntax

_FORMS = "Use a folder's path, file:///folder, redis://host:port, rediss://host:port or env:NAME."
_ENCODE = "Percent-encode any of / ? # @ & [ ] in a password."
_LONGEST_URL = 4096
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) *([a-z]*)", text.lower())
    if not found or (size := int(Decimal(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(text)
    return size


def _seconds(text: str) -> float:
    if not (math.isfinite(seconds := float(text)) and 0 < seconds <= 3600):
        raise ValueError(text)
    return seconds


_SIZE = Syntax(_size, "a size such as 500MB or 20GiB")
_OPTIONS = {
    "timeout": Syntax(_seconds, "seconds, above 0 and up to 3600"),
    "layerwise": BOOLEAN,
    "max_pending": _SIZE,
    "max_size": _SIZE,
}
_CLIENT = ("db", "username", "password")
_TLS = ("ca_certs", "ca_path", "certfile", "keyfile", "password", "cert_reqs", "check_hostname")


@dataclass(frozen=True)
class Address:
    name: str  # for messages: it holds no secret
    folder: Path | None = None
    redis_url: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    timeout: float = 5.0
    layerwise: bool = False
    max_size: int | None = None  # None leaves it to the kind of store
    max_pending: int = 4 * 2**30


def parse_address(url: str) -> Address:
    if url.startswith("env:"):
        name = url.removeprefix("env:")
        if not re.fullmatch(r"\w+", name):
            raise InputError("In the KV pool's URL, env: must be followed by a variable's name.")
        if not (url := os.environ.get(name, "").strip()):
            raise InputError(f"The KV pool's URL is to be read from {name}, which is not set.")
    _check_characters(url)
    # A mistyped URL must not become a folder that is named after its password.
    if url.strip() and not re.search(r"^\s*[\w+.-]+(:|//)|://|:.*@", url):
        folder = Path(os.path.abspath(os.path.expanduser(url)))
        return Address(str(folder), folder)
    try:
        parts = urlsplit(url.strip())
        port = 6379 if parts.port is None else parts.port
    except ValueError:
        raise InputError(f"The KV pool's URL has a bad host or port. {_ENCODE}") from None
    if parts.scheme == "file":
        return _folder(parts)
    if parts.scheme in ("redis", "rediss") and parts.hostname:
        return _redis(parts, port)
    raise InputError(f"The KV pool's URL is not understood. {_FORMS}")


def _check_characters(url: str) -> None:
    if len(url) > _LONGEST_URL:
        raise InputError(f"The KV pool's URL is longer than {_LONGEST_URL} characters.")
    if re.match("\\s*[\"'\u2018-\u201f]", url):  # A container's file of variables keeps them.
        raise InputError("The KV pool's URL begins with a quote. Leave the quotes out.")
    if re.search("[\0-\x1f]", url.strip(" \t\r\n")):  # urlsplit would drop some in silence.
        raise InputError("The KV pool's URL holds a line break, a tab or a control character.")


def _folder(parts: SplitResult) -> Address:
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/") or parts.fragment:
        raise InputError(
            "The KV pool's file URL must be file:///absolute/folder, with three slashes and with "
            "any # written as %23. A plain path works too."
        )
    if "%00" in parts.path:
        raise InputError("The KV pool's file URL holds %00, which no folder's name can.")
    folder = Path(unquote(parts.path, errors="surrogateescape"))  # as Python names any file
    return Address(str(folder), folder, **_options(parts, _OPTIONS))


def _redis(parts: SplitResult, port: int) -> Address:
    if not re.fullmatch(r"/?[0-9]{0,9}", parts.path) or "@" in parts.query or parts.fragment:
        raise InputError(
            f"The KV pool's URL must be {parts.scheme}://[user:password@]host[:port][/db]. "
            + _ENCODE
        )
    if port == 0:  # The client would take 6379 in its place.
        raise InputError("The KV pool's URL has the port 0. Use one from 1 to 65535.")
    database = parts.path.strip("/")
    if database and dict(parse_qsl(parts.query)).get("db", database) != database:
        raise InputError("The KV pool's URL gives db twice, once as its path. Keep one.")
    tls = tuple(f"ssl_{name}" for name in _TLS if parts.scheme == "rediss")
    options = _options(parts, _OPTIONS, _CLIENT + tls)
    pairs = parts.query.split("&")
    query = "&".join(pair for pair in pairs if unquote_plus(pair.split("=")[0]) not in _OPTIONS)
    secrets = [value for name, value in parse_qsl(parts.query) if name.endswith("password")]
    # redis://word@host names a user, but is often meant as a password.
    secrets.append(unquote(parts.password or parts.username or ""))
    host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
    return Address(
        f"{parts.scheme}://{host}:{port}{parts.path}",
        redis_url=parts._replace(query=query).geturl(),
        secrets=tuple(filter(None, secrets)),
        **options,
    )


def _options(
    parts: SplitResult, ours: dict[str, Syntax], clients: tuple[str, ...] = ()
) -> dict[str, Any]:
    pairs = parse_qsl(parts.query, keep_blank_values=True)
    given = dict(pairs)
    has_secret = "password" in unquote(parts.query).lower()
    if unknown := [name for name in given if name not in (*ours, *clients)]:
        which = "an option" if has_secret else f"the option {unknown[0]!r}"
        raise InputError(
            f"The KV pool's URL has {which}, which {parts.scheme}:// does not take. "
            f"Use {', '.join((*ours, *clients))}."
        )
    # We would take the last of two values, and the Redis client the first.
    if repeated := [name for name, text in pairs if given[name] != text]:
        raise InputError(f"The KV pool's URL gives {repeated[0]} twice. Keep one.")
    if joined := [name for name in ours if "=" in given.get(name, "")]:
        raise InputError(f"In the KV pool's URL, put & between {joined[0]} and the next option.")
    return {name: ours[name].read(name, text) for name, text in given.items() if name in ours}
