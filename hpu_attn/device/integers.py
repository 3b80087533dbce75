"""Selection among integers, in a form that a Gaudi compiles."""

from torch import Tensor


def select(condition: Tensor, if_true: Tensor, if_false: Tensor | int) -> Tensor:
    """torch.where for integers, which vllm-gaudi reports that torch.compile gets wrong on a card.

    One of the two terms is always zero, so no value can overflow.
    """
    dtype = if_true.dtype
    return if_true * condition.to(dtype) + if_false * (~condition).to(dtype)
