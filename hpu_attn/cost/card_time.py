"""The model of a card's time. Every figure that it gives is an estimate, in seconds.

A piece of work takes the larger of its bytes at the card's bandwidth and its multiplications at the
card's rate, since the two overlap. Launches and collectives are added. The constants are those of
the profile. `attention/planning/step_time.py` prices attention's shapes by the same rule.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hpu_attn.config.profiles import Profile
from hpu_attn.cost.model_size import LLAMA_3_8B, ExpertsSize, ModelSize, Weights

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
        time = self.product(self.model.linears, tokens) + self.launches * self.launch
        if self.model.experts:
            time = time + self.model.experts.layers * self._experts(self.model.experts, tokens)
        if self.model.all_reduces:
            time = time + self.model.all_reduces * self._all_reduce(tokens)
        if self.model.sent_bytes:
            time = time + self._transfer(tokens * self.model.sent_bytes)
        return time

    def lm_head(self, rows: Numbers) -> Numbers:
        """The logits of so many tokens. It is 0 on a stage that does not hold the head."""
        head = self.model.lm_head
        time = self.product(head, rows)
        if head.parameters:
            time = time + self.launch
        if head.parameters and self.model.tensor_ranks > 1:  # Each rank sends its logits to all.
            time = time + self._transfer(rows * head.activation_bytes) + self.launch
        return time

    def product(self, weights: Weights, rows: Numbers) -> Numbers:
        """Multiply so many rows by the weights.

        Norms and activations then pass over the inputs and results once more. They run on the
        vector cores, while the matrix engine waits. So does the widening of four-bit weights.
        """
        activations = self.moving(rows * float(weights.activation_bytes))
        multiplying = self.multiplying(self.in_tiles(rows) * weights.parameters, weights.in_fp8)
        moving = self.moving(weights.stored_bytes) + activations
        return np.maximum(moving, multiplying) + activations + self.moving(weights.widening_bytes)

    def cuts(self, parts: Numbers) -> Numbers:
        """What a pass adds if it is cut at each attention layer, where it runs so many graphs.

        Under torch.compile a graph is a layer, so the cut also leaves two halves to launch. In lazy
        mode one layer's second half and the next one's first are launched together, unless an
        all-reduce lies between them. It is cut at each recurrent layer too, which runs a decode
        and a scan however many parts attention has.
        """
        layers = sum(group.layers for group in self.model.attention)
        halves = 0 if self.is_lazy and not self.model.all_reduces else 1
        launches = layers * (parts + halves)
        if self.model.recurrent:
            launches = launches + self.model.recurrent.layers * (2 + halves)
        return launches * self.launch

    @property
    def launch(self) -> float:
        return self.profile.launch_us * 1e-6

    @property
    def launches(self) -> int:
        """Those of a whole graph. A layer's end is one, and so is each all-reduce.

        Measured deployments with FP8 weights take as long as if each all-reduce had two.
        """
        for_each_all_reduce = 2 if self.model.linears.in_fp8 else 1
        return max(self.model.layers, self.model.all_reduces * for_each_all_reduce)

    def warm_up(self, graphs: int) -> float:
        """The first warm-up of so many graphs, when none is in a cache."""
        return graphs * self.profile.seconds_per_graph * self.model.layers / LLAMA_3_8B.layers

    def _experts(self, experts: ExpertsSize, tokens: Numbers) -> Numbers:
        """The routed experts of one layer."""
        if experts.runs_every_expert:
            time = experts.held * self.product(experts.expert, tokens)
        else:
            time = self._experts_operator(experts, tokens)
        if not experts.most_gathered_tokens:
            return time
        # A copy reads and writes the weights, before the product reads them.
        one_choice = self.product(experts.expert, 1) + self.moving(2 * experts.expert.stored_bytes)
        gathering = tokens * experts.top_k * one_choice
        return np.where(tokens <= experts.most_gathered_tokens, gathering, time)

    def _experts_operator(self, experts: ExpertsSize, tokens: Numbers) -> Numbers:
        """It runs each expert that a token chose. Tokens choose independently and evenly."""
        chance = experts.top_k / experts.total  # that one token chooses a given expert
        chosen_share = 1 - (1 - min(chance, 1)) ** np.maximum(tokens, 1)
        rows = tokens * chance / chosen_share
        # Shapes are static, so an expert's rows are picked from, and added into, all the tokens.
        picking = self.moving(tokens * self.profile.expert_passes * self.model.hidden_bytes)
        fixed_us = self.profile.fp8_experts_us if experts.expert.in_fp8 else self.profile.experts_us
        one_expert = self.product(experts.expert, rows) + picking
        time = fixed_us * 1e-6 + experts.held * chosen_share * one_expert
        if experts.widens_every_expert:  # One that nobody chose is written, but never read.
            unused = self.moving(experts.expert.stored_bytes + experts.expert.widening_bytes / 2)
            time = time + experts.held * (1 - chosen_share) * unused
        return time

    def _all_reduce(self, tokens: Numbers) -> Numbers:
        """Every two cards have their own link, which carries one rank's share there and back."""
        return self._transfer(tokens * (2 * self.model.hidden_bytes / self.model.tensor_ranks))

    def _transfer(self, num_bytes: Numbers) -> Numbers:
        return self.profile.collective_us * 1e-6 + num_bytes / (self.profile.link_gb_s * 1e9)
