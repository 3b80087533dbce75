"""One short forward pass at start-up, so that no model fails at its first request instead."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpu_attn.config.errors import InputError
from hpu_attn.ops.recurrent.states import StateSize

TRIAL_TOKENS = 2
_LEARNED_POSITIONS = ("wpe", "embed_positions")


@contextmanager
def refusing_by_name(architecture: str) -> Iterator[None]:
    """Turn whatever stops a model from loading or running into a refusal of that model."""
    dtype = torch.get_default_dtype()
    try:
        yield
    except (OSError, MemoryError):  # These are about the machine.
        raise
    except InputError as error:
        raise InputError(
            f"{architecture} cannot be served. {error} See docs/models.md for what is served."
        ) from error
    except Exception as error:
        raise InputError(
            f"{architecture} cannot be served: vLLM's code for it raised {error!r}."
        ) from error
    finally:  # vLLM's loader leaves the model's as the default when it fails.
        torch.set_default_dtype(dtype)


def check_position_tables(model: nn.Module, max_model_len: int) -> None:
    """A position past the end of a table would end the engine, or on a card read anything."""
    for name, module in model.named_modules():
        positions = _positions_in(module, name.rpartition(".")[2])
        if positions is not None and positions < max_model_len:
            raise InputError(
                f"Its {name} holds {positions} positions, but --max-model-len is {max_model_len}. "
                f"Use --max-model-len {positions} or less."
            )


def _positions_in(module: Any, name: str) -> int | None:
    if name in _LEARNED_POSITIONS and hasattr(module, "num_embeddings"):
        rows = getattr(module, "org_vocab_size", module.num_embeddings)  # vLLM pads its embeddings.
        return rows - getattr(module, "offset", 0)
    if hasattr(module, "long_short_cos_sin_cache"):
        return module.max_position_embeddings
    table = getattr(module, "cos_sin_cache", None)
    return None if table is None else len(table)


@contextmanager
def attention_without_caches(attentions: Mapping[str, Any]) -> Iterator[None]:
    """Within it each of vLLM's Attention layers checks its inputs and gives zeros."""
    calls: Counter[str] = Counter()

    def attend(name: str, layer: Any, *tensors: Tensor, output: Tensor, **others: Any) -> Tensor:
        calls[name] += 1
        if calls[name] > 1:  # The second call would overwrite the first one's keys and values.
            raise InputError(f"It calls {name} twice in one forward pass.")
        needed = tensors[:1] if layer.impl.layer.source else tensors[:3]
        if any(x is None or len(x) != TRIAL_TOKENS for x in needed):
            raise InputError(f"It does not give {name} one query, key and value for each token.")
        return output.zero_()

    for name, attention in attentions.items():
        attention.impl.forward = partial(attend, name)
    try:
        yield
    finally:
        for attention in attentions.values():
            del attention.impl.forward


@contextmanager
def recurrence_without_state(mixers: Collection[Any]) -> Iterator[None]:
    """Within it the engine's layer of each `RecurrentMixer` gives zeros."""

    def run(size: StateSize, inputs: Tensor, gates: Tensor) -> Tensor:
        return inputs.new_zeros(len(inputs), size.heads, size.value_size)

    for mixer in mixers:
        mixer.layer.run = partial(run, mixer.layer.rule.size)
    try:
        yield
    finally:
        for mixer in mixers:
            del mixer.layer.run
