"""The embeddings of images on the device, and which of them each token of a step takes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.planning.batch import Chunks, Ints, starts_of
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.step import Image
from hpu_attn.engine.towers.encoder import ImageEncoder
from hpu_attn.engine.towers.tower import Tower

TEXT_ROW = 0  # Every token of text takes this row of the cache, which holds zeros.


class ImageInputs(NamedTuple):
    """What a pass reads of its images. The model selects from it, within a graph of its own."""

    embeddings: Tensor  # [rows, width]: the whole cache
    # [tokens of a step + 1, 4]: each token's row of the cache, and then how far its rotary
    # positions in time, height and width lie from its position in the sequence.
    by_token: Tensor
    step_indices: Tensor  # as in `TokenInputs`

    @classmethod
    def of_text(cls, tokens: int, embeddings: Tensor) -> "ImageInputs":
        """Give the inputs of a pass without images."""
        by_token = torch.zeros(1, 4, dtype=torch.int32).to(embeddings.device)
        return cls(embeddings, by_token, torch.zeros(tokens, dtype=torch.long).to(by_token.device))


@dataclass
class Images:
    """What the engine needs of a model that takes images."""

    tower: Tower | None  # Only the first stage of a pipeline has one.
    cache_tokens: int  # The scheduler keeps the embeddings of no more tokens at once.
    entry: ContextEntry[ImageInputs] = field(default_factory=ContextEntry)


class ImageCache:
    """An image may lie in any rows of the cache, so the cache has no holes that could go unused.

    An image is encoded when a step first needs one of its tokens, and stays until the scheduler
    frees it. The scheduler's own list of images to encode is not read: it leaves out one that it
    has listed for a request that it preempted in that same step.
    """

    def __init__(
        self, images: Images, step_tokens: int, dtype: torch.dtype, options: Options, graphs: Graphs
    ) -> None:
        device = options.device.torch_device
        tower = images.tower
        # The first row is that of text, and the last takes what the tower computes for padding.
        shape = (images.cache_tokens + 2, tower.width) if tower else (1, 1)
        with torch.inference_mode(False):
            self._embeddings = torch.zeros(shape, dtype=dtype, device=device)
        self.encoder = ImageEncoder(tower, self._embeddings, options, graphs) if tower else None
        self._free_rows = np.arange(1, images.cache_tokens + 1)
        self._rows: dict[str, Ints] = {}  # by the image's key
        self._by_token = np.zeros((step_tokens + 1, 4), np.int32)  # The last serves padding.
        self._on_device = StaticInputs(self._by_token, device)
        self._on_device.load(self._by_token)  # A card compiles this copy too.
        self._has_image_tokens = False  # whether the last step had any

    def inputs(self, step_indices: Tensor) -> ImageInputs:
        return ImageInputs(self._embeddings, self._on_device.tensors, step_indices)

    def free(self, keys: Collection[str]) -> None:
        for key in keys:
            if key in self._rows:
                self._free_rows = np.concatenate([self._rows.pop(key), self._free_rows])

    def clear(self) -> None:
        self.free(list(self._rows))

    def prepare(self, scheduled: ScheduledStep, is_steady: bool) -> None:
        """Encode the images that the step lacks, and tell the device what its tokens take.

        Text after the last image keeps its rotary offsets, so a steady decode sends nothing.
        """
        if not scheduled.requests or (is_steady and not self._has_image_tokens):
            return
        by_token = np.zeros_like(self._by_token)
        self._has_image_tokens = False
        for chunk in chunks_with_images(scheduled):
            of_chunk = by_token[chunk.step_index : chunk.step_index + chunk.stop - chunk.start]
            of_chunk[:, 1:] = rotary_offsets(chunk.images, chunk.start, chunk.stop)
            for image in chunk.images:
                tokens = image.tokens_within(chunk.start, chunk.stop)
                if tokens.start == tokens.stop:
                    continue
                self._has_image_tokens = True
                if self.encoder:
                    of_chunk[image.positions[tokens] - chunk.start, 0] = self._rows_of(image)[
                        tokens
                    ]
        if not np.array_equal(by_token, self._by_token):
            self._by_token = by_token
            self._on_device.load(by_token)

    def _rows_of(self, image: Image) -> Ints:
        if image.key not in self._rows:
            assert self.encoder
            rows, self._free_rows = np.split(self._free_rows, [len(image.positions)])
            assert len(rows) == len(image.positions), "The scheduler has overfilled the cache."
            self._rows[image.key] = rows.copy()  # A view would keep all free rows of that time.
            self.encoder.encode(image.fields, rows)
        return self._rows[image.key]


class Chunk(NamedTuple):
    """The tokens that a step computes of one request."""

    sequence: int  # which of the step's requests it is
    images: Sequence[Image]  # all of the request's
    start: int  # the position of its first token
    stop: int
    step_index: int  # which of the step's tokens its first is


def chunks_with_images(scheduled: ScheduledStep) -> Iterator[Chunk]:
    """Give the chunk of each request that has images, whether or not they lie in that chunk."""
    step = scheduled.step
    step_indices = starts_of(step.num_scheduled_tokens)
    for i, request in enumerate(scheduled.requests):
        if request.images:
            start = int(step.num_computed_tokens[i])
            stop = start + int(step.num_scheduled_tokens[i])
            yield Chunk(i, request.images, start, stop, int(step_indices[i]))


def image_runs(scheduled: ScheduledStep) -> Chunks | None:
    """Give the step's runs of two or more adjacent tokens of an image, if it has any."""
    runs = []
    for chunk in chunks_with_images(scheduled):
        for image in chunk.images:
            positions = image.positions[image.tokens_within(chunk.start, chunk.stop)]
            for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1):
                if len(run) > 1:
                    runs.append((chunk.sequence, run[0], run[-1] + 1))
    return Chunks._make(np.array(runs).T) if runs else None


def rotary_offsets(images: Sequence[Image], start: int, stop: int) -> Ints:
    """Give [tokens, 3]: M-RoPE's positions in time, height and width, less those in the sequence.

    All of an image's tokens have the time of its first, and add their row and column to that. The
    text after it goes on from the highest of those positions.
    """
    offsets = np.zeros((stop - start, 3), np.int64)
    shift = 0  # of the text before the image
    for image in images:
        if not image.columns or image.positions[0] >= stop:
            break
        count = len(image.positions)
        tokens = image.tokens_within(start, stop)
        if tokens.start < tokens.stop:
            numbers = np.arange(tokens.start, tokens.stop)
            in_image = np.stack([0 * numbers, *np.divmod(numbers, image.columns)], 1)
            offsets[image.positions[tokens] - start] = shift + in_image - numbers[:, None]
        shift += max(image.columns, count // image.columns) - count
        offsets[max(0, image.positions[-1] + 1 - start) :] = shift
    return offsets
