"""Takes four-bit checkpoints past vLLM's choice among its GPU kernels."""

from collections.abc import Callable
from typing import Any

import torch

from hpu_attn.vllm_plugin.translation.four_bit import NAMES, four_bit_format


def name_the_format(verify: Callable[[Any], None], model: Any) -> None:
    """Any other --quantization stays, for `check_quantization` to accept or refuse."""
    from vllm.platforms import current_platform

    stored = four_bit_format(model)
    if stored is None or stored not in NAMES:
        verify(model)
        return
    if model.quantization in (None, *NAMES[stored]):
        model.quantization = stored
    current_platform.verify_quantization(stored)


def choose_dtype(model: Any, asked: object) -> None:
    """Most int4 checkpoints name float16, in which the CPU has no quick product for them."""
    if asked == "auto" and model.dtype == torch.float16 and four_bit_format(model):
        model.dtype = torch.bfloat16
