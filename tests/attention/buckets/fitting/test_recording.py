"""The file to which a server records its steps."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hpu_attn.attention.buckets.fitting import recorder as recorder_module
from hpu_attn.attention.buckets.fitting.recorder import Recorder
from hpu_attn.attention.buckets.fitting.recording import read_recording
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B

LIMITS = Limits(4, 48, 12, 20, 4)
FIXTURES = Path(__file__).parents[3] / "fixtures"
TEXT = (FIXTURES / "recording_format_1.jsonl").read_text()
SECOND = (FIXTURES / "recording_format_2.jsonl").read_text()
RUN, STEP = TEXT.splitlines()[:2]
MODEL = replace(LLAMA_3_8B, layers=7)
GAUDI2 = load_profile("gaudi2")


def recorder_of(path, profile=GAUDI2, **flags):
    return Recorder(str(path), LIMITS, CardTime(profile, MODEL), Settings(**flags))


def count_steps(recording):
    return len(recording.traffic.decode) + len(recording.traffic.prompt)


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
    server, traffic = read(tmp_path, TEXT, encoding, newline)
    assert (server.limits, server.profile) == (LIMITS, None)
    assert [(size.window, size.layers) for size in server.model.attention] == [(None, 16), (5, 16)]
    assert [x.queries.tolist() for x in traffic.prompt] == [[11], [3, 5]]
    assert [x.weight for x in traffic.decode] == [1, 4]
    blocks = traffic.decode[1].batch(LIMITS, None, 0).blocks
    assert blocks.tolist() == [0, 1, 2, 3, 0, 1, 4, 0, 1, 5, 6]


def test_the_second_format_opens(tmp_path):
    server, traffic = read(tmp_path, SECOND)
    assert (server.limits, server.contiguous, server.defrag) == (LIMITS, None, False)
    assert (server.profile.name, server.profile.gathered_block_cost) == ("gaudi2", 0.94)
    assert [sample.queries.tolist() for sample in traffic.prompt] == [[11], [3, 5]]
    assert [sample.weight for sample in traffic.decode] == [1, 4]


def test_the_third_format_opens():
    server, traffic = read_recording(str(FIXTURES / "recording_format_3.jsonl"))
    assert (server.limits, server.profile.name, server.defrag) == (LIMITS, "gaudi2", False)
    assert (server.model.layers, server.model.attention[0].kv_heads) == (7, 8)
    assert [sample.contexts.tolist() for sample in traffic.beside] == [[8, 4]]
    assert [sample.contexts.tolist() for sample in traffic.decode] == [[9, 5]]
    assert server.is_lazy
    assert [sample.queries.tolist() for sample in traffic.prompt] == [[7]]


def test_a_recording_holds_the_profile_and_the_flags_of_its_last_run(tmp_path):
    (tmp_path / "r").write_text(TEXT)
    profile = replace(GAUDI2, name="mine", sliced_block_cost=2.5)
    record(recorder_of(tmp_path / "r", profile, contiguous=True, defrag=False))
    server, _ = read_recording(str(tmp_path / "r"))
    assert (server.profile, server.model) == (profile, MODEL)
    assert server.settings(Settings()) == Settings(contiguous=True, defrag=False)
    assert server.settings(Settings.from_env({"VLLM_CONTIGUOUS_PA": "auto"})).contiguous is None


@pytest.mark.parametrize(
    ("first", "second"),
    [(TEXT, SECOND), (SECOND, TEXT), (TEXT, "\ufeff" + TEXT), (TEXT, "\n" + TEXT)],
    ids=["1, 2", "2, 1", "byte-order mark", "newline"],
)
def test_a_recording_cut_at_any_byte_and_joined_to_another_loses_only_that_line(
    tmp_path, first, second
):
    for length in range(len(first)):
        whole = sum(line.endswith("}") for line in first[:length].splitlines()[1:])
        assert count_steps(read(tmp_path, first[:length] + second)) == whole + 4


def test_a_line_cut_short_by_one_of_two_writers_does_not_spoil_the_others(tmp_path):
    assert count_steps(read(tmp_path, TEXT.replace(STEP, STEP[:-9] + STEP))) == 4


def test_a_kill_at_any_byte_loses_at_most_one_line_even_after_a_restart(tmp_path):
    for length in range(len(RUN) + len(STEP) + 1, len(TEXT)):
        whole = sum(line.endswith("}") for line in TEXT[:length].splitlines()[1:])
        _, traffic = read(tmp_path, TEXT[:length])
        assert len(traffic.decode) + len(traffic.prompt) == whole
        record(recorder_of(tmp_path / "r"))
        _, traffic = read_recording(str(tmp_path / "r"))
        assert len(traffic.decode) + len(traffic.prompt) == whole + 1


def test_a_long_run_stays_small_and_counts_its_steps_to_within_30_percent(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MOST_BYTES", 1 << 20)
    recorder = recorder_of(tmp_path / "r")
    recorder._random.seed(0)
    record(recorder, 10_000, length=9)
    record(recorder, 30_000, length=20)
    assert (tmp_path / "r").stat().st_size < 1 << 19
    _, traffic = read_recording(str(tmp_path / "r"))
    assert sum(x.weight for x in traffic.prompt) == pytest.approx(40_000, rel=0.15)
    for context, steps in ((8, 10_000), (19, 30_000)):
        found = sum(x.weight for x in traffic.beside if x.contexts[0] == context)
        assert found == pytest.approx(steps, rel=0.3)


def test_a_full_file_stops_the_recording_and_not_the_server(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder_module, "MOST_BYTES", 4096)
    monkeypatch.setattr(recorder_module, "HALVINGS", 0)
    record(recorder_of(tmp_path / "r"), 50)
    assert 3900 < (tmp_path / "r").stat().st_size <= 4096
    assert caplog.text.count("No further steps are recorded") == 1


def test_a_folder_that_is_gone_stops_the_recording_and_not_the_server(tmp_path, caplog):
    (folder := tmp_path / "folder").mkdir()
    recorder = recorder_of(folder / "r")
    folder.rename(tmp_path / "moved")
    record(recorder, 3)
    assert caplog.text.count("No such file or directory") == 1


def test_moving_the_file_away_starts_a_new_recording(tmp_path):
    recorder = recorder_of(tmp_path / "r")
    record(recorder, 3)
    (tmp_path / "r").rename(tmp_path / "old")
    record(recorder, 2)
    assert [len(read_recording(str(tmp_path / x))[1].prompt) for x in ("old", "r")] == [3, 2]


def test_another_file_is_never_written_to(tmp_path):
    (tmp_path / "r").write_text("(1, 1, 8)")
    with pytest.raises(InputError, match=r"HPU_ATTN_RECORD_STEPS=.* holds something else"):
        recorder_of(tmp_path / "r")
    assert (tmp_path / "r").read_text() == "(1, 1, 8)"
    with pytest.raises(InputError, match="cannot be written: Is a directory"):
        recorder_of(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "holds no step"),
        (
            TEXT,
            SECOND.replace('"name":"gaudi2",', ""),
            "line 1: its profile .* lacks the key 'name'",
        ),
        (TEXT, RUN, "holds no step"),
        (RUN, "(1, 1, 8)", "line 1: it is not what HPU_ATTN_RECORD_STEPS writes"),
        ('"format_version":1', '"format_version":4,"new":1', "line 1: format_version=4 is newer"),
        ('"num_blocks":20', '"num_blocks":2000000000', "line 1: num_blocks=2000000000 is above"),
        ('"max_num_seqs":4', '"max_num_seqs":1000000', "line 1: max_num_seqs=1000000 is above"),
        ('"max_model_len":48', f'"max_model_len":{10**30}', "line 1: .*max_model_len"),
        ('tokens":12', 'tokens":1000000000', "line 1: max_num_batched_tokens=1000000000 is above"),
        ('"block_size":4', '"block_size":1000000', "line 1: block_size=1000000 is above"),
        ('decode":1', 'decode":100000', "line 1: tokens_per_decode=100000 is above"),
        (RUN, RUN.replace(":48", ":16000000").replace(":20", ":16000000"), "a step of 16000000"),
        ("[[5,0.5]]", "[[0,0.5]]", "line 1: .*further_groups"),
        ("[[5,0.5]]", "[[5,0.5],[3,0.6]]", "line 1: .*add up to less than 1"),
        ("[12,11,13]", "[2000000000,11,13]", "line 5: its contexts take 500000006 blocks"),
        ('"num_blocks":20', '"num_blocks":0', "line 1: .*num_blocks"),
        (STEP, STEP[:-9], "line 2: it is no step"),
        (STEP, "[" * 10**5, "line 2: it nests more than 16 levels"),
        ("[3,5]", "[3]", "line 4: its lists differ in length"),
        ("[3,5]", "[3,0]", r"line 4: step.queries\[1\]=0: expected int >= 1"),
        ('"parents":[0,0]', '"parents":[0,1]', "line 4: a sequence shares blocks with one"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT.replace(old, new))
