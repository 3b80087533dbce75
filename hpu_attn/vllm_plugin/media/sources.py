"""Gets an image's bytes from its URL, and only from where the operator allows."""

import asyncio
import base64
import binascii
import socket
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote
from urllib.request import url2pathname

import aiohttp
from yarl import URL

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media import addresses
from hpu_attn.vllm_plugin.media.allowance import Allowance

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_WEB = ("http", "https")
_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n")


@dataclass(frozen=True)
class Rules:
    """What the operator allows."""

    hosts: Collection[str] = ()  # If there are none, any host with a public address will do.
    folder: Path | None = None  # of local files, resolved
    seconds: float | None = None  # for one download, with its redirects
    follows_redirects: bool = True


async def read_url(url: str, rules: Rules, allowance: Allowance) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return await asyncio.to_thread(_read_data_url, url, allowance)
    if scheme == "file":
        return await asyncio.to_thread(_read_file, url, rules, allowance)
    if scheme in _WEB:
        return await _download(url, rules, allowance)
    raise InputError(
        f"The image's URL begins with {url[:12]!a}, and not with http://, https:// or data:. Send "
        "a file as data:image/png;base64, followed by its bytes in base64."
    )


def _read_data_url(url: str, allowance: Allowance) -> bytes:
    """The base64 may be in lines, without padding, or in the alphabet for URLs."""
    header, comma, text = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise InputError(
            f"The image's URL begins with {header[:40]!a}. It must begin like "
            "'data:image/png;base64,'."
        )
    allowance.take_bytes(len(text) * 3 // 4)
    text = unquote(text).translate(_URL_SAFE_TO_STANDARD).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError(
            f"The image's data, which begins with {text[:12]!a}, is not valid base64: {error}."
        ) from None


def _read_file(url: str, rules: Rules, allowance: Allowance) -> bytes:
    if rules.folder is None:
        raise InputError(
            "This server reads no local file. Send the image as a data: URL, or start the server "
            "with --allowed-local-media-path."
        )
    try:
        path = url[len("file:") :].removeprefix("//localhost/").removeprefix("//")
        file = Path("/", url2pathname(path)).resolve()
        if rules.folder not in file.parents:
            raise InputError("The image's file is not within --allowed-local-media-path.")
        if not file.is_file():
            raise InputError(f"There is no file {file.name!a} at the image's URL.")
        allowance.take_bytes(file.stat().st_size)
        return file.read_bytes()
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError) as error:  # The last two: a loop of links, a NUL.
        raise InputError(f"The image's file cannot be read: {_cause_of(error)}.") from None


def _cause_of(error: Exception) -> str:
    """Its whole text could show the client a path or an address of this host's."""
    return getattr(error, "strerror", None) or type(error).__name__


class _PublicSockets:
    """Opens a socket only to a public address, so no name or redirect gets around the check."""

    def __init__(self) -> None:
        self.has_refused = False

    def __call__(self, target: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        if not addresses.is_public(address[0]):
            self.has_refused = True
            raise PermissionError("The address is not public.")
        return socket.socket(family, kind, protocol)


async def _download(text: str, rules: Rules, allowance: Allowance) -> bytes:
    try:
        url = URL(text)
    except ValueError as error:
        raise InputError(f"The image's URL is not valid: {error}.") from None
    try:
        return await asyncio.wait_for(_follow_redirects(url, rules, allowance), rules.seconds)
    except asyncio.TimeoutError:
        raise InputError(
            f"The image at {url.host} did not arrive within {rules.seconds} s, which is the "
            "server's VLLM_IMAGE_FETCH_TIMEOUT."
        ) from None


async def _follow_redirects(url: URL, rules: Rules, allowance: Allowance) -> bytes:
    most = _MOST_REDIRECTS if rules.follows_redirects else 0
    for _ in range(most + 1):
        answer = await _get(url, rules, allowance)
        if isinstance(answer, bytes):
            return answer
        url = answer
    raise InputError(f"The image's URL redirects more than {most} times.")


async def _get(url: URL, rules: Rules, allowance: Allowance) -> bytes | URL:
    """Give the body, or the URL to which the answer redirects."""
    if url.scheme not in _WEB or not url.host:
        raise InputError("The image's URL, or one that it redirects to, is not that of a website.")
    is_listed = url.host in {host.lower() for host in rules.hosts}
    if rules.hosts and not is_listed:
        raise InputError(f"The image's host {url.host} is not in --allowed-media-domains.")
    public_sockets = _PublicSockets()
    connector = aiohttp.TCPConnector(socket_factory=None if is_listed else public_sockets)
    try:
        # A proxy would resolve the name where we cannot check it, so only listed hosts get one.
        async with (
            aiohttp.ClientSession(connector=connector, trust_env=is_listed) as session,
            session.get(url, allow_redirects=False, headers={"User-Agent": "hpu-attn"}) as answer,
        ):
            if answer.status in _REDIRECTS and "Location" in answer.headers:
                return url.join(URL(answer.headers["Location"]))
            if answer.status != 200:
                raise InputError(f"The image's host {url.host} answers with {answer.status}.")
            return await _body(answer, allowance)
    except InputError:
        raise
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if public_sockets.has_refused:
            raise InputError(
                f"The image's host {url.host} has a private or local address. Send the image as a "
                "data: URL, or start the server with that host in --allowed-media-domains."
            ) from None
        cause = _cause_of(error)
        raise InputError(f"The image cannot be fetched from {url.host}: {cause}.") from None


async def _body(answer: aiohttp.ClientResponse, allowance: Allowance) -> bytes:
    """Count the bytes as they come, since a host may state no length, or compress them."""
    pieces = []
    async for piece in answer.content.iter_chunked(2**16):
        allowance.take_bytes(len(piece))
        pieces.append(piece)
    return b"".join(pieces)
