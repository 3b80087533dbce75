"""What a model that embeds or scores its input has in place of an LM head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


class PoolingParams(NamedTuple):
    dimensions: int | None = None  # The result is cut to so many numbers before its activation.
    use_activation: bool = True


@dataclass(frozen=True)
class Pooler:
    # An input's last hidden state stands for it, or its first, or the mean of all.
    method: Literal["LAST", "CLS", "MEAN"]
    width: int  # of a result
    # It turns [inputs, hidden size] into [inputs, width] in float32. Graphs hold it.
    project: Callable[[Tensor], Tensor]
    # It runs on the host, on one result. It normalises an embedding, or gives probabilities.
    activation: Callable[[Tensor], Tensor]
