import traceback
from pathlib import Path

import pytest

from hpu_attn.errors import InputError
from hpu_attn.pool.address import parse_address


@pytest.mark.parametrize(
    ("url", "folder"),
    [
        ("/pool", "/pool"),
        ("/a b/100%25?x=1#é", "/a b/100%25?x=1#é"),
        ("pool", Path.cwd() / "pool"),
        ("~/pool", Path.home() / "pool"),
        ("file:///a%20b/%23", "/a b/#"),
        ("FILE://localhost/pool", "/pool"),
    ],
)
def test_a_path_is_literal_and_a_file_url_is_decoded(url, folder):
    assert parse_address(url).folder == Path(folder)


def test_options_are_read_and_kept_from_the_client():
    folder = parse_address("file:///pool?max_size=1.5GB&timeout=0.5&layerwise=yes")
    assert (folder.max_size, folder.timeout, folder.layerwise) == (1_500_000_000, 0.5, True)
    assert parse_address("file:///pool?max_size=2KiB").max_size == 2048
    server = parse_address("rediss://me:hunter%402@[::1]/3?timeout=1&ssl_ca_certs=/ca.pem")
    assert server.redis_url == "rediss://me:hunter%402@[::1]/3?ssl_ca_certs=/ca.pem"
    assert (server.name, server.secrets) == ("rediss://[::1]:6379/3", ("hunter@2",))
    assert "hunter" not in repr(server)


def test_the_url_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("POOL", "redis://127.0.0.1:1")
    assert parse_address("env:POOL").name == "redis://127.0.0.1:1"


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("", "Use a folder's path"),
        ("localhost:6379", "Use a folder's path"),
        ("http://:hunter2@localhost", "Use a folder's path"),
        ("redis:/:hunter2@localhost", "Use a folder's path"),
        ("redis//:hunter2@localhost", "Use a folder's path"),
        (":hunter2@localhost", "Use a folder's path"),
        ("redis://me:hunter2", "bad host or port"),
        ("redis://me:hunter2/x@localhost", "Percent-encode"),
        ("redis://me:12/hunter2@localhost", "Percent-encode"),
        ("redis://me:12?hunter2@localhost", "Percent-encode"),
        ("redis://me:12#hunter2@localhost", "Percent-encode"),
        ("redis://:[hunter2@localhost", "Percent-encode"),
        ("redis://localhost?password=a&hunter2", "an option"),
        ("redis://:hunter2@localhost?max_size=1GB", "'max_size', which redis:// does not take"),
        ("redis://localhost?ssl_ca_certs=a", "redis:// does not take"),
        ("file://pool/folder", "three slashes"),
        ("file:///pool?max_size=lots", "max_size='lots' is not understood"),
        ("file:///pool?max_size=0", "a size such as"),
        ("file:///pool?timeout=nan", "seconds"),
        ("env:HPU_ATTN_NO_SUCH_VARIABLE", "which is not set"),
        ("env:redis://:hunter2@localhost", "a variable's name"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url, advice):
    with pytest.raises(InputError, match=advice) as caught:
        parse_address(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
