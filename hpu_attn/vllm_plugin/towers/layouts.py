"""The host's side of a tower: from the processor's tensors to patches in the order of tokens."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.engine.towers.tower import ImageFields, Patches, Piece

CHANNELS = 3
_SMALLEST_BUCKET = 64  # tokens
_ALIGNMENT = 32  # tokens
# These bound a run of several tiles.
_MOST_TILES = 8
_MOST_PATCHES_OF_TILES = 8192


class Grid(NamedTuple):
    """An image's sides, in patches."""

    height: int
    width: int


class Places(NamedTuple):
    """The row and the column of each patch."""

    rows: Tensor
    columns: Tensor


class Layout(ABC):
    """It needs only the model's configuration, so the front end can check an image with it."""

    @abstractmethod
    def count_tokens(self, image: ImageFields) -> int:
        """Raise InputError if the tower cannot take these tensors."""

    @abstractmethod
    def most_tokens(self, stated: int) -> int | None:
        """Give the limit of an image, if any. vLLM has `stated` the processor's largest."""

    @abstractmethod
    def sizes(self, most_tokens: int) -> list[int]:
        """Give the tokens of the buckets that serve images of up to so many."""

    @abstractmethod
    def num_patches(self, tokens: int) -> int: ...

    @abstractmethod
    def pieces(self, image: ImageFields) -> list[Piece]: ...

    @abstractmethod
    def blank(self) -> Piece: ...


