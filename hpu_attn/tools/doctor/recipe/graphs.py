"""How many graphs an engine would warm up with a recipe's bucket flags, and without them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.variables import BUCKET_FLAGS

# These two come from the model and the card, which a recipe only names.
_ASSUMED = {"--max-model-len": 8192, "--num-gpu-blocks-override": 4096}
_SERVERS_DEFAULTS = {"--max-num-seqs": 256, "--max-num-batched-tokens": 2048}
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


@dataclass(frozen=True)
class GraphCount:
    decode: int
    prompt: int
    total: int
    estimated_warm_up_seconds: float


@dataclass(frozen=True)
class Graphs:
    profile: str
    limits: Mapping[str, object]
    assumed: dict[str, int]  # the flags that the recipe lacks, and the values taken for them
    with_bucket_flags: GraphCount | None  # None if the recipe has no such flag
    without_bucket_flags: GraphCount


def count_graphs(
    variables: Mapping[str, str], flags: Mapping[str, str], profile: Profile
) -> Graphs:
    defaults = _ASSUMED | _SERVERS_DEFAULTS | {"--block-size": profile.block_size}
    given = {name: size for name in defaults if (size := _size(name, flags.get(name, "auto")))}
    sizes = defaults | given
    speculation = flags.get("--speculative-config", "")
    drafts = re.search(r"num.speculative.tokens\W+(\d{1,3})", speculation)
    limits = Limits(
        max_num_seqs=sizes["--max-num-seqs"],
        max_model_len=sizes["--max-model-len"],
        max_num_batched_tokens=sizes["--max-num-batched-tokens"],
        num_blocks=sizes["--num-gpu-blocks-override"],
        block_size=sizes["--block-size"],
        tokens_per_decode=1 + (int(drafts[1]) if drafts else 0),
        shared_blocks="--no-enable-prefix-caching" not in flags,
        even_drafts=bool(drafts) and "ngram" not in speculation,
    )
    others = {name: text for name, text in variables.items() if name not in BUCKET_FLAGS}
    has_bucket_flags = len(others) < len(variables)
    return Graphs(
        profile=profile.name,
        limits=limits_as_json(limits),
        assumed={name: size for name, size in _ASSUMED.items() if name not in given},
        with_bucket_flags=_count(limits, variables, profile) if has_bucket_flags else None,
        without_bucket_flags=_count(limits, others, profile),
    )


def _count(limits: Limits, variables: Mapping[str, str], profile: Profile) -> GraphCount:
    time = StepTime(CardTime(profile, LLAMA_3_8B), limits.block_size)
    buckets = design_buckets(limits, Settings.from_env(variables), time)
    seconds = time.card.warm_up(buckets.num_graphs)
    return GraphCount(buckets.decode_graphs, buckets.prompt_graphs, buckets.num_graphs, seconds)


def _size(name: str, text: str) -> int | None:
    """As vLLM reads it: 1k is 1,000 and 1K is 1,024. None where it is left to the engine."""
    if text in ("auto", "-1") or UNKNOWN in text:
        return None
    found = re.fullmatch(r"(?P<number>\d{1,9}(\.\d{1,6})?)(?P<unit>[kKmM]?)", text)
    size = float(found["number"]) * _UNITS[found["unit"]] if found else 0
    if not 1 <= size < 2**31:
        raise InputError(f"{name} must be a whole number from 1 to {2**31 - 1}.")
    return int(size)
