"""The environment's flags, parsed once into a value that is passed down."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.config.idle_flags import (
    IDLE_FLAGS,
    IDLE_SWITCHES,
    OF_FLAT_PA,
    idle_notices,
    spelling_notices,
)

TRUE_WORDS = ("true", "t", "1", "yes", "y", "on")
FALSE_WORDS = ("false", "f", "0", "no", "n", "off")
BUCKET_AXES = ("PROMPT_BS", "PROMPT_QUERY", "PROMPT_CTX", "DECODE_BS", "DECODE_BLOCK")
RANGE_PARTS = ("MIN", "STEP", "MAX", "PAD_MAX", "PAD_PERCENT")

_INT64_FLAG = "PT_ENABLE_INT64_SUPPORT"
_INT64_NOTICE = (
    f"{_INT64_FLAG} is off, so a Gaudi holds int64 tensors as int32. hpu_attn uses int64 only "
    "for slots and other indices, which fit as long as a cache has fewer than 2**31 slots."
)
# The biases of Qwen2's queries and keys make logits that are too large for bfloat16. The types of
# the models that are built on it, such as qwen2_moe and qwen2_5_vl_text, begin with its name.
_FP32_SOFTMAX_FAMILY = "qwen2"


class Precision(IntEnum):
    """How an accelerator computes the logits of bfloat16 queries. A CPU is always exact."""

    DEFAULT = 0  # in bfloat16
    FLOAT32 = 1  # the product of bfloat16 factors is asked for in float32
    EXACT = 2  # the factors are widened to float32


@dataclass(frozen=True)
class Syntax:
    """How to read a flag's text. `parse` raises KeyError or ValueError on anything else."""

    parse: Callable[[str], Any]
    advice: str

    def read(self, name: str, text: str) -> Any:
        try:
            return self.parse(text.strip())
        except (KeyError, ValueError):
            raise InputError(f"{name}={text!r} is not understood. Use {self.advice}.") from None


def _words(meanings: Mapping[str, Any], advice: str) -> Syntax:
    return Syntax(lambda text: meanings[text.lower()], advice)


def _one_of(*words: str) -> Syntax:
    """Among them, `auto` means what an unset flag does."""
    meanings = {word: None if word == "auto" else word for word in words}
    return _words(meanings, f"{', '.join(words[:-1])} or {words[-1]}")


def _number(kind: type, accepts: Callable[[Any], bool], advice: str) -> Syntax:
    def parse(text: str) -> Any:
        if not accepts(value := kind(text)):
            raise ValueError(text)
        return value

    return Syntax(parse, advice)


_TRUTH = dict.fromkeys(TRUE_WORDS, True) | dict.fromkeys(FALSE_WORDS, False)
BOOLEAN = _words(_TRUTH, "true or false")
SWITCH = _words({**_TRUTH, "auto": None}, "true, false or auto")
COUNT = _number(int, lambda n: n >= 0, "a whole number, 0 or more")
POSITIVE = _number(int, lambda n: n >= 1, "a whole number, 1 or more")
SHARE = _number(float, lambda x: 0 <= x < 1, "a share from 0 up to, but not including, 1")
PERCENT = _number(int, lambda n: 0 <= n <= 50, "a whole number from 0 to 50")
TEXT = Syntax(str, "text")
_RANGE_FLAGS = {
    f"VLLM_{axis}_BUCKET_{part}": {"STEP": POSITIVE, "PAD_PERCENT": PERCENT}.get(part, COUNT)
    for axis in BUCKET_AXES
    for part in RANGE_PARTS
}
# As in vllm-gaudi, each of these older names stands in for the newer one while that is unset.
OLDER_RANGE_FLAGS = {
    f"VLLM_PROMPT_SEQ_BUCKET_{part}": f"VLLM_PROMPT_QUERY_BUCKET_{part}" for part in RANGE_PARTS
}


def _is_off(text: str) -> bool:
    return text.strip().lower() in FALSE_WORDS


def _misspelt(environ: Mapping[str, str]) -> list[str]:
    """One line for each variable that is set, and whose name is close to one of our flags."""
    names = (name for name, text in environ.items() if text.strip())
    return spelling_notices(names, {*Settings.flags(), *_RANGE_FLAGS, *OLDER_RANGE_FLAGS})


def _flag(name: str, syntax: Syntax, default: Any = None) -> Any:
    return field(default=default, metadata={"flag": name, "syntax": syntax})


