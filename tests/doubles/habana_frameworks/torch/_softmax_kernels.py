"""The fused softmax of release 1.22, with the arguments by which vllm-gaudi calls it."""

import torch

from habana_frameworks import machine

_library = torch.library.Library("hpu", "FRAGMENT")
_library.define(
    "block_softmax_adjustment(Tensor block_maxes, Tensor block_sums, Tensor block_groups,"
    " int batch_size, int[]? out_shape=None) -> Tensor"
)


def _result_for(block_maxes, block_sums, block_groups, batch_size, out_shape=None):
    if block_maxes.dtype != block_sums.dtype or block_maxes.dtype == torch.float16:
        raise RuntimeError("block_softmax_adjustment takes bfloat16 or float32, and not both.")
    if block_maxes.shape != block_sums.shape or block_groups.shape != block_maxes.shape[:1]:
        raise RuntimeError(
            "block_softmax_adjustment takes maxima, sums and a group for each block."
        )
    if out_shape is None and block_maxes.dim() != 5:
        raise RuntimeError("Without out_shape, block_softmax_adjustment takes five axes.")
    return block_maxes.new_empty(out_shape or block_maxes.shape)


def _block_softmax_adjustment(block_maxes, block_sums, block_groups, batch_size, out_shape=None):
    """What a card makes of a NaN is not known, so here one spoils every sequence."""
    machine.calls["block_softmax_adjustment"] += 1
    result = _result_for(block_maxes, block_sums, block_groups, batch_size, out_shape)
    shares = torch.zeros(block_maxes.shape)  # Those of padding stay 0.
    for sequence in range(batch_size):
        blocks = (block_groups == sequence).nonzero()[:, 0]
        if len(blocks):
            maxima = block_maxes[blocks].float()
            weights = (maxima - maxima.amax(0)).exp()
            shares[blocks] = weights / (weights * block_sums[blocks]).sum(0)
    if not shares.isfinite().all():
        shares.fill_(torch.nan)
    return result.copy_(shares.view_as(result))


_library.impl("block_softmax_adjustment", _block_softmax_adjustment, "CPU")
_library.impl("block_softmax_adjustment", _result_for, "Meta")
