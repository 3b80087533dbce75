"""Puts the embeddings of a pass's images among those of its text, in static shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpu_attn.device.integers import select
from hpu_attn.engine.images import TEXT_ROW, ImageInputs


class MergedImages(NamedTuple):
    """Each tensor has a row for each token. A later pipeline stage has only `cos_sin`."""

    embeddings: Tensor | None = None
    deepstack: Sequence[Tensor] = ()  # to add after each of the first layers; zeros for text
    per_layer_inputs: Tensor | None = None  # of Gemma 4
    cos_sin: Tensor | None = None  # with M-RoPE, in the form of the rows of vLLM's table


class _Selection(nn.Module):
    def __init__(self, pad_token: int, mrope: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self._pad_token = pad_token
        self.mrope = mrope

    def forward(
        self, ids: Tensor | None, positions: Tensor, inputs: ImageInputs
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """Give the ids to embed as text, each token's row of the cache, and its rotation."""
        by_token = inputs.by_token.index_select(0, inputs.step_indices).long()
        rows = by_token[:, 0].contiguous()
        cos_sin = self.mrope(positions[:, None] + by_token[:, 1:]) if self.mrope else None
        if ids is not None:
            ids = select(rows == TEXT_ROW, ids, self._pad_token)
        return ids, rows, cos_sin


class _Gather(nn.Module):
    def forward(self, text: Tensor, rows: Tensor, cache: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Give the input of the first layer, and what is added after each of the next."""
        first, *deepstack = cache.index_select(0, rows).split(text.shape[1], 1)
        # Select, not add: the text's embedding of an image's token is not zero.
        embeddings = torch.where((rows == TEXT_ROW)[:, None], text, first)
        return embeddings, [level.contiguous() for level in deepstack]


class ImageMerge(nn.Module):
    """Its children are a graph each where layers are, with the text's embedding between them."""

    def __init__(self, config: Any, stack: Any, mrope: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.selection = _Selection(getattr(config, "pad_token_id", None) or 0, mrope)
        self.gather = _Gather()
        self._embed = stack.embed_input_ids
        self._per_layer_inputs = getattr(stack, "get_per_layer_inputs", None)

    def forward(self, ids: Tensor | None, positions: Tensor, inputs: ImageInputs) -> MergedImages:
        ids, rows, cos_sin = self.selection(ids, positions, inputs)
        if ids is None:
            return MergedImages(cos_sin=cos_sin)
        embeddings, deepstack = self.gather(self._embed(ids), rows, inputs.embeddings)
        per_layer_inputs = self._per_layer_inputs(ids) if self._per_layer_inputs else None
        return MergedImages(embeddings, deepstack, per_layer_inputs, cos_sin)
