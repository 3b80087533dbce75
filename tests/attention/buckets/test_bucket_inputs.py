"""The bucket file and the range flags, as users write them."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.file import read_bucket_file
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.ranges import ladder
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from tests.attention.planning.steps import llama_time

LINEAR = {"VLLM_EXPONENTIAL_BUCKETING": "false"}


def read(folder, content):
    (folder / "b.txt").write_bytes(content)
    return read_bucket_file(str(folder / "b.txt"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'(1, 1, "96")', "it has quotes"),
        (b"(1, 1, 050)", "050 has a leading zero"),
        (b"(1, 1, [512, 1,000])", "000 .* thousands separator"),
        (b"(1; 1; 96)", "the character ';'"),
        (b"(1, 1, 2*64)", r"the character '\*'"),
        (b"(1, 1, 64+64)", "arithmetic"),
        (b"(1, 1, [[64]])", "a nested list"),
        (b"(1, 1, True)", "'true' is not a whole number"),
        (b"(1, 1, 4k)", "4k is not a whole number"),
        (b"(1, 1, -4)", "blocks is -4"),
        (b"(1, 1, 64", "never closed"),
        ("(1,\xa01, 96)".encode("cp1252"), "encoding is not UTF-8"),
        ("(1, 1, 96)".encode("utf-16-le"), "encoding is not UTF-8"),
    ],
)
def test_a_message_names_the_cause(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"b.txt, line 2: .*{cause}"):
        read(tmp_path, b"# caf\xe9\n" + line)


SIZES = st.integers(1, 9999)
AXES = st.one_of(
    SIZES,
    st.lists(SIZES, min_size=1, max_size=3),
    st.builds(lambda first, step: range(first, first + 3 * step, step), SIZES, SIZES),
)


@given(st.tuples(AXES, AXES, AXES), st.sampled_from(["", " ", "\t", "\xa0"]))
def test_a_line_gives_the_product_of_its_items(tmp_path, axes, space):
    text = f"{space}{axes}{space}# ({axes})".replace(" ", space)
    expected = product(*([axis] if isinstance(axis, int) else axis for axis in axes))
    assert read(tmp_path, text.encode()) == list(expected)


PIECES = [*"()[],-+.09#_e \n\0", "range(", "0x", "9" * 30, "not ", "None", "...", "\xe9", "\u0663"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=2).map("".join)


@settings(max_examples=300)
@given(NOISE, NOISE, NOISE)
def test_a_mangled_line_is_refused_or_read_as_python_reads_it(tmp_path, a, b, c):
    text = f"(2{a}, [1, {b}8], range(4, {c}9))"
    try:
        buckets, message = read(tmp_path, text.encode()), ""
    except InputError as error:
        buckets, message = None, str(error)
    assert "\n" not in message
    if buckets:
        axes = eval(text, {"__builtins__": {"range": range}})
        assert buckets == list(product(*([x] if isinstance(x, int) else x for x in axes)))


@pytest.mark.parametrize(("length", "blocks"), [(32768, 4096), (131072, 8192), (2**20, 10**5)])
def test_linear_buckets_reach_a_long_context(length, blocks):
    limits = Limits(256, length, 8192, blocks, 128)
    buckets = design_buckets(limits, Settings.from_env(LINEAR), llama_time())
    assert max(shape.context for shape in buckets.prompt_parts) >= length - 128
    assert max(shape.blocks for shape in buckets.decode) == blocks


def test_only_a_default_step_widens():
    def sizes(high, **flags):
        settings = Settings.from_env(LINEAR | flags)
        return ladder(settings, "PROMPT_QUERY", low=128, step=128, high=high, top=high)

    assert sizes(2048) == list(range(128, 2049, 128))
    assert sizes(8192) == [128, 256, *range(512, 8193, 512)]
    assert sizes(8192, VLLM_PROMPT_QUERY_BUCKET_STEP="128") == list(range(128, 8193, 128))
