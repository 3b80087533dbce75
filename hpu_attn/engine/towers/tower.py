"""What the engine needs of a vision tower."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

# The tensors that the model's processor has made of one image, by name and on the host.
ImageFields = Mapping[str, Tensor]


class Patches(NamedTuple):
    """All that a tower reads of an image. Each tensor has a row for a patch, and 0 is padding."""

    pixels: Tensor
    rotary: Tensor | None = None  # the cosine of each pair of a head's channels, then the sines
    positions: Tensor | None = None  # what selects from a table of learned positions
    windows: Tensor | None = None  # the number of the patch's window, from 1


class Piece(NamedTuple):
    """What goes through the tower at once: a whole image, or some of an image's tiles."""

    patches: Patches
    tokens: np.ndarray  # for each embedding that it gives, the place among those of the image


class Tower(Protocol):
    """Only `forward` runs on the device. All that depends on an image's sides is on the host."""

    width: int  # of an embedding
    most_tokens: int  # of an image
    sizes: Sequence[int]  # the tokens of its buckets, in rising order

    def pieces(self, image: ImageFields) -> list[Piece]: ...

    def blank(self) -> Piece:
        """Give the smallest piece, for runs whose result is not used."""

    def num_patches(self, tokens: int) -> int:
        """Count the patches from which it makes so many embeddings."""

    def forward(self, patches: Patches, is_padding: Tensor | None) -> Tensor:
        """Give [tokens, width]. Graphs hold this."""