@dataclass(frozen=True)
class Settings:
    """What the user asked for. None leaves the choice to the device and its profile."""

    device: str | None = _flag("HPU_ATTN_DEVICE", _one_of("cpu", "hpu"))
    profile: str | None = _flag("HPU_ATTN_PROFILE", TEXT)
    kernel: str | None = _flag("HPU_ATTN_KERNEL", _one_of("portable", "fused"))
    graphs: bool | None = _flag("HPU_ATTN_GRAPHS", SWITCH)
    decode_graphs: int | None = _flag("HPU_ATTN_DECODE_GRAPHS", POSITIVE)
    prompt_graphs: int | None = _flag("HPU_ATTN_PROMPT_GRAPHS", POSITIVE)
    compile_by_layer: bool = _flag("VLLM_T_COMPILE_REGIONAL_COMPILATION", BOOLEAN, True)
    drop_in: bool = _flag("HPU_ATTN_DROP_IN", BOOLEAN, False)
    contiguous: bool | None = _flag("VLLM_CONTIGUOUS_PA", SWITCH)
    fp32_softmax: bool | None = _flag("VLLM_FP32_SOFTMAX", SWITCH)
    exact_logits: bool = _flag("HPU_ATTN_EXACT_LOGITS", BOOLEAN, False)
    fp8_by_channel: bool | None = _flag("VLLM_HPU_FORCE_CHANNEL_FP8", SWITCH)
    defrag: bool | None = _flag("VLLM_DEFRAG", SWITCH)
    defrag_threshold: int = _flag("VLLM_DEFRAG_THRESHOLD", COUNT, 32)
    skip_warmup: bool = _flag("VLLM_SKIP_WARMUP", BOOLEAN, False)
    full_warmup: bool = _flag("VLLM_FULL_WARMUP", BOOLEAN, False)
    graph_reserved_mem: float = _flag("VLLM_GRAPH_RESERVED_MEM", SHARE, 0.1)
    bucketing: bool | None = _flag("VLLM_ENABLE_BUCKETING", SWITCH)
    bucket_strategy: str | None = _flag("VLLM_BUCKETING_STRATEGY", _one_of("exp", "lin", "pad"))
    exponential_buckets: bool | None = _flag("VLLM_EXPONENTIAL_BUCKETING", SWITCH)
    bucket_file: str | None = _flag("VLLM_BUCKETING_FROM_FILE", TEXT)
    bucket_ranges: Mapping[str, int] = field(default_factory=dict)  # by the flag's full name
    given: frozenset[str] = frozenset()  # the flags that the environment sets
    cpu_build: str | None = _flag(
        "HPU_ATTN_CPU_BUILD", _one_of("baseline", "avx2", "avx512", "avx512_bf16", "amx", "auto")
    )
    record_steps: str | None = _flag("HPU_ATTN_RECORD_STEPS", TEXT)
    unverified_model: bool = _flag("HPU_ATTN_ALLOW_UNVERIFIED_MODEL", BOOLEAN, False)

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        """Parse every flag. An empty one counts as unset, as in most container files."""
        syntaxes = {f.metadata["flag"]: f.metadata["syntax"] for f in fields(cls) if f.metadata}
        syntaxes |= _RANGE_FLAGS | dict.fromkeys(IDLE_FLAGS, TEXT)
        syntaxes |= {older: _RANGE_FLAGS[newer] for older, newer in OLDER_RANGE_FLAGS.items()}
        values = {
            name: syntax.read(name, environ[name])
            for name, syntax in syntaxes.items()
            if environ.get(name, "").strip()
            and not (name in IDLE_SWITCHES and _is_off(environ[name]))
        }
        ranges = {new: values[old] for old, new in OLDER_RANGE_FLAGS.items() if old in values}
        ranges |= {name: values[name] for name in _RANGE_FLAGS if name in values}
        return cls(
            **{attr: values[name] for name, attr in cls.flags().items() if name in values},
            bucket_ranges=ranges,
            given=frozenset(values),
        )

    @classmethod
    def flags(cls) -> dict[str, str]:
        """Each flag's name, and the attribute that holds it. The bucket ranges are apart."""
        return {f.metadata["flag"]: f.name for f in fields(cls) if f.metadata}

    def captures(self, by_default: bool, asked: bool | None = None) -> bool:
        """Whether to capture graphs: as the caller asks, or else the flag, or else the default."""
        asked = self.graphs if asked is None else asked
        if asked and self.bucketing is False:
            raise InputError("Graphs need static shapes, but VLLM_ENABLE_BUCKETING is false.")
        return (by_default and self.bucketing is not False) if asked is None else asked

    def pads(self, graphs: bool, graphs_by_default: bool) -> bool:
        """Whether to pad to buckets: as the flag says, or else wherever a new shape compiles."""
        return (graphs or graphs_by_default) if self.bucketing is None else self.bucketing

    def precision(self, model_type: str | None = None) -> Precision:
        """The level that is asked for, which `precision_in_use` may have to raise."""
        if self.exact_logits:
            return Precision.EXACT
        wide = self.fp32_softmax
        if wide is None:
            wide = (model_type or "").startswith(_FP32_SOFTMAX_FAMILY)
        return Precision.FLOAT32 if wide else Precision.DEFAULT

    def notices(self, environ: Mapping[str, str] = os.environ) -> list[str]:
        """One line for each variable that is set and does not do what its user may expect.

        Variables that are no flags are looked up in `environ`. They are kept out of `given`,
        whose values travel in vLLM's configuration, since they may hold anything.
        """
        narrow = [_INT64_NOTICE] if _is_off(environ.get(_INT64_FLAG, "")) else []
        return [*idle_notices(self.given), *_misspelt(environ), *narrow]


def drop_in_notices(environ: Mapping[str, str] = os.environ) -> list[str]:
    """As `Settings.notices`, but under a host, which heeds all its flags outside `flat_pa`."""
    idle = [name for name in OF_FLAT_PA if environ.get(name, "").strip()]
    return [*idle_notices(idle), *_misspelt(environ)]
