"""Keeps the host's fused softmax, `block_softmax_adjustment`, wherever that gives right results.

A host turns the operator on for a Gaudi 3. From each block's maximum and sum, it gives the factor
that makes the block's weighted values its share of the sequence's result.
"""

import sys

import torch
from torch import Tensor

from hpu_attn.compat.level import HOMES_OF_HOSTS, warn_once
from hpu_attn.config.settings import Precision

_OPTION = "fused_block_softmax_adjustment"


@torch.compiler.assume_constant_result
def uses_fused_softmax(level: int, in_bfloat16: bool, has_sinks: bool) -> bool:
    """Whether this call takes the operator. If only the host would, the log says so once."""
    is_on = any(map(_is_configured, HOMES_OF_HOSTS))
    if not is_on and not any(map(_is_on_in_old_host, HOMES_OF_HOSTS)):
        return False
    if not is_on:
        cause = "this release of the host has no `get_config` to follow"
    elif level != Precision.DEFAULT:
        cause = f"decode runs at the {Precision(level).name.lower()} level of precision"
    elif not in_bfloat16:  # Habana's own tests know it to be inaccurate in float32.
        cause = "the logits are not in bfloat16"
    elif has_sinks:
        cause = "the model has sinks, which the operator would count once for each block"
    else:
        return True
    warn_once(
        "hpu_attn does without the host's fused softmax (block_softmax_adjustment), since "
        f"{cause}. Its authors report that it gains 0.5 to 13% of throughput. To keep it, unset "
        "HPU_ATTN_DROP_IN."
    )
    return False


def fused_shares(block_max: Tensor, block_sum: Tensor, groups: Tensor, batch: int) -> Tensor:
    """Return exp(block's maximum - sequence's maximum) / sequence's sum, for each entry.

    Nothing is published of what the operator makes of a NaN, so it gets only finite numbers.
    """
    maxima = block_max.nan_to_num(0, 0, 0).unsqueeze(-1)  # It takes five axes.
    sums = block_sum.nan_to_num(1, 1, 1).to(block_max.dtype).unsqueeze(-1)
    shares = torch.ops.hpu.block_softmax_adjustment(maxima, sums, groups, batch, list(maxima.shape))
    return shares.squeeze(-1)


def _is_configured(home: str) -> bool:
    get_config = getattr(sys.modules.get(f"{home}.runtime"), "get_config", None)
    return get_config is not None and bool(getattr(get_config(), _OPTION, False))


def _is_on_in_old_host(home: str) -> bool:
    enabled_flags = getattr(sys.modules.get(f"{home}.ops"), "enabled_flags", None)
    return enabled_flags is not None and _OPTION in enabled_flags()
