"""What becomes of each flag of `vllm serve` in a recipe.

A value is shown only where the flag is known to hold no secret.
"""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple

from hpu_attn.config.errors import InputError
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN, Finding, Verdict

_FLAG = re.compile(
    r"(?P<name>--[A-Za-z][\w-]*|-[A-Za-z]{1,3})(?P<key>\.[\w.+-]*)?(?:=(?P<value>.*))?", re.DOTALL
)
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpr": "--data-parallel-start-rank",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpn": "--data-parallel-rank",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpb": "--data-parallel-backend",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
}
_OF_OUR_SERVE = ("--device", "--graphs", "--kv-pool")
_SHOWN = re.compile(r"-(size|len|seqs|tokens|utilization|override|dtype|quantization|method|gb)$")


class Rule(NamedTuple):
    values: str  # a pattern for those that it applies to
    verdict: Verdict
    reason: str
    stops_start: bool = True


def _refused(feature: str, values: str = ".*") -> Rule:
    return Rule(values, "drop", f"hpu_attn does not support {feature}")


def _for_experts(feature: str, values: str) -> Rule:
    """Whether it stops the start depends on the model."""
    return Rule(values, "drop", f"for a model with experts, {feature} are refused", False)


_ABOVE_0 = r".*[1-9].*"
_ABOVE_1 = r"(?!1$)\d+"
_EXTERNAL_BALANCER = "replicas with a load balancer of yours: run separate servers"
_SPECULATION = """use --speculative-config '{"model": DRAFTER, "num_speculative_tokens": N}'"""
_SERVED_METHODS = r"ngram|draft_model|eagle3?|(\w+_)?mtp"
RULES = {
    "--quantization": [
        Rule("inc", "changed", "use --quantization fp8, which needs no calibration"),
        _refused(
            "this format or kernel: FP8, AWQ, GPTQ, compressed-tensors and MXFP4 need no flag",
            "(?!(fp8|fbgemm_fp8|modelopt|(auto_)?(awq|gptq)|(awq|gptq)_hpu|(gpt_oss_)?mxfp4)$"
            "|compressed-).+",
        ),
    ],
    "--kv-cache-dtype": [
        Rule("fp8_inc|fp8_e5m2", "changed", "use fp8, which measures the scales that it lacks")
    ],
    "--dtype": [
        Rule("float16|half", "changed", "use bfloat16, as vllm-gaudi did in its place"),
        Rule("float|float32", "changed", "it is heeded, where vllm-gaudi used bfloat16", False),
    ],
    "--device": [Rule("(?!cpu$|hpu$).*", "changed", "use hpu or cpu")],
    "--no-enable-prefix-caching": [
        Rule(".*", "changed", "it is heeded, but the contiguous path no longer needs it", False)
    ],
    "--max-cudagraph-capture-size": [
        Rule(".*", "keep", "in lazy mode a longer prompt, with its context, gets no graph", False)
    ],
    "--weights-load-device": [Rule(".*", "drop", "FP8 weights are converted layer by layer")],
    "--speculative-model": [Rule(".*", "changed", _SPECULATION)],
    "--num-speculative-tokens": [Rule(".*", "changed", _SPECULATION)],
    "--speculative-config": [
        _refused("this method of speculation", rf".*\bmethod\W+\b(?!({_SERVED_METHODS})\b).*")
    ],
    "--kv-transfer-config": [
        Rule("(?!.*PoolConnector).*", "changed", "the only KV connector is --kv-pool URL")
    ],
    "--tool-call-parser": [_refused("this parser, which is vllm-gaudi's", "minimax_m3_py")],
    "--limit-mm-per-prompt": [
        _refused("images, audio or video: use --language-model-only", _ABOVE_0)._replace(
            stops_start=False
        )
    ],
    "--data-parallel-size": [
        Rule(_ABOVE_1, "keep", "each replica is a whole engine, with all the experts", False)
    ],
    "--data-parallel-size-local": [
        Rule(".*", "drop", "any value but --data-parallel-size is refused: use one node", False)
    ],
    "--data-parallel-start-rank": [_refused("replicas on several nodes", _ABOVE_0)],
    "--data-parallel-hybrid-lb": [_refused("replicas on several nodes")],
    "--data-parallel-rank": [_refused(_EXTERNAL_BALANCER)],
    "--data-parallel-external-lb": [_refused(_EXTERNAL_BALANCER)],
    "--data-parallel-multi-port-external-lb": [_refused(_EXTERNAL_BALANCER)],
    "--data-parallel-backend": [_refused("replicas under Ray", "ray")],
    "--enable-elastic-ep": [_refused("changing the number of replicas")],
    "--decode-context-parallel-size": [_refused("context parallelism", _ABOVE_1)],
    "--prefill-context-parallel-size": [_refused("context parallelism", _ABOVE_1)],
    "--cpu-offload-gb": [_refused("weight offloading", _ABOVE_0)],
    "--offload-group-size": [_refused("weight offloading", _ABOVE_0)],
    "--kv-offloading-size": [_refused("KV offloading", _ABOVE_0)],
    "--kv-cache-dtype-skip-layers": [_refused("caches of several types")],
    "--calculate-kv-scales": [Rule(".*", "drop", "start-up measures the scales that are missing")],
    "--attention-backend": [_refused("other attention backends", "(?!CUSTOM$|auto$).*")],
    "--enable-prompt-embeds": [_refused("prompt embeddings")],
    "--enable-sleep-mode": [_refused("sleep mode")],
    "--enable-eplb": [_refused("load balancing of experts")],
    "--enable-return-routed-experts": [_refused("returning the routed experts")],
    "--enable-dbo": [_refused("dual-batch overlap")],
    "--logits-processors": [_refused("custom logits processors")],
    "--weight-transfer-config": [_refused("weight transfer")],
    "--fully-sharded-loras": [_refused("fully sharded adapters")],
    "--specialize-active-lora": [_refused("graphs for each number of adapters")],
    "--default-mm-loras": [_refused("multimodal adapters")],
    "--enable-tower-connector-lora": [_refused("multimodal adapters")],
    "--quantization-config": [_refused("it: use --quantization fp8")],
    "--profiler-config": [_refused("profilers other than torch", r""".*["'](cuda|proton)["'].*""")],
    "--moe-backend": [_for_experts("other backends", "(?!auto$).+")],
    "--expert-placement-strategy": [_for_experts("other placements", "(?!linear$).+")],
    "--watermark-config": [_refused("watermarks")],
    "--enable-trace-replay": [_refused("replaying traces")],
    "--return-sampling-mask": [_refused("returning the sampling mask")],
    "--masked-token-ids": [_refused("it: use logit_bias")],
    "--checkpoint-prepare-on-startup": [_refused("checkpoints of a process")],
    "--enable-batch-sharded-sampling": [_refused("sharded sampling")],
    "--async-scheduling-depth": [_refused("a depth above 2", r"(?![12]$)\d+")],
    "--model-share-config": [_refused("weights from other engines")],
    "--release-weight-page-cache": [_refused("dropping the checkpoint from the page cache")],
    "--runner": [_refused("a draft model by itself", "draft")],
}


