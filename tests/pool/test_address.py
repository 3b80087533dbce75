import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis.connection import parse_url

from hpu_attn.config.errors import InputError
from hpu_attn.pool.address import parse_address


@pytest.mark.parametrize(
    ("url", "folder"),
    [
        ("/pool", "/pool"),
        ("/a b/100%25?x=1#é", "/a b/100%25?x=1#é"),
        ("pool", Path.cwd() / "pool"),
        ("~/pool", Path.home() / "pool"),
        ("file:///a%20b/%23", "/a b/#"),
        ("file:///caf%E9", "/caf\udce9"),
        ("FILE://localhost/pool", "/pool"),
    ],
)
def test_a_path_is_literal_and_a_file_url_is_decoded(url, folder):
    assert parse_address(url).folder == Path(folder)


def test_options_are_read_and_kept_from_the_client():
    folder = parse_address("file:///pool?max_size=1.5GB&timeout=0.5&layerwise=yes")
    assert (folder.max_size, folder.timeout, folder.layerwise) == (1_500_000_000, 0.5, True)
    assert parse_address("file:///pool?max_size=2KiB").max_size == 2048
    assert parse_address("file:///pool?max_size=4.1GB").max_size == 4_100_000_000
    server = parse_address("rediss://me:hunter%402@[::1]/3?timeout=1&ssl_ca_certs=/ca.pem")
    assert server.redis_url == "rediss://me:hunter%402@[::1]/3?ssl_ca_certs=/ca.pem"
    assert (server.name, server.secrets) == ("rediss://[::1]:6379/3", ("hunter@2",))
    assert "hunter" not in repr(server)


def test_the_url_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("POOL", "redis://127.0.0.1:1\n")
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
        ("redis://:hunter2@localhost?max_rate=1GB", "'max_rate', which redis:// does not take"),
        ("redis://localhost?ssl_ca_certs=a", "redis:// does not take"),
        ("file://pool/folder", "three slashes"),
        ("file:///pool?max_size=lots", "max_size='lots' is not understood"),
        ("file:///pool?max_size=0", "a size such as"),
        ("file:///pool?timeout=nan", "seconds"),
        pytest.param("file:///pool?max_size=" + "9" * 400, "a size such as", id="huge size"),
        pytest.param("/" + "a" * 4096, "longer than 4096", id="long"),
        ("file:///pool?timeout=1&timeout=2", "gives timeout twice"),
        ("file:///a%00b", "%00"),
        ("/a\0b", "control character"),
        ("redis://:hunter2\n3@localhost", "line break"),
        ('"redis://localhost?password=hunter2"', "begins with a quote"),
        ("<redis://localhost?password=hunter2>", "Use a folder's path"),
        ("redis://localhost?timeout=1;password=hunter2", "put & between timeout and"),
        ("redis://localhost:0", "the port 0"),
        ("redis://localhost/1?db=2", "gives db twice"),
        ("env:HPU_ATTN_NO_SUCH_VARIABLE", "which is not set"),
        ("env:redis://:hunter2@localhost", "a variable's name"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url, advice):
    with pytest.raises(InputError, match=advice) as caught:
        parse_address(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


PIECES = [*":/@?#&=;%[]. -0\t\0é", "%00", "%74imeout=1", "timeout=", "db=", "max_size=", "::1", "7"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=2).map("".join)
FORMS = [
    "redis://{}me:hunter2{}@localhost{}",
    "{}rediss://:hunter2@localhost:7{}?{}",
    "redis://localhost/1?timeout=2{}&{}password=hunter2{}",
    "file://{}/pool{}?max_size=1{}",
]


@settings(max_examples=400)
@given(st.sampled_from(FORMS), NOISE, NOISE, NOISE)
def test_a_mangled_url_is_refused_or_read_as_the_client_reads_it(form, a, b, c):
    """Nothing is connected to."""
    try:
        address = parse_address(form.format(a, b, c))
        shown = repr(address)
    except InputError as error:
        address, shown = None, str(error)
    assert "hunter2" not in shown
    assert "\n" not in shown
    if address and address.folder:
        assert address.folder.is_absolute()
        assert "\0" not in str(address.folder)
    elif address and "db=" not in address.redis_url:  # The client judges that number.
        client = parse_url(address.redis_url)
        assert f":{client.get('port', 6379)}" in address.name
        assert not {"timeout", "layerwise"} & set(client)
