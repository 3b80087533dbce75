"""Says whether start-up would refuse a server's model, where its configuration is at hand."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.serve_flags import Flag
from hpu_attn.vllm_plugin.model_trial import Trial, local_folder

# The flags that bear on the refusal of a model. No other is passed on, since some of them make
# vLLM run a user's code or reach another host.
_MODEL_FLAGS = (
    *("--dtype", "--quantization", "--kv-cache-dtype", "--model-impl", "--hf-overrides"),
    *("--config-format", "--runner", "--convert", "--language-model-only"),
    *("--limit-mm-per-prompt", "--disable-sliding-window", "--max-model-len", "--block-size"),
    *("--max-num-seqs", "--max-num-batched-tokens", "--no-enable-chunked-prefill"),
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--enable-expert-parallel"),
    *("--data-parallel-size", "--data-parallel-size-local"),
    *("--moe-backend", "--expert-placement-strategy", "--enable-lora", "--max-lora-rank"),
    *("--no-enable-prefix-caching", "--disable-hybrid-kv-cache-manager", "--prefix-match-unit"),
    *("--mamba-cache-mode", "--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--mamba-block-size"),
    *("--enable-mamba-cache-stochastic-rounding", "--enable-mamba-fine-grained-prefix-cache"),
    *("--enable-mamba-shared-prefix-checkpoint", "--use-replayssm"),
)
# It stands for a recipe's speculation, whose own settings may name a model on another host.
_SPECULATION = '--speculative-config={{"method": "{method}", "num_speculative_tokens": 1}}'
_MODEL_VARIABLES = ("HPU_ATTN_ALLOW_UNVERIFIED_MODEL", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")


@dataclass(frozen=True)
class ModelVerdict:
    verdict: Literal["served", "refused", "not checked"]
    reason: str


def trial_of(
    model: str | None,
    flags: list[Flag],
    refused_flags: Collection[str],
    variables: Mapping[str, str],
    profile: str,
) -> Trial | ModelVerdict:
    """What to try, or else why the model cannot be tried."""
    if model is None or UNKNOWN in model:
        return ModelVerdict("not checked", "the recipe does not say which it is")
    revision = None
    words = []
    for flag in flags:
        is_known = not any(UNKNOWN in value for value in flag.values[:1])
        if flag.name == "--revision" and flag.values:
            revision = flag.values[0]
        elif flag.name == "--speculative-config" and flag.name not in refused_flags:
            is_mtp = any(re.search(r"\bmethod\W+(\w+_)?mtp\b", value) for value in flag.values)
            words.append(_SPECULATION.format(method="mtp" if is_mtp else "ngram"))
        elif flag.name in _MODEL_FLAGS and flag.name not in refused_flags and is_known:
            words += flag.words()[:2]
    folder = local_folder(model, revision, _hub_caches(flags, variables))
    if folder is None:
        reason = "its configuration is neither in a local folder nor in Hugging Face's cache"
        return ModelVerdict("not checked", reason)
    settings = tuple((name, variables[name]) for name in _MODEL_VARIABLES if name in variables)
    return Trial(folder, tuple(word for word in words if word != UNKNOWN), settings, profile)


def _hub_caches(flags: list[Flag], variables: Mapping[str, str]) -> list[str]:
    caches = [flag.values[0] for flag in flags if flag.name == "--download-dir" and flag.values]
    if "HF_HUB_CACHE" in variables:
        caches.append(variables["HF_HUB_CACHE"])
    if "HF_HOME" in variables:
        caches.append(os.path.join(variables["HF_HOME"], "hub"))
    return caches