class WholeImages(Layout):
    """An image keeps its shape, and all its patches see each other.

    A token is made of a square of `merge` by `merge` patches, which lie together.
    """

    def __init__(self, patch_numbers: int, merge: int, dtype: torch.dtype) -> None:
        self.patch_numbers = patch_numbers
        self.merge = merge
        self.dtype = dtype

    @abstractmethod
    def grid(self, image: ImageFields) -> Grid:
        """Raise InputError if the patches are not those of this tower."""

    @abstractmethod
    def pixels(self, image: ImageFields, grid: Grid) -> Tensor:
        """Give [patches, patch_numbers], in the order of `places_by_token`."""

    @abstractmethod
    def angles(self, places: Places) -> Tensor:
        """Give [patches, head_size / 2]: how far each pair of a head's channels is rotated."""

    def positions(self, places: Places, grid: Grid) -> Tensor | None:
        return None

    def count_tokens(self, image: ImageFields) -> int:
        grid = self.grid(image)
        if min(grid) < self.merge or grid.height % self.merge or grid.width % self.merge:
            raise InputError(
                f"The image has {grid.height} by {grid.width} patches, but the vision tower joins "
                f"them in squares of {self.merge} by {self.merge}."
            )
        return grid.height * grid.width // self.merge**2

    def most_tokens(self, stated: int) -> int:
        return stated

    def sizes(self, most_tokens: int) -> list[int]:
        """From 128 on, each bucket is at most half as large again as the one before."""
        largest = ceil_div(most_tokens, _ALIGNMENT) * _ALIGNMENT
        powers = [_SMALLEST_BUCKET << shift for shift in range(largest.bit_length())]
        halfway = [3 * power // 2 for power in powers[1:]]
        return [*sorted(size for size in powers + halfway if size < largest), largest]

    def num_patches(self, tokens: int) -> int:
        return tokens * self.merge**2

    def pieces(self, image: ImageFields) -> list[Piece]:
        grid = self.grid(image)
        return [self.piece(self.pixels(image, grid), grid)]

    def blank(self) -> Piece:
        pixels = torch.zeros(self.num_patches(1), self.patch_numbers)
        return self.piece(pixels, Grid(self.merge, self.merge))

    def piece(self, pixels: Tensor, grid: Grid) -> Piece:
        places = places_by_token(grid, self.merge)
        patches = Patches(
            pixels=pixels.to(self.dtype),
            rotary=cosines_and_sines(self.angles(places), self.dtype),
            positions=self.positions(places, grid),
        )
        return Piece(patches, np.arange(len(pixels) // self.merge**2))


class Tiles(Layout):
    """The processor cuts an image into tiles of one size, which do not see each other.

    They run in groups whose sizes are powers of two, so none is ever padding.
    """

    def __init__(self, tile_size: int, patch_size: int, tokens: int, dtype: torch.dtype) -> None:
        """A tile of `tile_size` pixels a side gives `tokens` embeddings."""
        self.tile_size = tile_size
        self.patch_size = patch_size
        self.side = tile_size // patch_size
        self.tile_patches = self.side**2
        self.tile_tokens = tokens
        self.dtype = dtype

    def patches(self, tiles: Tensor) -> Patches:
        return Patches(cut_into_patches(tiles, self.patch_size).flatten(0, 1))

    def count_tokens(self, image: ImageFields) -> int:
        tiles = field(image, "pixel_values")
        if tiles.shape[1:] != (CHANNELS, self.tile_size, self.tile_size):
            raise InputError(
                f"The image has tiles of the shape {list(tiles.shape[1:])}, but the vision tower "
                f"takes {[CHANNELS, self.tile_size, self.tile_size]}."
            )
        return len(tiles) * self.tile_tokens

    def most_tokens(self, stated: int) -> None:
        return None

    def sizes(self, most_tokens: int) -> list[int]:
        return [tiles * self.tile_tokens for tiles in self._group_sizes()]

    def num_patches(self, tokens: int) -> int:
        return tokens // self.tile_tokens * self.tile_patches

    def pieces(self, image: ImageFields) -> list[Piece]:
        tiles = image["pixel_values"]
        pieces = []
        start = 0
        for size in reversed(self._group_sizes()):
            while start + size <= len(tiles):
                pieces.append(self._piece(tiles[start : start + size], start))
                start += size
        return pieces

    def blank(self) -> Piece:
        return self._piece(torch.zeros(1, CHANNELS, self.tile_size, self.tile_size), 0)

    def _piece(self, tiles: Tensor, first_tile: int) -> Piece:
        tokens = first_tile * self.tile_tokens + np.arange(len(tiles) * self.tile_tokens)
        return Piece(self.patches(tiles.to(self.dtype)), tokens)

    def _group_sizes(self) -> list[int]:
        most_tiles = max(1, _MOST_PATCHES_OF_TILES // self.tile_patches)
        return [1 << shift for shift in range(min(most_tiles, _MOST_TILES).bit_length())]


def field(image: ImageFields, name: str) -> Tensor:
    if name not in image:
        raise InputError(
            f"The image has {', '.join(image)} but no {name}. hpu_attn takes an image's pixels, "
            "and not embeddings that were made elsewhere."
        )
    return image[name]


def check_patch_numbers(pixels: Tensor, expected: int) -> None:
    if pixels.dim() != 2 or pixels.shape[1] != expected:
        raise InputError(
            f"The image has patches of {pixels.shape[-1]} numbers, but the vision tower takes "
            f"{expected}."
        )


def cut_into_patches(images: Tensor, patch_size: int) -> Tensor:
    """From [images, channels, height, width] to [images, patches, numbers], row by row.

    A product with a convolution's flattened kernel is then that convolution.
    """
    squares = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return squares.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def order_by_token(grid: Grid, merge: int) -> Tensor:
    """Number the patches row by row, and list them so that those of a token lie together."""
    numbers = torch.arange(grid.height * grid.width)
    squares = numbers.view(grid.height // merge, merge, grid.width // merge, merge)
    return squares.transpose(1, 2).flatten()


def places_by_token(grid: Grid, merge: int) -> Places:
    numbers = order_by_token(grid, merge)
    return Places(rows=numbers // grid.width, columns=numbers % grid.width)


def frequencies(count: int, theta: float) -> Tensor:
    """Give those of a rotary embedding with `count` pairs of channels."""
    return 1.0 / theta ** (torch.arange(count) / count)


def angles_of_two_axes(first: Tensor, second: Tensor, head_size: int, theta: float) -> Tensor:
    """Each axis rotates half of a head's pairs of channels, by the same frequencies."""
    by_pair = frequencies(head_size // 4, theta)
    return torch.cat((first[:, None] * by_pair, second[:, None] * by_pair), 1)


def cosines_and_sines(angles: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.cat((angles.cos(), angles.sin()), 1).to(dtype)
