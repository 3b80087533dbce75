from unittest.mock import patch

import pytest

from hpu_attn.device import host_threads

VERSION_1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "asked", "threads"),
    [
        ({"cpu.max": "3150000 100000\n"}, None, [32]),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": "50000\n"}, None, [1]),
        ({"cpu.max": "3200000 100000\n"}, "160", []),
        ({"cpu.max": "20000000 100000\n"}, None, []),
        ({"cpu.max": "max 100000\n"}, None, []),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None, []),
        ({}, None, []),
    ],
)
def test_160_threads_are_cut_to_a_smaller_quota_unless_they_were_asked_for(
    tmp_path, monkeypatch, files, asked, threads
):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_threads, "_CGROUP", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if asked:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
    given = []
    with patch.multiple("torch", get_num_threads=lambda: 160, set_num_threads=given.append):
        host_threads.keep_within_quota()
    assert given == threads
