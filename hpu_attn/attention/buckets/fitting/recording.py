"""A recording of a server's steps: JSON lines, which are only ever appended.

Each run begins with a header, which describes the server. Every other line is one phase of a step,
and stands alone, so several servers may write to one file. The larger the file, the fewer steps get
a line.
"""

import logging
import os
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from hpu_attn.attention.buckets.fitting.bounds import MOST_BLOCKS_IN_A_STEP, check_bounds
from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic, thinned
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.stored_limits import StoredLimits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError
from hpu_attn.config.fields import Count, Positive, check_version, convert
from hpu_attn.config.files import read_at_most, text_of
from hpu_attn.config.profiles import Profile, profile_from
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B, ModelSize

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3  # Version 2 lacks the header's model, and 1 also its profile and flags.
MOST_BYTES = 64 << 20
_HALVINGS = 32  # of the share of steps that get a line, on the way to MOST_BYTES
_PROMPT_FAVOUR = 8  # Steps with prompts are the rarer ones, and their lines are short.
_FILE_STARTS = [b'{"format_version":%d,"limits":' % version for version in (1, 2, 3)]
# Where a line begins, though the one before it has lost its end.
_LINE_START = re.compile(r'\ufeff?(?=\{"format_version":\d+,"limits":|\{"phase":)')

_Phase = Literal["decode", "prompt"]
_PHASES: tuple[_Phase, ...] = ("decode", "prompt")


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    limits: StoredLimits
    window: Positive | None
    contiguous: bool | None = None  # VLLM_CONTIGUOUS_PA
    defrag: bool | None = None  # VLLM_DEFRAG
    profile: dict[str, object] | None = None  # what a profile's file would hold
    model: ModelSize | None = None


