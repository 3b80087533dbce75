"""The file to which a server records its steps."""

from pathlib import Path

import numpy as np
import pytest

from hpu_attn.attention.buckets.fitting import recording
from hpu_attn.attention.buckets.fitting.recording import Recorder, read_recording
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.config.errors import InputError

LIMITS = Limits(4, 48, 12, 20, 4, further_groups=((5, 0.5),))
TEXT = (Path(__file__).parents[2] / "fixtures/recording_format_1.jsonl").read_text()
RUN, STEP = TEXT.splitlines()[:2]


def record(recorder, steps=1, length=9):
    """Steps of two decodes and a prompt."""
    batch = Batch.compact(np.array([length, 5, 7]), np.array([1, 1, 7]), 4)
    for _ in range(steps):
        recorder.record(batch.query_lens == 1, lambda: batch)


def read(folder, text, encoding="utf-8", newline="\n"):
    (folder / "r").write_text(text, encoding, newline=newline)
    return read_recording(str(folder / "r"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_the_first_format_opens(tmp_path, encoding, newline):
    limits, traffic = read(tmp_path, TEXT, encoding, newline)
    assert limits == LIMITS
    assert [x.queries.tolist() for x in traffic.prompt] == [[11], [3, 5]]
    assert [x.weight for x in traffic.decode] == [1, 4]
    blocks = traffic.decode[1].batch(limits, None, 0).blocks
    assert blocks.tolist() == [0, 1, 2, 3, 0, 1, 4, 0, 1, 5, 6]


def test_a_kill_at_any_byte_loses_at_most_one_line_even_after_a_restart(tmp_path):
    for length in range(len(RUN) + len(STEP) + 1, len(TEXT)):
        whole = sum(line.endswith("}") for line in TEXT[:length].splitlines()[1:])
        _, traffic = read(tmp_path, TEXT[:length])
        assert len(traffic.decode) + len(traffic.prompt) == whole
        record(Recorder(str(tmp_path / "r"), LIMITS, None))
        _, traffic = read_recording(str(tmp_path / "r"))
        assert len(traffic.decode) + len(traffic.prompt) == whole + 2


def test_a_long_run_stays_small_and_its_late_steps_count_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MOST_BYTES", 1 << 20)
    recorder = Recorder(str(tmp_path / "r"), LIMITS, None)
    recorder._random.seed(0)
    record(recorder, 10_000, length=9)
    record(recorder, 30_000, length=20)
    assert (tmp_path / "r").stat().st_size < 1 << 19
    _, traffic = read_recording(str(tmp_path / "r"))
    assert sum(x.weight for x in traffic.prompt) == pytest.approx(40_000, rel=0.15)
    for context, steps in ((8, 10_000), (19, 30_000)):
        found = sum(x.weight for x in traffic.decode if x.contexts[0] == context)
        assert found == pytest.approx(steps, rel=0.3)


def test_a_full_file_stops_the_recording_and_not_the_server(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recording, "MOST_BYTES", 1024)
    monkeypatch.setattr(recording, "_HALVINGS", 0)
    record(Recorder(str(tmp_path / "r"), LIMITS, None), 50)
    assert 900 < (tmp_path / "r").stat().st_size <= 1024
    assert caplog.text.count("No further steps are recorded") == 1


def test_so_does_a_folder_that_is_gone(tmp_path, caplog):
    (folder := tmp_path / "folder").mkdir()
    recorder = Recorder(str(folder / "r"), LIMITS, None)
    folder.rename(tmp_path / "moved")
    record(recorder, 3)
    assert caplog.text.count("No such file or directory") == 1


def test_moving_the_file_away_starts_a_new_recording(tmp_path):
    recorder = Recorder(str(tmp_path / "r"), LIMITS, None)
    record(recorder, 3)
    (tmp_path / "r").rename(tmp_path / "old")
    record(recorder, 2)
    assert [len(read_recording(str(tmp_path / x))[1].decode) for x in ("old", "r")] == [3, 2]


def test_another_file_is_never_written_to(tmp_path):
    (tmp_path / "r").write_text("(1, 1, 8)")
    with pytest.raises(InputError, match=r"HPU_ATTN_RECORD_STEPS=.* holds something else"):
        Recorder(str(tmp_path / "r"), LIMITS, None)
    assert (tmp_path / "r").read_text() == "(1, 1, 8)"
    with pytest.raises(InputError, match="cannot be written: Is a directory"):
        Recorder(str(tmp_path), LIMITS, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "holds no step"),
        (TEXT, RUN, "holds no step"),
        (RUN, "(1, 1, 8)", "line 1: it is not what HPU_ATTN_RECORD_STEPS writes"),
        ('"format_version":1', '"format_version":2,"new":1', "line 1: its format_version is 2"),
        ('"num_blocks":20', '"num_blocks":0', "line 1: .*num_blocks"),
        (STEP, STEP[:-9], "line 2: it is no step"),
        (STEP, "[" * 10**5, "line 2: it is no step"),
        ("[3,5]", "[3]", "line 4: its lists differ in length"),
        ("[3,5]", "[3,0]", "line 4: .*>= 1"),
        ('"parents":[0,0]', '"parents":[0,1]', "line 4: a sequence shares blocks with one"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT.replace(old, new))
