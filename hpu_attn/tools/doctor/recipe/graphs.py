"""How many graphs an engine would warm up with a recipe's bucket flags, and without them."""

import re
from collections.abc import Mapping
from typing import Any

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.variables import BUCKET_FLAGS

# These two come from the model and the card, which a recipe only names.
_ASSUMED = {"--max-model-len": 8192, "--num-gpu-blocks-override": 4096}
_SERVERS_DEFAULTS = {"--max-num-seqs": 256, "--max-num-batched-tokens": 2048}
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def count_graphs(
    variables: Mapping[str, str], flags: Mapping[str, str], profile: Profile
) -> dict[str, Any]:
    defaults = _ASSUMED | _SERVERS_DEFAULTS | {"--block-size": profile.block_size}
    given = {name: size for name in defaults if (size := _size(name, flags.get(name, "auto")))}
    sizes = defaults | given
    drafts = re.search(r"num.speculative.tokens\W+(\d{1,3})", flags.get("--speculative-config", ""))
    limits = Limits(
        sizes["--max-num-seqs"],
        sizes["--max-model-len"],
        sizes["--max-num-batched-tokens"],
        sizes["--num-gpu-blocks-override"],
        sizes["--block-size"],
        tokens_per_decode=1 + (int(drafts[1]) if drafts else 0),
        shared_blocks="--no-enable-prefix-caching" not in flags,
    )

    def count(environment: Mapping[str, str]) -> dict[str, float]:
        buckets = design_buckets(limits, Settings.from_env(environment), profile)
        total = len(buckets.decode) + len(buckets.prompt)
        return {
            "decode": len(buckets.decode),
            "prompt": len(buckets.prompt),
            "total": total,
            "estimated_warm_up_seconds": total * profile.seconds_per_graph,
        }

    others = {name: text for name, text in variables.items() if name not in BUCKET_FLAGS}
    return {
        "profile": profile.name,
        "limits": limits_as_json(limits),
        "assumed": {name: size for name, size in _ASSUMED.items() if name not in given},
        "with_bucket_flags": count(variables) if len(others) < len(variables) else None,
        "without_bucket_flags": count(others),
    }


def _size(name: str, text: str) -> int | None:
    """As vLLM reads it: 1k is 1,000 and 1K is 1,024. None where it is left to the engine."""
    if text in ("auto", "-1") or UNKNOWN in text:
        return None
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,6})?)([kKmM]?)", text)
    if not found or (size := float(found[1]) * _UNITS[found[2]]) < 1 or size >= 2**31:
        raise InputError(f"{name} must be a whole number from 1 to {2**31 - 1}.")
    return int(size)
