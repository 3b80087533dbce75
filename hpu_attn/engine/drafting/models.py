"""What the engine needs of a drafter: a small model, or a head on the model's hidden states."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from hpu_attn.cost.model_size import ModelSize
from hpu_attn.engine.groups.base import Layers
from hpu_attn.engine.model import Activations, Model

PREFIX = "drafter."  # before the names of its layers, which could otherwise be the model's


class DraftHead(ABC):
    """One layer that predicts a token from the token before, and from the state before that.

    EAGLE's and MTP's heads are such. The first state follows from the model's "features", or from
    its hidden state if it gives none. Each further state is the head's own.
    """

    adapters = None
    images = None
    dtype: torch.dtype
    layers: Layers  # It has one.
    size: ModelSize

    @abstractmethod
    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        """Make room for the "states" that `forward` takes, and for all that it gives."""

    @abstractmethod
    def write(self, ids: Tensor, positions: Tensor, features: Tensor) -> Tensor:
        """Store the K and V of the model's tokens, and give their states.

        `ids` are those of the tokens that follow. With one layer, K and V need no attention.
        """

    @abstractmethod
    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations:
        """Give "hidden_states" for the logits, and the next "states"."""

    @abstractmethod
    def logits(self, hidden_states: Tensor) -> Tensor:
        """Give [tokens, the model's vocabulary]."""


Drafter = DraftHead | Model


def layers_with_drafter(model: Model, drafter: Drafter | None) -> Layers:
    """Give all layers that keep something, with the drafter's last."""
    return {**model.layers, **drafter_layers(drafter)}


def drafter_layers(drafter: Drafter | None) -> Layers:
    if drafter is None:
        return {}
    return {PREFIX + name: layer for name, layer in drafter.layers.items()}


def features_of(model_results: Activations) -> Tensor:
    """Give what a head's first states follow from."""
    return model_results.get("features", model_results["hidden_states"])


def queries_of(drafter: Drafter) -> int:
    """How many of a request's tokens a drafting pass computes.

    A draft model has not computed its last draft. If that was accepted, it is two tokens behind.
    """
    return 1 if isinstance(drafter, DraftHead) else 2
