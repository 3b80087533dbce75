"""The activations between an expert's two products."""

from torch import Tensor
from torch.nn.functional import gelu, silu


def gated(gate_and_up: Tensor, activation: str) -> Tensor:
    """Multiply the second half of the last axis by the activation of the first.

    `activation` is "silu" or "gelu", as Habana's operator names them. vllm-gaudi notes that the
    operator's GELU is the approximation by tanh, which is the one that Gemma 4 needs.
    """
    gate, up = gate_and_up.chunk(2, -1)
    if activation == "gelu":
        return gelu(gate, approximate="tanh") * up
    return silu(gate) * up
