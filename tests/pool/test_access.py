"""A pool's files are their owner's alone, unless the folder was made to be shared."""

import os
import stat

import pytest

from tests.pool.pooled import opened, put, put_without_an_index


@pytest.fixture(params=[0o000, 0o022, 0o077])
def _umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.usefixtures("_umask")
@pytest.mark.parametrize(
    ("mode", "of_files", "of_subfolders"),
    [
        *((mode, 0o600, 0o700) for mode in (0o755, 0o775, 0o777, 0o1777, 0o2755)),
        (0o2770, 0o660, 0o2770),
        (0o2777, 0o660, 0o2770),
        (0o2750, 0o640, 0o2750),
    ],
)
def test_only_a_shared_folders_group_can_read(tmp_path, mode, of_files, of_subfolders):
    tmp_path.chmod(mode)
    with opened(tmp_path) as store:
        put(store, {"key": b"1"})
        store.label({"0" * 32: b"{}"})
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 4  # the entry, the label, the index and the tally
    assert modes(files) == {of_files}
    assert modes(path for path in tmp_path.iterdir() if path.is_dir()) == {of_subfolders}
    assert modes([tmp_path]) == {mode}


def test_what_an_earlier_release_left_open_is_closed_and_nothing_else(tmp_path):
    tmp_path.chmod(0o755)
    put_without_an_index(tmp_path, {"key": b"1"})
    for name in ("hpu_attn.index", f"hpu_attn.{'0' * 32}.json"):
        (tmp_path / name).touch()
    ours = [*tmp_path.iterdir()]
    (tmp_path / "db").mkdir()
    (tmp_path / "hpu_attn.log").touch()
    for path in tmp_path.iterdir():
        path.chmod(0o755)
    with opened(tmp_path) as store:
        assert store.get(["key"]) == [b"1"]
    assert modes(ours) == {0o600, 0o700}
    assert modes({*tmp_path.iterdir()} - {*ours}) == {0o755}
