"""Writes a server's steps to a recording."""

import logging
import os
import random
from collections.abc import Callable

import msgspec
import numpy as np

from hpu_attn.attention.buckets.fitting.recording_format import (
    FORMAT_VERSION,
    HALVINGS,
    MOST_BYTES,
    Header,
    Phase,
    Sequences,
    StepLine,
)
from hpu_attn.attention.buckets.fitting.samples import Step
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.stored_limits import StoredLimits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime

logger = logging.getLogger(__name__)

_PROMPT_FAVOUR = 8  # Steps with prompts are mostly the rarer ones, and differ more.
_FILE_STARTS = [b'{"format_version":%d,"limits":' % version for version in (1, 2, 3)]


class Recorder:
    """Appends a random share of the steps to a file. A step that is left out costs one draw."""

    def __init__(self, path: str, limits: Limits, card: CardTime, settings: Settings) -> None:
        header = Header(
            FORMAT_VERSION,
            StoredLimits.of(limits),
            card.model.attention[0].window,
            contiguous=settings.contiguous,
            defrag=settings.defrag,
            profile=card.profile.to_document(),
            model=card.model,
            lazy=card.is_lazy,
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
        phase: Phase = "decode" if decoding.all() else "prompt"
        weight = self._weight(phase)
        if not self._has_stopped and self._random.random() * weight < 1:
            self._write(phase, Step.of(weight, batch(), decoding))

    def _weight(self, phase: Phase) -> int:
        """One step in so many gets a line, at the file's present size."""
        weight = 1 << min(self._size * HALVINGS // MOST_BYTES, HALVINGS)
        if phase == "prompt":
            return max(weight // _PROMPT_FAVOUR, 1)
        return weight

    def _write(self, phase: Phase, step: Step) -> None:
        """The file is opened each time, so moving it away starts a new recording."""
        try:
            with open(self._path, "ab", buffering=0) as file:
                self._size = file.tell()
                weight = min(int(step.weight), self._weight(phase))
                content = msgspec.json.encode(_line_of(phase, weight, step)) + b"\n"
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


def _line_of(phase: Phase, weight: int, step: Step) -> StepLine:
    sequences = Sequences.of(step.decode if phase == "decode" else step.prompt)
    line = StepLine(phase, weight, **msgspec.structs.asdict(sequences))
    if phase == "prompt" and len(step.decode.queries):
        line.decodes = Sequences.of(step.decode)
    return line
