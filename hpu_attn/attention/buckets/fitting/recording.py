"""Reads a recording of a server's steps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple

import msgspec

from hpu_attn.attention.buckets.fitting.bounds import check_bounds
from hpu_attn.attention.buckets.fitting.recording_format import (
    FORMAT_VERSION,
    MOST_BYTES,
    Header,
    Phase,
    StepLine,
)
from hpu_attn.attention.buckets.fitting.samples import Step, Traffic, thinned
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError
from hpu_attn.config.fields import check_version, convert
from hpu_attn.config.files import read_at_most, text_of
from hpu_attn.config.profiles import Profile, profile_from
from hpu_attn.config.settings import Settings
from hpu_attn.cost.model_size import LLAMA_3_8B, ModelSize

# Where a line begins, though the one before it has lost its end.
_LINE_START = re.compile(r'\ufeff?(?=\{"format_version":\d+,"limits":|\{"phase":)')

_PHASES: tuple[Phase, ...] = ("decode", "prompt")


_Lines = dict[Phase, list[StepLine]]


@dataclass(frozen=True)
class RecordedServer:
    """What decided the buckets and the plans of the server that was recorded."""

    limits: Limits
    window: int | None
    profile: Profile | None  # Version 1 does not tell.
    contiguous: bool | None
    defrag: bool | None
    model: ModelSize
    is_lazy: bool
    has_whole_steps: bool  # Before format 3, a step's decodes and prompts lie apart.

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


def read_recording(path: str) -> Recording:
    try:
        text = text_of(read_at_most(path, MOST_BYTES >> 10))
    except OSError as error:
        raise InputError(f"Recording {path!r} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"Recording {path}: {error}") from None
    server = None
    whole_steps: _Lines = {phase: [] for phase in _PHASES}
    phases: _Lines = {phase: [] for phase in _PHASES}
    for line in _whole_lines(text):
        try:
            if line.is_header:
                server = _read_header(line.text)
            elif server:
                step = _read_step(line.text, server.limits.block_size)
                lines = whole_steps if server.has_whole_steps else phases
                lines[step.phase].append(step)
            else:
                raise InputError("it is not what HPU_ATTN_RECORD_STEPS writes.")
        except InputError as error:
            raise InputError(f"Recording {path}, line {line.number}: {error}") from None
    steps = _thinned(whole_steps["decode"]) + _thinned(whole_steps["prompt"])
    steps += _paired(_thinned(phases["decode"]), _thinned(phases["prompt"]))
    if not (server and steps):
        raise InputError(f"Recording {path} holds no step. Send its server some requests first.")
    return Recording(server, Traffic.of_steps(steps, server.window))


def _thinned(lines: list[StepLine]) -> list[Step]:
    return [line.step(weight) for weight, line in thinned(lines)]


def _paired(decodes: list[Step], prompts: list[Step]) -> list[Step]:
    """Give each prompt of format 1 or 2 the decodes that were recorded at about that time."""
    if not decodes:
        return prompts
    mixed = []
    for i, step in enumerate(prompts):
        beside = decodes[i * len(decodes) // len(prompts)].decode
        mixed.append(Step(beside, step.prompt).weighing(step.weight))
    return decodes + mixed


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
    header = convert(document, Header)
    limits = header.limits.limits()
    check_bounds(limits)
    try:
        profile = None if header.profile is None else profile_from(header.profile)
    except InputError as error:
        raise InputError(f"its profile cannot be used: {error}") from None
    model = header.model or _stand_in(header)
    return RecordedServer(
        limits,
        header.window,
        profile,
        header.contiguous,
        header.defrag,
        model,
        header.lazy,
        has_whole_steps=header.format_version >= 3,
    )


def _stand_in(header: Header) -> ModelSize:
    """Give Llama 3 8B the windows of a model of which the recording tells no more."""
    further_groups = header.limits.further_groups
    widest_share = 1 - sum(share for _, share in further_groups)
    [full] = LLAMA_3_8B.attention
    attention = [
        replace(full, window=window, layers=max(round(share * full.layers), 1))
        for window, share in [(header.window, widest_share), *further_groups]
    ]
    return replace(LLAMA_3_8B, attention=tuple(attention))


def _read_step(text: str, block_size: int) -> StepLine:
    try:
        step = msgspec.json.decode(text, type=StepLine)
    except msgspec.ValidationError:  # This is slower, and its message has the value.
        step = convert(strict_json.load(text.encode()), StepLine, "step")
    except msgspec.DecodeError as error:
        raise InputError(f"it is no step: {error!s:.200}.") from None
    step.check(block_size)
    if step.decodes:
        step.decodes.check(block_size)
    return step
