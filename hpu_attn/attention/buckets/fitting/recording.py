"""A recording of a server's steps: JSON lines, which are only ever appended.

Each run begins with a line of its limits. Every further line is a `Sample`, and stands alone, so
several servers may write to one file. The larger the file, the fewer steps get a line.
"""

import logging
import os
import random
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import numpy as np

from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic, thinned
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError
from hpu_attn.config.files import read_at_most, text_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOST_BYTES = 64 << 20
_HALVINGS = 32  # of the share of steps that get a line, on the way to MOST_BYTES
_PROMPT_FAVOUR = 8  # Steps with prompts are the rarer ones, and their lines are short.
_START = b'{"format_version":%d,"limits":' % FORMAT_VERSION

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _Run(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    limits: Limits
    window: _Positive | None


class _Line(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    phase: Literal["decode", "prompt"]
    weight: Annotated[int, msgspec.Meta(ge=1, le=2**_HALVINGS)]
    contexts: Annotated[list[_Count], msgspec.Meta(min_length=1)]
    queries: list[_Positive]
    parents: list[_Count] = []
    common: list[_Count] = []

    def sample(self, weight: float) -> Sample:
        contexts, queries = np.array(self.contexts), np.array(self.queries)
        if not self.common:
            return Sample.unshared(weight, contexts, queries)
        return Sample(weight, contexts, queries, np.array(self.parents), np.array(self.common))

    def check(self) -> None:
        sharing = (self.parents, self.common) if self.parents or self.common else ()
        if any(len(numbers) != len(self.contexts) for numbers in (self.queries, *sharing)):
            raise InputError("its lists differ in length.")
        if any(self.common[:1]) or any(x >= max(i, 1) for i, x in enumerate(self.parents)):
            raise InputError("a sequence shares blocks with one that does not come before it.")


class Recorder:
    """Appends a random share of the steps to a file. A step that is left out costs two draws."""

    def __init__(self, path: str, limits: Limits, window: int | None) -> None:
        self._path, self._random = os.path.expanduser(path), random.Random()
        self._run = msgspec.json.encode(_Run(FORMAT_VERSION, limits, window)) + b"\n"
        self._has_begun = self._has_stopped = False
        where = f"HPU_ATTN_RECORD_STEPS={path!r}"
        try:
            with open(self._path, "a+b") as file:
                self._size = file.seek(0, os.SEEK_END)
                file.seek(0)
                start = file.read(len(_START))
        except OSError as error:
            raise InputError(f"{where} cannot be written: {error.strerror or error}.") from None
        if start not in (b"", _START):
            raise InputError(f"{where} is a file that holds something else. Name a new one.")

    def record(self, decoding: np.ndarray, batch: Callable[[], Batch]) -> None:
        """`decoding` marks the step's sequences that decode. `batch` is called only if needed."""
        made = None
        for phase in ("decode", "prompt"):
            weight = self._weight(phase)
            if self._has_stopped or self._random.random() * weight >= 1:
                continue
            if len(sequences := (decoding == (phase == "decode")).nonzero()[0]):
                made = made or batch()
                self._write(phase, Sample.of(weight, made, sequences))

    def _weight(self, phase: str) -> int:
        weight = 1 << min(self._size * _HALVINGS // MOST_BYTES, _HALVINGS)
        return weight if phase == "decode" else max(weight // _PROMPT_FAVOUR, 1)

    def _write(self, phase: Literal["decode", "prompt"], sample: Sample) -> None:
        """The file is opened each time, so moving it away starts a new recording."""
        arrays = sample[1:] if sample.common.any() else (sample.contexts, sample.queries)
        lists = [numbers.tolist() for numbers in arrays]
        try:
            with open(self._path, "ab", buffering=0) as file:
                self._size = file.tell()
                weight = min(int(sample.weight), self._weight(phase))
                content = msgspec.json.encode(_Line(phase, weight, *lists)) + b"\n"
                if not (self._has_begun and self._size):  # The run before may have ended mid-line.
                    content = b"\n" * bool(self._size) + self._run + content
                if self._size + len(content) > MOST_BYTES:
                    raise OSError(f"it has reached its limit of {MOST_BYTES >> 20} MiB")
                if file.write(content) < len(content):
                    raise OSError("there is no room for it")
        except OSError as error:
            self._has_stopped = True
            cause = error.strerror or error
            logger.warning("No further steps are recorded to %s: %s.", self._path, cause)
        self._has_begun = True


def read_recording(path: str) -> tuple[Limits, Traffic]:
    """The limits of the file's last run, and the steps of all its runs."""
    try:
        texts = text_of(read_at_most(path, MOST_BYTES >> 10)).split("\n")
    except OSError as error:
        raise InputError(f"Recording {path!r} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"Recording {path}: {error}") from None
    numbered = [(number, text) for number, text in enumerate(texts, 1) if text.strip()]
    # A line may be cut short at the end of a run: its server is still writing, or was killed.
    begins_run = [*('"format_version"' in text for _, text in numbered), True]
    run, lines = None, []
    for i, (number, text) in enumerate(numbered):
        try:
            if run and begins_run[i + 1] and not text.rstrip().endswith("}"):
                continue
            if begins_run[i]:
                run = _run_of(text)
            elif run:
                lines.append(_line_of(text))
            else:
                raise InputError("it is not what HPU_ATTN_RECORD_STEPS writes.")
        except InputError as error:
            raise InputError(f"Recording {path}, line {number}: {error}") from None
    if not (run and lines):
        raise InputError(f"Recording {path} holds no step. Send its server some requests first.")
    decode, prompt = (
        [line.sample(weight) for weight, line in thinned([x for x in lines if x.phase == phase])]
        for phase in ("decode", "prompt")
    )
    return run.limits, Traffic(decode, prompt, run.window)


def _run_of(text: str) -> _Run:
    document = strict_json.convert(strict_json.load(text.encode()), dict)
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"its format_version is {version!r:.20}, and this release reads {FORMAT_VERSION}."
        )
    return strict_json.convert(document, _Run)


def _line_of(text: str) -> _Line:
    try:
        line = msgspec.json.decode(text, type=_Line)
    except msgspec.DecodeError as error:
        raise InputError(f"it is no step: {error!s:.200}.") from None
    line.check()
    return line