class Flag(NamedTuple):
    name: str  # in full, and with hyphens
    key: str  # as in --config.key, which sets a part of a JSON value
    values: list[str]

    def words(self) -> list[str]:
        return [self.name + self.key, *self.values]


def split_flags(words: list[str], of_vllm: Collection[str] | None) -> list[Flag]:
    """Each flag with the words that follow it."""
    flags = []
    for word in words:
        if found := _FLAG.fullmatch(word):
            name = _full_name(found["name"].replace("_", "-"), of_vllm or ())
            values = [] if found["value"] is None else [found["value"]]
            flags.append(Flag(name, found["key"] or "", values))
        elif flags:
            flags[-1].values.append(word)
    return flags


def parse_flags(words: list[str], of_vllm: Collection[str] | None) -> dict[str, str]:
    """Each flag's value by its full name, which is empty for a switch. The last of two wins."""
    parts: dict[str, list[str]] = {}
    for flag in split_flags(words, of_vllm):
        value = flag.values[0] if flag.values else ""
        if flag.key:
            parts.setdefault(flag.name, []).append(f'"{flag.key[1:]}": "{value}"')
        else:
            parts[flag.name] = [value]
    return {name: " ".join(texts) for name, texts in parts.items()}


def check_typography(words: list[str]) -> None:
    """A command that was copied from a document may have its dashes and quotes."""
    for word in words:
        if re.match("[\u2010-\u2015\u2212]", word):
            raise InputError(
                "A flag of the recipe begins with a typographic dash. Type -- instead."
            )
        if re.match("[\u2018\u2019\u201c\u201d]", word):
            raise InputError('A value of the recipe is in typographic quotes. Type " instead.')


def _full_name(name: str, of_vllm: Collection[str]) -> str:
    """vLLM takes any beginning of a flag that fits no other."""
    if name.startswith("--disable-") and name in of_vllm and _usual_negative(name) in of_vllm:
        return _usual_negative(name)
    if name in of_vllm or name in _OF_OUR_SERVE or not name.startswith("--"):
        return _SHORT.get(name, name)
    fitting = [flag for flag in of_vllm if flag.startswith(name)]
    return fitting[0] if len(fitting) == 1 else name


def judge_flag(name: str, text: str, of_vllm: Collection[str] | None) -> Finding:
    """`of_vllm` is None where no supported vLLM is installed."""
    is_known = name in RULES or name in (of_vllm or ())
    value = text if is_known and _SHOWN.search(name) and re.fullmatch(r"[\w.-]+", text) else None
    for rule in RULES.get(name, ()):
        can_tell = rule.values == ".*" or UNKNOWN not in text
        if can_tell and re.fullmatch(rule.values, text, re.DOTALL):
            return Finding(name, value, rule.verdict, rule.reason, rule.stops_start)
    if name in _OF_OUR_SERVE:
        return Finding(name, None, "keep", "it is a flag of hpu-attn serve")
    if of_vllm is None:
        return Finding(name, value, "keep", "it goes to vLLM, which could not be asked about it")
    if name in of_vllm:
        return Finding(name, value, "keep", "it is vLLM's own")
    same_sense = [flag for flag in of_vllm if _turns_off(flag) == _turns_off(name)]
    spelling = _usual_negative(name)
    if spelling not in of_vllm:
        spelling = name
    close = get_close_matches(spelling, same_sense, n=1, cutoff=0.85)
    advice = f". Did you mean {close[0]}?" if close else ""
    verdict: Verdict = "changed" if close else "drop"
    return Finding(name, None, verdict, f"the installed vLLM has no such flag{advice}", True)


def _usual_negative(flag: str) -> str:
    """vLLM 0.36 also takes --disable-x for --no-enable-x."""
    return flag.replace("--disable-", "--no-enable-")


def _turns_off(flag: str) -> bool:
    return flag.startswith("--no-") != ("disable" in flag)