class _Step(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    phase: _Phase
    weight: Annotated[int, msgspec.Meta(ge=1, le=2**_HALVINGS)]
    contexts: Annotated[list[Count], msgspec.Meta(min_length=1)]
    queries: list[Positive]
    parents: list[Count] = []
    common: list[Count] = []

    @classmethod
    def of(cls, phase: _Phase, weight: int, sample: Sample) -> "_Step":
        step = cls(phase, weight, sample.contexts.tolist(), sample.queries.tolist())
        if sample.common.any():
            step.parents = sample.parents.tolist()
            step.common = sample.common.tolist()
        return step

    def sample(self, weight: float) -> Sample:
        contexts = np.array(self.contexts)
        queries = np.array(self.queries)
        if not self.common:
            return Sample.unshared(weight, contexts, queries)
        return Sample(weight, contexts, queries, np.array(self.parents), np.array(self.common))

    def check(self, block_size: int) -> None:
        lengths = {len(self.contexts), len(self.queries)}
        if self.parents or self.common:
            lengths |= {len(self.parents), len(self.common)}
        if len(lengths) > 1:
            raise InputError("its lists differ in length.")
        has_later_parent = any(parent >= max(i, 1) for i, parent in enumerate(self.parents))
        if any(self.common[:1]) or has_later_parent:
            raise InputError("a sequence shares blocks with one that does not come before it.")
        blocks = sum(self.contexts) // block_size
        if blocks > MOST_BLOCKS_IN_A_STEP:
            raise InputError(
                f"its contexts take {blocks} blocks, above the limit of {MOST_BLOCKS_IN_A_STEP}."
            )


@dataclass(frozen=True)
class RecordedServer:
    """What decided the buckets and the plans of the server that was recorded."""

    limits: Limits
    window: int | None
    profile: Profile | None  # Version 1 does not tell.
    contiguous: bool | None
    defrag: bool | None
    model: ModelSize

    def settings(self, ours: Settings) -> Settings:
        """Add the server's flags to `ours`. A flag that the environment sets outranks them."""
        if "VLLM_CONTIGUOUS_PA" not in ours.given:
            ours = replace(ours, contiguous=self.contiguous)
        if "VLLM_DEFRAG" not in ours.given:
            ours = replace(ours, defrag=self.defrag)
        return ours


class Recording(NamedTuple):
    server: RecordedServer  # of the file's last run
    traffic: Traffic  # of all its runs


class Recorder:
    """Appends a random share of the steps to a file. A step that is left out costs two draws."""

    def __init__(self, path: str, limits: Limits, card: CardTime, settings: Settings) -> None:
        header = _Header(
            FORMAT_VERSION,
            StoredLimits.of(limits),
            card.model.attention[0].window,
            contiguous=settings.contiguous,
            defrag=settings.defrag,
            profile=card.profile.to_document(),
            model=card.model,
        )
        self._header = msgspec.json.encode(header) + b"\n"
        self._path = os.path.expanduser(path)
        self._random = random.Random()
        self._has_begun = False
        self._has_stopped = False
        flag = f"HPU_ATTN_RECORD_STEPS={path!r}"
        try:
            with open(self._path, "a+b") as file:
                self._size = file.seek(0, os.SEEK_END)
                file.seek(0)
                start = file.read(len(_FILE_STARTS[0]))
        except OSError as error:
            raise InputError(f"{flag} cannot be written: {error.strerror or error}.") from None
        if start and start not in _FILE_STARTS:
            raise InputError(f"{flag} is a file that holds something else. Name a new one.")

    def record(self, decoding: np.ndarray, batch: Callable[[], Batch]) -> None:
        """`decoding` marks the step's sequences that decode. `batch` is called only if needed."""
        made = None
        for phase in _PHASES:
            weight = self._weight(phase)
            if self._has_stopped or self._random.random() * weight >= 1:
                continue
            sequences = np.flatnonzero(decoding == (phase == "decode"))
            if len(sequences):
                made = made or batch()
                self._write(phase, Sample.of(weight, made, sequences))

    def _weight(self, phase: _Phase) -> int:
        """One step in so many gets a line, at the file's present size."""
        weight = 1 << min(self._size * _HALVINGS // MOST_BYTES, _HALVINGS)
        if phase == "prompt":
            return max(weight // _PROMPT_FAVOUR, 1)
        return weight

    def _write(self, phase: _Phase, sample: Sample) -> None:
        """The file is opened each time, so moving it away starts a new recording."""
        try:
            with open(self._path, "ab", buffering=0) as file:
                self._size = file.tell()
                weight = min(int(sample.weight), self._weight(phase))
                content = msgspec.json.encode(_Step.of(phase, weight, sample)) + b"\n"
                if not self._size:
                    content = self._header + content
                elif not self._has_begun:  # The run before may have ended in mid-line.
                    content = b"\n" + self._header + content
                if self._size + len(content) > MOST_BYTES:
                    raise OSError(f"it has reached its limit of {MOST_BYTES >> 20} MiB")
                if file.write(content) < len(content):
                    raise OSError("there is no room for it")
        except OSError as error:
            self._has_stopped = True
            cause = error.strerror or error
            logger.warning("No further steps are recorded to %s: %s.", self._path, cause)
        self._has_begun = True


def read_recording(path: str) -> Recording:
    try:
        text = text_of(read_at_most(path, MOST_BYTES >> 10))
    except OSError as error:
        raise InputError(f"Recording {path!r} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"Recording {path}: {error}") from None
    server = None
    steps: dict[_Phase, list[_Step]] = {phase: [] for phase in _PHASES}
    for line in _whole_lines(text):
        try:
            if line.is_header:
                server = _read_header(line.text)
            elif server:
                step = _read_step(line.text, server.limits.block_size)
                steps[step.phase].append(step)
            else:
                raise InputError("it is not what HPU_ATTN_RECORD_STEPS writes.")
        except InputError as error:
            raise InputError(f"Recording {path}, line {line.number}: {error}") from None
    if not (server and any(steps.values())):
        raise InputError(f"Recording {path} holds no step. Send its server some requests first.")
    decode = [step.sample(weight) for weight, step in thinned(steps["decode"])]
    prompt = [step.sample(weight) for weight, step in thinned(steps["prompt"])]
    return Recording(server, Traffic(decode, prompt, server.window))


class _Line(NamedTuple):
    number: int
    text: str

    @property
    def is_header(self) -> bool:
        return '"format_version"' in self.text


def _lines(text: str) -> Iterator[_Line]:
    """Two lines have one number if they were joined without a newline."""
    for number, joined in enumerate(re.split(r"\r\n?|\n", text), 1):
        for part in _LINE_START.split(joined):
            if part.strip():
                yield _Line(number, part.strip())


def _whole_lines(text: str) -> Iterator[_Line]:
    """Leave out each line that was cut short, because its server was killed or is still writing."""
    for line, following in pairwise(chain(_lines(text), [None])):
        assert line
        ends_a_run = not following or following.is_header or following.number == line.number
        if not (ends_a_run and _is_cut_short(line.text)):
            yield line


def _is_cut_short(text: str) -> bool:
    """Whether the text opens a JSON object and does not close it."""
    outside_strings = re.sub(r'"(?:[^"\\]|\\.?)*"?', "", text)
    return text.startswith("{") and outside_strings.count("{") > outside_strings.count("}")


def _read_header(text: str) -> RecordedServer:
    document = strict_json.load(text.encode())
    check_version(document, FORMAT_VERSION)
    header = convert(document, _Header)
    limits = header.limits.limits()
    check_bounds(limits)
    try:
        profile = None if header.profile is None else profile_from(header.profile)
    except InputError as error:
        raise InputError(f"its profile cannot be used: {error}") from None
    model = header.model or _stand_in(header)
    return RecordedServer(limits, header.window, profile, header.contiguous, header.defrag, model)


def _stand_in(header: _Header) -> ModelSize:
    """Give Llama 3 8B the windows of a model of which the recording tells no more."""
    further_groups = header.limits.further_groups
    widest_share = 1 - sum(share for _, share in further_groups)
    [full] = LLAMA_3_8B.attention
    attention = [
        replace(full, window=window, layers=max(round(share * full.layers), 1))
        for window, share in [(header.window, widest_share), *further_groups]
    ]
    return replace(LLAMA_3_8B, attention=tuple(attention))


def _read_step(text: str, block_size: int) -> _Step:
    try:
        step = msgspec.json.decode(text, type=_Step)
    except msgspec.ValidationError:  # This is slower, and its message has the value.
        step = convert(strict_json.load(text.encode()), _Step, "step")
    except msgspec.DecodeError as error:
        raise InputError(f"it is no step: {error!s:.200}.") from None
    step.check(block_size)
    return step
