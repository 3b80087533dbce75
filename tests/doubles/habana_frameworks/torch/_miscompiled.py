"""What hpu_backend is reported to compile wrongly. A card does so in silence; the double raises."""

import torch


def refuse_miscompiled(node):
    """Takes each node of a graph that is being compiled."""
    if getattr(node.target, "overloadpacket", None) is torch.ops.aten.where:
        dtype = node.meta["val"].dtype
        if not dtype.is_floating_point and dtype != torch.bool:
            raise RuntimeError(f"A compiled torch.where is wrong on {dtype}.")
