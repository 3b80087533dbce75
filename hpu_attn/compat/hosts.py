"""Finds the Gaudi plugins that have a `flat_pa`, and tells whether ours can stand in for it."""

import inspect
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from hpu_attn.compat.kernel import flat_pa
from hpu_attn.compat.latent import flat_pa_mla

# Each host's package, and the package under it that holds `ops`, `environment` and `runtime`.
HOMES = {"vllm_gaudi": "vllm_gaudi.extension", "vllm_hpu_extension": "vllm_hpu_extension"}

_COMMON = {
    *("query", "key_cache", "value_cache", "scale"),
    *("block_list", "block_mapping", "block_bias", "block_groups"),
    *("matmul_qk_op", "matmul_av_op", "keys_fetch_func", "values_fetch_func"),
}
_ROUTED = _COMMON | {"batch2block_matmul_op", "block2batch_matmul_op"}
_FLAT = _ROUTED | {"block_size"}
_SCALED = _FLAT | {"position_bias", "k_scales", "v_scales"}
# Every list of parameters that the hosts have had since `block_groups` came in.
_GENERATIONS = {
    "late 2024": [
        _COMMON | {"block_scales"},
        _ROUTED | {"block_scales"},
        _ROUTED | {"block_scales", "position_bias"},
        _ROUTED,
    ],
    "extension": [_FLAT, _FLAT | {"position_bias"}],
    "vllm-gaudi": [_SCALED, _SCALED | {"sinks"}],
}
_SIGNATURES = {frozenset(names): age for age, known in _GENERATIONS.items() for names in known}


@dataclass(frozen=True)
class Host:
    name: str
    ops: ModuleType | None = None
    generation: str | None = None  # of its own `flat_pa`; None once that is replaced, or unknown
    refusal: str | None = None

    @property
    def patched(self) -> bool:
        return getattr(self.ops, "flat_pa", None) is flat_pa


def present() -> list[str]:
    """The hosts that are installed. Imports none of them."""
    return [name for name in HOMES if sys.modules.get(name) or find_spec(name)]


def examine(name: str) -> Host:
    """Import the host's `ops` and look at its `flat_pa`."""
    path = f"{HOMES[name]}.ops"
    try:
        ops = import_module(path)
    except Exception as error:  # A host that does not match its vLLM or runtime fails in any way.
        return Host(name, refusal=f"{path} cannot be imported ({type(error).__name__}: {error})")
    theirs = getattr(ops, "flat_pa", None)
    if theirs is flat_pa:
        return Host(name, ops)
    if not callable(theirs):
        return Host(name, ops, refusal=f"{path} has no flat_pa")
    parameters = inspect.signature(theirs).parameters.values()
    names = frozenset(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)
    if names in _SIGNATURES:
        return Host(name, ops, _SIGNATURES[names])
    nearest = min(_SIGNATURES, key=lambda known: len(known ^ names))
    changes = {"adds": names - nearest, "lacks": nearest - names}
    how = " and ".join(f"{verb} {', '.join(sorted(x))}" for verb, x in changes.items() if x)
    return Host(name, ops, refusal=f"{path}.flat_pa has an unknown signature, which {how}")


def replace_mla(ops: Any) -> str | None:
    """Put ours in place of the host's `flat_pa_mla`, if it has one. Returns why that failed."""
    if (theirs := getattr(ops, "flat_pa_mla", None)) is None:
        return None
    if unknown := {*inspect.signature(theirs).parameters} ^ (_FLAT | {"kv_lora_rank"}):
        return f"its signature differs in {', '.join(sorted(unknown))}"
    ops.flat_pa_mla = flat_pa_mla
    return None
