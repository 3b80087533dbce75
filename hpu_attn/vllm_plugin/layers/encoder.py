"""The attention and the embeddings of vLLM's BERT, RoBERTa and XLM-RoBERTa."""

from typing import Any

import torch
from torch import Tensor, nn

from hpu_attn.engine.groups.encoder import EncoderLayer
from hpu_attn.vllm_plugin.layers.attention import Backend, LayerAttention
from hpu_attn.vllm_plugin.translation.pooling import SECOND_TYPE
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace


@overrides()
class EncoderAttention(LayerAttention):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, *others: Any, **options: Any
    ) -> None:
        super().__init__(num_heads, head_size, scale, num_kv_heads=num_heads)
        self.layer = EncoderLayer(num_heads, head_size, scale)  # type: ignore[assignment]


@overrides()
class EncoderBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[LayerAttention]:
        return EncoderAttention


def encoder_backend(underlying_attn_backend: type) -> type:
    return EncoderBackend


class EncoderEmbeddings(nn.Module):
    """Stands in for vLLM's module, which changes its input in place, as a graph must not.

    An id that has `SECOND_TYPE` added to it is a token of type 1.
    """

    def __init__(self, embeddings: Any) -> None:
        super().__init__()
        self.word_embeddings = embeddings.word_embeddings
        self.position_embeddings = embeddings.position_embeddings
        self.token_type_embeddings = embeddings.token_type_embeddings
        self.norm = embeddings.LayerNorm
        self._pad_id: int | None = getattr(embeddings, "padding_idx", None)  # RoBERTa has one.

    def forward(self, input_ids: Tensor, position_ids: Tensor, inputs_embeds: None) -> Tensor:
        types = (input_ids >= SECOND_TYPE).long()
        ids = input_ids - types * SECOND_TYPE
        if self._pad_id is not None:
            position_ids = _roberta_positions(ids, position_ids, self._pad_id)
        embeddings = self.word_embeddings(ids) + self.token_type_embeddings(types)
        return self.norm(embeddings + self.position_embeddings(position_ids))


def adapt_encoder(model: nn.Module) -> None:
    """Call it once the weights are loaded. It leaves any other model as it is."""
    for module in list(model.modules()):
        embeddings = getattr(module, "embeddings", None)
        if hasattr(embeddings, "token_type_embeddings") and hasattr(module, "encoder"):
            replace(module, "embeddings", EncoderEmbeddings(embeddings))


def _roberta_positions(ids: Tensor, positions: Tensor, pad_id: int) -> Tensor:
    """RoBERTa counts from the pad id on, and passes over any pad token within the text.

    Each input's tokens lie side by side, so their positions say where it begins.
    """
    counts = (ids != pad_id).long()
    counted = counts.cumsum(0)
    first_tokens = torch.arange(len(ids), device=ids.device) - positions
    in_earlier_inputs = (counted - counts).index_select(0, first_tokens)
    return (counted - in_earlier_inputs) * counts + pad_id
