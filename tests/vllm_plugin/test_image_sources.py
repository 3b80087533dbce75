"""Where an image may come from. Every request here goes to a server that the test has started."""

import asyncio
import base64
import gzip
import socket
import threading
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import quote

import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media import addresses
from hpu_attn.vllm_plugin.media.allowance import Allowance
from hpu_attn.vllm_plugin.media.sources import Rules, read_url
from tests.image_hosts import data_url, image_host

CONTENT = bytes(range(256))
LOOPBACK = ["127.0.0.1"]
NOT_PUBLIC = """
0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 100.100.100.200
169.254.169.254 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
:: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00:ec2::254 fec0::1 ff0e::1 2001:db8::1
::ffff:127.0.0.1 ::ffff:a9fe:a9fe ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
2002:7f00:1:: 2001:0:4136:e378:8000:63bf:f5ff:fffe 2130706433 0177.0.0.1 127.1 0x7f.0.0.1
"""


def read(url, allowance=None, **rules):
    return asyncio.run(read_url(url, Rules(**rules), allowance or Allowance()))


def redirect(url):
    return 302, {"Location": url}, b""


@pytest.fixture
def host():
    with image_host({"/a.png": CONTENT, "/moved": redirect("a.png")}) as server:
        yield server


@pytest.fixture(autouse=True)
def _every_name_is_the_loopback_address(monkeypatch):
    async def resolve(connector, host, port, traces=None):
        address = "127.0.0.1"
        found = {"hostname": host, "host": address, "port": port, "family": socket.AF_INET}
        return [found | {"proto": 0, "flags": 0}]

    monkeypatch.setattr("aiohttp.TCPConnector._resolve_host", resolve)
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_an_address_is_not_public_in_any_of_its_forms(address):
    assert not addresses.is_public(address)


@pytest.mark.parametrize("address", ["1.2.3.4", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4", "2a00::1"])
def test_an_address_of_the_internet_is_public_unless_this_host_has_it(address, monkeypatch):
    assert addresses.is_public(address)
    ours = [SimpleNamespace(address="1.2.3.4"), SimpleNamespace(address="2a00::1")]
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": ours})
    assert not addresses.is_public(address)


@pytest.mark.parametrize("name", ["127.0.0.1", "images.test"])
def test_a_local_host_gets_no_request_unless_it_is_listed(host, name):
    url = f"http://{name}:{host.server_port}/moved"
    with pytest.raises(InputError, match=f"{name} has a private or local address"):
        read(url)
    with pytest.raises(InputError, match=f"{name} is not in --allowed-media-domains"):
        read(url, hosts=["other.test"])
    assert host.paths == []
    assert read(url, hosts=[name.upper()]) == CONTENT


def test_each_redirect_is_checked_again(host, monkeypatch):
    elsewhere = f"http://images.test:{host.server_port}/a.png"
    with image_host({"/": redirect(elsewhere), "/file": redirect("file:///a.png")}) as first:
        monkeypatch.setattr(addresses, "is_public", Mock(side_effect=[True, False]))
        with pytest.raises(InputError, match=r"images\.test has a private or local address"):
            read(first.url)
        with pytest.raises(InputError, match=r"images\.test is not in --allowed-media-domains"):
            read(first.url, hosts=LOOPBACK)
        with pytest.raises(InputError, match="is not that of a website"):
            read(f"{first.url}/file", hosts=LOOPBACK)
        assert (first.paths, host.paths) == (["/", "/", "/file"], [])
        monkeypatch.setattr(addresses, "is_public", lambda address: True)
        assert read(first.url) == CONTENT


def test_a_proxy_serves_only_listed_hosts(host, monkeypatch):
    url = f"http://images.test:{host.server_port}/a.png"
    with image_host({url: b"by the proxy"}) as proxy:
        monkeypatch.setenv("no_proxy", "other.test")
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setattr(addresses, "is_public", lambda address: True)
        assert read(url) == CONTENT
        assert read(url, hosts=["images.test"]) == b"by the proxy"


def test_a_download_that_fails_names_its_cause(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "1")
    is_over = threading.Event()
    answers = {
        "/loop": redirect("/loop"),
        "/long": bytes(2**20 + 1),
        "/packed": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(2**21))),
        "/cut": (200, {"Content-Length": "9"}, b"ab"),
        "/slow": (200, {}, lambda: is_over.wait() and b""),
    }
    causes = {
        "/absent": "answers with 404",
        "/loop": "redirects more than 10 times",
        "/long": "more than 1 MiB in all",
        "/packed": "more than 1 MiB in all",
        "/cut": "cannot be fetched from 127.0.0.1",
    }
    with image_host(answers) as host:
        for path, cause in causes.items():
            with pytest.raises(InputError, match=cause):
                read(host.url + path, hosts=LOOPBACK)
        with pytest.raises(InputError, match="redirects more than 0 times"):
            read(f"{host.url}/loop", hosts=LOOPBACK, follows_redirects=False)
        with pytest.raises(InputError, match=r"within 0\.1 s"):
            read(f"{host.url}/slow", hosts=LOOPBACK, seconds=0.1)
        is_over.set()


def test_the_bytes_of_a_requests_images_add_up(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", "1")
    url = data_url(bytes(600_000))
    allowance = Allowance()
    read(url, allowance)
    with pytest.raises(InputError, match="more than 1 MiB in all"):
        read(url, allowance)


def test_a_file_is_read_only_within_the_allowed_folder(tmp_path):
    folder = tmp_path.resolve() / "images"
    folder.mkdir()
    (folder / "a b.png").write_bytes(CONTENT)
    (tmp_path / "outside").write_bytes(CONTENT)
    (folder / "link").symlink_to(tmp_path / "outside")
    url = (folder / "a b.png").as_uri()
    with pytest.raises(InputError, match="reads no local file"):
        read(url)
    assert read(url, folder=folder) == CONTENT
    for name in ("../outside", "%2e%2e/outside", "link", "../absent"):
        with pytest.raises(InputError, match="not within --allowed-local-media-path"):
            read(f"{folder.as_uri()}/{name}", folder=folder)
    for name in ("absent", "nul%00"):
        with pytest.raises(InputError, match=r"no file 'absent'|cannot be read"):
            read(f"{folder.as_uri()}/{name}", folder=folder)


@pytest.mark.parametrize(
    "text",
    [
        base64.encodebytes(CONTENT).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(CONTENT).decode().rstrip("="),
        quote(base64.b64encode(CONTENT), safe=""),
    ],
    ids=["in lines", "for URLs", "quoted"],
)
def test_base64_is_read_as_tools_write_it(text):
    assert read(f"DATA:image/jpg;charset=utf-8;base64,{text}") == CONTENT


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("/home/me/a.png", "not with http://"),
        ("iVBORw0KGgo=", "Send a file as data:"),
        ("data:image/png,iVBORw0KGgo=", "must begin like"),
        ("data:image/png;base64,b'iVBORw0KGgo='", "begins with \"b'iVBOR.* not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("http://", "not that of a website|not valid"),
        ("http://[", "not valid"),
    ],
)
def test_a_mistyped_url_names_its_cause(url, cause):
    with pytest.raises(InputError, match=cause):
        read(url)
