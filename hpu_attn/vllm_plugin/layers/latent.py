"""Multi-head latent attention, in its absorbed form: attention runs over the latents themselves.

The matrices that would expand a latent to a head's key and value are applied to the query and to
the result instead. So the cache holds one latent for each token, and nothing is expanded.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from hpu_attn.config.errors import InputError
from hpu_attn.engine.context import ContextEntry
from hpu_attn.ops.lora import LowRank
from hpu_attn.vllm_plugin.layers.linears import dense_weight


class LatentAttention(nn.Module):
    """Takes the place of vLLM's MLAAttention, whose back ends are written for GPUs."""

    to_latent: Tensor  # [heads, qk_nope_head_dim, kv_lora_rank]
    from_latent: Tensor  # [heads, kv_lora_rank, v_head_dim]

    def __init__(
        self,
        *,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        kv_lora_rank: int,
        kv_b_proj: nn.Module,
        cache_config: Any,
        quant_config: Any,
        prefix: str,
        use_sparse: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        if use_sparse or others.get("non_causal_multi_token_decode"):
            raise InputError("hpu_attn does not support sparse or non-causal MLA.")
        self._heads = num_heads
        self._unrotated = qk_nope_head_dim
        self._expansion = [kv_b_proj]  # in a list, since it is another module's child
        self._adapters: LowRank | None = None
        self.attn = Attention(
            num_heads,
            kv_lora_rank + qk_rope_head_dim,
            scale,
            num_kv_heads=1,
            cache_config=cache_config,
            quant_config=quant_config,
            prefix=prefix,
            head_size_v=kv_lora_rank,
            kv_lora_rank=kv_lora_rank,
        )
        for name, parameter in self.attn.named_parameters():  # The loader seeks the KV scales here.
            self.register_parameter(name, parameter)

    @property
    def expansion(self) -> nn.Module:
        """The linear layer that would turn a latent into each head's key and value."""
        return self._expansion[0]

    def adapt(self, adapters: LowRank, mask: ContextEntry[Tensor]) -> None:
        """From now on add each token's LoRA adapter of `expansion`, in the absorbed form too."""
        self._adapters = adapters
        self._mask = mask

    def absorb(self) -> None:
        """Call it once the weights are loaded."""
        by_head = dense_weight(self.expansion).unflatten(0, (self._heads, -1))
        keys = by_head[:, : self._unrotated]
        values = by_head[:, self._unrotated :]
        self.register_buffer("to_latent", keys.contiguous(), persistent=False)
        self.register_buffer("from_latent", values.mT.contiguous(), persistent=False)

    def forward(self, query: Tensor, latent: Tensor, rotated_key: Tensor, **others: Any) -> Tensor:
        """They are [tokens, heads, qk_head_dim], [tokens, kv_lora_rank] and [tokens, 1, rest]."""
        plain = query[..., : self._unrotated].transpose(0, 1)
        rotated = query[..., self._unrotated :]
        query = torch.cat([self._as_latents(plain).transpose(0, 1), rotated], -1).flatten(1)
        attended = self.attn(query, torch.cat([latent, rotated_key.flatten(1)], -1), latent)
        by_head = attended.unflatten(1, (self._heads, -1)).transpose(0, 1)
        return self._as_values(by_head).transpose(0, 1).flatten(1)

    def _as_latents(self, queries: Tensor) -> Tensor:
        latents = torch.bmm(queries, self.to_latent)
        if self._adapters is None:
            return latents
        of_keys = slice(0, self._unrotated)
        return latents + self._adapters.onto_inputs(queries, self._mask.read(), of_keys)

    def _as_values(self, latents: Tensor) -> Tensor:
        values = torch.bmm(latents, self.from_latent)
        if self._adapters is None:
            return values
        of_values = slice(self._unrotated, None)
        return values + self._adapters.onto_outputs(latents, self._mask.read(), of_values)


def latent_attentions(model: nn.Module) -> list[LatentAttention]:
    return [module for module in model.modules() if isinstance(module, LatentAttention)]


def absorb_latents(model: nn.Module) -> None:
    for latent in latent_attentions(model):
        latent.absorb()
