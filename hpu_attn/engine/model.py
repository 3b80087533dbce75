"""What the engine needs of a model, and of the ranks that share it."""

from typing import Protocol

import torch
from torch import Tensor

from hpu_attn.cost.model_size import ModelSize
from hpu_attn.engine.adapters import Adapters
from hpu_attn.engine.groups.base import Layers
from hpu_attn.engine.images import Images
from hpu_attn.engine.pooler import Pooler

Activations = dict[str, Tensor]  # each is [tokens, ...]


class Network(Protocol):
    """What a forward pass runs."""

    @property
    def adapters(self) -> Adapters | None:
        """It has them with LoRA."""

    @property
    def images(self) -> Images | None:
        """It has them if it takes any."""

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        """Make room for what `forward` receives from the stage before, and for what it gives.

        The first stage receives nothing, and the last gives "hidden_states".
        """

    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations: ...


class Model(Network, Protocol):
    """This rank's share of a model. Graphs hold `forward` and `logits`."""

    dtype: torch.dtype
    pooler: Pooler | None  # A model that has one gives no logits.
    size: ModelSize  # without attention, which the engine adds for each cache group

    @property
    def layers(self) -> Layers:
        """The layers that keep something between steps, by name and in order."""

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The LM head gives [tokens, vocabulary], the same on every rank."""


class Ranks:
    """The processes that share a model. This base class is one process that holds it whole."""

    is_first = True
    is_last_stage = True

    def agree(self, number: int) -> int:
        """Give the largest of the numbers that the ranks of this stage give."""
        return number

    def agree_each(self, numbers: Tensor) -> Tensor:
        """Do as `agree` for each element of a tensor on the host."""
        return numbers

    def agree_across_stages(self, number: int) -> int:
        """Give the largest of the numbers that all ranks of all stages give."""
        return number

    def receive(self, buffers: Activations, tokens: int) -> None:
        """Fill the buffers' first rows from the pipeline's stage before, if there is one."""

    def send(self, buffers: Activations, tokens: int) -> None:
        """Send the buffers' first rows to the pipeline's next stage, if there is one."""
