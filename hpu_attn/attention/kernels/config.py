"""What a layer's kernel is built from, and which of the portable kernel's programs that allows."""

import math
from dataclasses import dataclass

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.prefill import PrefillShape

SHORTEST_PIECE = 32  # of keys, and also the smallest tile of queries
_LONGEST_PIECE = 32768
# In one call, more than 2**28 pairs of a query and a key have tripped a Gaudi 2's watchdog.
_LONGEST_CAUSAL_CALL = 16384


@dataclass(frozen=True)
class KernelConfig:
    """The facts of one layer that stay the same in every step."""

    layout: CacheLayout
    num_heads: int
    scoring: Scoring
    arithmetic: Arithmetic

    @property
    def uses_fused_sdpa(self) -> bool:
        """Whether prefills and shared blocks run on Habana's FusedSDPA."""
        return self.arithmetic.hpu_ops is not None and self._is_plain_attention

    def uses_cpu_flash(self, shape: PrefillShape) -> bool:
        """Whether this prefill runs on torch's flash attention for the CPU.

        A window's edge is left to plain operators, which hide a bad key by selection.
        """
        if self.scoring.chunked or shape.packed or self.window < shape.context + shape.queries:
            return False
        return self.arithmetic.has_cpu_flash and self._is_plain_attention

    def is_one_causal_call(self, shape: PrefillShape) -> bool:
        """Whether FusedSDPA's causal mode can do all of this prefill. It gives no log-sum-exp.

        Pieces computed in that mode are reported to merge wrongly, so it serves only whole prompts.
        """
        if shape.context or shape.packed or shape.queries > min(self.window, _LONGEST_CAUSAL_CALL):
            return False
        return self.scoring.sinks is None and self.uses_fused_sdpa

    def keys_per_piece(self, rows: int, queries: int) -> int:
        """Return how many keys these queries may meet at once, within the memory of a tile."""
        # FusedSDPA holds no logits, but it may expand a mask of one row for all the queries.
        elements_per_pair = 4 if self.uses_fused_sdpa else 2 * self.num_heads
        kv_elements = 2 * self.layout.num_kv_heads * self.layout.head_size
        elements_per_key = rows * max(queries * elements_per_pair, kv_elements)
        num_keys = self.arithmetic.tile_elements // elements_per_key
        return max(SHORTEST_PIECE, min(num_keys, _LONGEST_PIECE))

    @property
    def window(self) -> float:
        """The sliding window, which is infinite for full attention."""
        return self.scoring.window or math.inf

    @property
    def _is_plain_attention(self) -> bool:
        """Whether the logits are just scaled products, and the values are as wide as the keys."""
        is_latent = self.layout.kv_lora_rank is not None
        return self.scoring.slopes is None and self.scoring.softcap is None and not is_latent
