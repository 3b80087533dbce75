"""The record of where we changed a model's numbers, so that they are those of transformers."""

from typing import Any

_FIELD = "hpu_attn_corrections"  # of the model's configuration, which reaches every process


def note_correction(model: Any, name: str) -> None:
    """Record a correction in the ModelConfig. The KV pool's key then differs by its name."""
    setattr(model.hf_config, _FIELD, sorted({*corrections_of(model), name}))


def corrections_of(model: Any) -> list[str]:
    return list(getattr(model.hf_config, _FIELD, []))
