"""The model of a card's time. Every figure that it gives is an estimate, in seconds.

A piece of work takes the larger of its bytes at the card's bandwidth and its multiplications at the
card's rate, since the two overlap. Launches and collectives are added. The constants are those of
the profile. `attention/planning/step_time.py` prices attention's shapes by the same rule.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hpu_attn.config.profiles import Profile
from hpu_attn.cost.model_size import ModelSize, Weights

# A number, or a NumPy array of them. Those of one call broadcast, and so does its result.
Numbers = Any


@dataclass(frozen=True)
class CardTime:
    profile: Profile
    model: ModelSize
    is_lazy: bool = False

    def moving(self, num_bytes: Numbers) -> Numbers:
        return num_bytes / (self.profile.bandwidth_gb_s * 1e9)

    def multiplying(self, multiplications: Numbers, in_fp8: bool = False) -> Numbers:
        tflops = self.profile.fp8_tflops if in_fp8 else None
        return 2 * multiplications / ((tflops or self.profile.matrix_tflops) * 1e12)

    def multiplying_in_attention(self, multiplications: Numbers) -> Numbers:
        """Dense attention, whose softmax keeps the matrix engine waiting."""
        return 2 * multiplications / (self.profile.attention_tflops * 1e12)

    def in_tiles(self, rows: Numbers) -> Numbers:
        """Round a product's rows up to the matrix engine's tiles. A few take half a tile."""
        tile = self.profile.tile_tokens
        return np.where(2 * rows <= tile, tile / 2, np.ceil(rows / tile) * tile)

    def outside_attention(self, tokens: Numbers) -> Numbers:
        """One pass of so many tokens through all layers, with the launches of a whole graph."""
        return self._product(self.model.linears, tokens) + self.model.layers * self.launch

    def lm_head(self, rows: Numbers) -> Numbers:
        return self._product(self.model.lm_head, rows)

    def cuts(self, parts: Numbers) -> Numbers:
        """What a pass adds if it is cut at each attention layer, where it runs so many graphs.

        Under torch.compile a graph is a layer, so the cut also leaves two halves to launch. In lazy
        mode one layer's second half and the next one's first are launched together.
        """
        layers = sum(group.layers for group in self.model.attention)
        halves = 0 if self.is_lazy else 1
        return layers * (parts + halves) * self.launch

    @property
    def launch(self) -> float:
        return self.profile.launch_us * 1e-6

    def _product(self, weights: Weights, rows: Numbers) -> Numbers:
        multiplying = self.multiplying(self.in_tiles(rows) * weights.parameters, weights.in_fp8)
        return np.maximum(self.moving(weights.stored_bytes), multiplying)
