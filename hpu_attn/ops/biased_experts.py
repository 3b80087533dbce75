"""gpt-oss's experts on a Gaudi, as batched matrix products with static shapes.

Habana's operator for them, `mixture_of_experts.bias_fused_weights`, hangs a Gaudi 2 in bfloat16.
"""

import torch
from torch import Tensor

from hpu_attn.cost.expert_gathering import most_gathered_biased_tokens

# The constants of gpt-oss's activation.
ALPHA = 1.702
LIMIT = 7.0
# vllm-gaudi's sizes for such products. It reports that larger ones fail to compile.
_EXPERTS_AT_ONCE = 32
_TOKENS_AT_ONCE = 512


def clamped_swiglu(gate_up: Tensor) -> Tensor:
    """From [..., 2 * inner], in which gate and up channels alternate, to [..., inner]."""
    pairs = gate_up.clamp(max=LIMIT).unflatten(-1, (-1, 2))
    gate = pairs[..., 0]
    up = pairs[..., 1].clamp(min=-LIMIT)
    return gate * (gate * ALPHA).sigmoid() * (up + 1)


class BiasedExperts:
    """The `Products` of the experts from id `first` on.

    A few tokens gather the experts that they chose. More tokens each run through every expert.
    """

    def __init__(
        self, gate_up: Tensor, down: Tensor, first: int, biases: tuple[Tensor, Tensor]
    ) -> None:
        self._first = first
        self._count = len(down)
        self._tensors = (gate_up, down, *biases)
        # They are split here, since within a graph these views could be copies.
        parts = [tensor.split(_EXPERTS_AT_ONCE) for tensor in self._tensors]
        self._groups = list(zip(*parts, strict=True))

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids = ids - self._first
        if len(ids) <= most_gathered_biased_tokens(ids.shape[1], self._count):
            return self._by_chosen_experts(x, ids, weights)
        numbers = torch.arange(self._count, device=x.device).view(-1, 1, 1)
        shares = (weights.float() * (ids == numbers).float()).sum(-1, keepdim=True)
        tiles = zip(x.split(_TOKENS_AT_ONCE), shares.split(_TOKENS_AT_ONCE, 1), strict=True)
        results = [self._by_every_expert(tile, tile_shares) for tile, tile_shares in tiles]
        return torch.cat(results) if len(results) > 1 else results[0]

    def _by_chosen_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A choice of another rank's expert runs one of this rank's, with a weight of zero."""
        held = ids.clamp(0, self._count - 1)
        shares = weights.float() * (held == ids).float()
        gathered = [tensor.index_select(0, held.flatten()) for tensor in self._tensors]
        inputs = x[:, None].expand(*ids.shape, -1).reshape(ids.numel(), 1, -1)
        results = _run_experts(inputs, *gathered).view(*ids.shape, -1)
        return (results * shares[..., None]).sum(1).to(x.dtype)

    def _by_every_expert(self, x: Tensor, shares: Tensor) -> Tensor:
        """`shares` is [experts, tokens, 1], and zero where a token did not choose the expert."""
        sums = []
        for group, group_shares in zip(self._groups, shares.split(_EXPERTS_AT_ONCE), strict=True):
            results = _run_experts(x.expand(len(group_shares), -1, -1), *group)
            sums.append((results * group_shares).sum(0))
        return sum(sums[1:], sums[0]).to(x.dtype)


def _run_experts(
    inputs: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor, down_bias: Tensor
) -> Tensor:
    """Expert i takes inputs[i]. Both the inputs and the float32 result are [n, tokens, hidden]."""
    inner = clamped_swiglu(torch.bmm(inputs, gate_up.mT).float() + gate_up_bias[:, None])
    return torch.bmm(inner.to(inputs.dtype), down.mT).float() + down_bias[:, None]
