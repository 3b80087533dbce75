"""Tries on the device whether the cheap form of float32 logits keeps its promise."""

from functools import cache

import torch

from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.config.settings import Precision
from hpu_attn.device.base import Device

# The sizes of the trial.
_BLOCKS = 2
_KV_HEADS = 2
_GROUP = 4
_BLOCK_SIZE = 128
_HEAD_SIZE = 128


def precision_in_use(device: Device, asked: Precision, graphs: bool) -> Precision:
    """Return the cheapest level that gives what is `asked` for, with or without graphs.

    Call it before warm-up, in which a card compiles programs without running them.
    """
    level = arithmetic_for(device, asked).precision(torch.bfloat16)
    if level != Precision.FLOAT32:
        return level
    # Even with graphs, some shapes may run without one.
    modes = (False, True) if graphs else (False,)
    if all(keeps_float32(device, in_graph) for in_graph in modes):
        return level
    return Precision.EXACT


@cache
def keeps_float32(device: Device, in_graph: bool) -> bool:
    """Whether a product of bfloat16 factors that is asked for in float32 comes unrounded."""
    if device.torch_device.type == "meta":
        # It has no numbers. Of a Gaudi's modes, torch.compile is the one that rounds.
        return not (in_graph and device.graphs.compile_regions)
    # The logits are 256, 257, 258 and so on, and bfloat16 holds only the even ones.
    slots = torch.arange(_BLOCK_SIZE, dtype=torch.float32, device="cpu")
    blocks = slots.new_zeros(_BLOCKS, _BLOCK_SIZE, _KV_HEADS, _HEAD_SIZE)
    blocks[..., 0] = 256
    blocks[..., 1] = slots[:, None]
    blocks = blocks.bfloat16().to(device.torch_device)
    query = blocks.new_ones(_BLOCKS, _KV_HEADS, _GROUP, _HEAD_SIZE)
    logits = blocks.new_zeros(_BLOCKS, _KV_HEADS, _GROUP, _BLOCK_SIZE, dtype=torch.float32)
    arithmetic = arithmetic_for(device, Precision.FLOAT32)

    def program() -> None:
        logits.copy_(arithmetic.products(query, blocks.transpose(1, 2).mT))

    run = device.graphs.capture(program) if in_graph else program
    run()
    device.runtime.synchronize()
    return bool((logits.cpu() == 256 + slots).all())
