"""The device's side of a tower: a stem, a stack of like layers, and a projector."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from hpu_attn.attention.kernels.patches import padding_mask, window_mask
from hpu_attn.engine.options import Options
from hpu_attn.engine.towers.tower import ImageFields, Patches, Piece
from hpu_attn.vllm_plugin.towers.blocks import Context, Pairing, rotary_factors
from hpu_attn.vllm_plugin.towers.layouts import Layout, Tiles


class Parts(NamedTuple):
    embedding: nn.Module  # from `Patches` to [tiles or 1, patches, hidden_size]
    blocks: Sequence[nn.Module]  # Each takes the hidden states and a `Context`.
    projector: nn.Module  # from the last hidden states, and those of `taps`, to [tokens, width]
    width: int
    pairing: Pairing = Pairing.HALVES
    window_size: int = 0  # the patches of a full window
    taps: Sequence[int] = ()  # the layers whose results the projector reads too


class VisionTower:
    """One family's parts, as the engine sees a tower."""

    def __init__(self, layout: Layout, parts: Parts, most_tokens: int, options: Options) -> None:
        self.width = parts.width
        self.most_tokens = most_tokens
        self.sizes: Sequence[int] = layout.sizes(most_tokens)
        self._layout = layout
        self._parts = parts
        self._stem = _Stem(parts, is_padded=not isinstance(layout, Tiles))
        graphs = options.device.graphs
        graphs.launch_after([self._stem, *parts.blocks])
        if options.graphs and graphs.compile_regions and options.settings.compile_by_layer:
            graphs.compile_regions([self._stem, *parts.blocks, parts.projector])

    def pieces(self, image: ImageFields) -> list[Piece]:
        return self._layout.pieces(image)

    def blank(self) -> Piece:
        return self._layout.blank()

    def num_patches(self, tokens: int) -> int:
        return self._layout.num_patches(tokens)

    def forward(self, patches: Patches, is_padding: Tensor | None) -> Tensor:
        hidden_states, context = self._stem(patches, is_padding)
        tapped = {}
        for number, block in enumerate(self._parts.blocks):
            hidden_states = block(hidden_states, context)
            if number in self._parts.taps:
                tapped[number] = hidden_states
        return self._parts.projector(hidden_states, *(tapped[tap] for tap in self._parts.taps))


class _Stem(nn.Module):
    """Embeds the patches, and builds what all the layers share."""

    def __init__(self, parts: Parts, is_padded: bool) -> None:
        super().__init__()
        self.embedding = parts.embedding
        self.pairing = parts.pairing
        self.window_size = parts.window_size
        self.is_padded = is_padded

    def forward(self, patches: Patches, is_padding: Tensor | None) -> tuple[Tensor, Context]:
        dtype = patches.pixels.dtype
        cos = sin = of_padding = of_windows = None
        if patches.rotary is not None:
            cos, sin = rotary_factors(patches.rotary, self.pairing)
        if self.is_padded and is_padding is not None:
            of_padding = padding_mask(is_padding, dtype)
        if patches.windows is not None:
            of_windows = window_mask(patches.windows, self.window_size, dtype)
        return self.embedding(patches), Context(cos, sin, of_padding, of_windows)
