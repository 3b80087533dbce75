"""A file past a limit is refused in one line, under a cap on memory and time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import check_tree, read_at_most

RESULTS = json.loads((Path(__file__).parents[1] / "fixtures/results_format_1.json").read_text())
READ_EACH = """
import json, resource, sys
from pathlib import Path
from hpu_attn.tools.bench.results import Results
from hpu_attn.config.errors import InputError
from hpu_attn.attention.buckets.file import read_bucket_file
from hpu_attn.config.profiles import load_profile

in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
readers = {"profile": load_profile, "buckets": read_bucket_file, "results": Results.load}
for kind, path in json.loads(sys.argv[1]):
    try:
        print("read", type(readers[kind](path)))
    except InputError as error:
        print(error)
"""


def aliases(first, form):
    """Ten anchors, each of which repeats the one before it nine times."""
    lines = [f"a{i}: &a{i} " + form % ", ".join([f"*a{i - 1}"] * 9) for i in range(1, 10)]
    return "\n".join([f"a0: &a0 {first}", *lines])


def test_a_file_past_a_limit_is_refused_in_one_line(tmp_path):
    ragged = [{"case": {str(i): 0}, "ms": {}, "figures": {}} for i in range(1000)]
    cases = [  # No text stands for a file without an end.
        ("profile", None, "limit of 64 KiB"),
        ("profile", "[" * 2000 + "]" * 2000, "more than 16 levels"),
        ("profile", aliases("[x]", "[%s]"), "more than 10000 values"),
        ("profile", aliases("{x: 1}", "{<<: [%s]}"), "more than 10000 values"),
        ("buckets", None, "limit of 1024 KiB"),
        ("buckets", "(" * 2000 + ")" * 2000, "nested parentheses"),
        ("buckets", "1, 1, " + "-" * 30000 + "1", "nests too deep"),
        ("buckets", "1, 1, " + "1+" * 10**5 + "1", "limit of 32768 characters"),
        ("results", None, "limit of 8192 KiB"),
        ("results", "[" * 10**6, "more than 16 levels"),
        ("results", "[" * 20 + "]" * 20, "more than 16 levels"),
        ("results", "[" + "0," * 10**6 + "0]", "more than 1000000 values"),
        ("results", json.dumps(RESULTS | {"suites": {"x": ragged}}), "more than 500000 cells"),
    ]
    files = []
    for number, (kind, text, _) in enumerate(cases):
        (tmp_path / str(number)).write_text(text or "")
        files.append((kind, str(tmp_path / str(number)) if text else "/dev/zero"))
    command = [sys.executable, "-c", READ_EACH, json.dumps(files)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (_, path), (*_, cause) in zip(done.stdout.splitlines(), files, cases, strict=True):
        assert path in line
        assert cause in line


def test_a_file_at_a_limit_is_read(tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 1024)
    assert len(read_at_most(tmp_path / "file", 1)) == 1024
    sixteen = json.loads("[" * 17 + "]" * 17)  # levels below the root
    check_tree(sixteen, iter, most_values=16)
    with pytest.raises(InputError, match="15 values"):
        check_tree(sixteen, iter, most_values=15)
    with pytest.raises(InputError, match="16 levels"):
        check_tree([sixteen], iter, most_values=99)
