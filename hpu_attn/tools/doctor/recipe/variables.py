"""What becomes of each environment variable of a recipe.

A value is shown only where the variable is known to hold no secret.
"""

import re
from collections.abc import Collection

from hpu_attn.config.errors import InputError
from hpu_attn.config.idle_flags import IDLE_FLAGS, REPLACED_FLAGS
from hpu_attn.config.settings import (
    BUCKET_AXES,
    FALSE_WORDS,
    OLDER_RANGE_FLAGS,
    RANGE_PARTS,
    Settings,
)
from hpu_attn.tools.doctor.facts import shown_value
from hpu_attn.tools.doctor.recipe.contents import UNKNOWN, Finding, Verdict

BUCKET_FLAGS = (
    *(f"VLLM_{axis}_BUCKET_{part}" for axis in BUCKET_AXES for part in RANGE_PARTS),
    *OLDER_RANGE_FLAGS,
    *("VLLM_BUCKETING_STRATEGY", "VLLM_EXPONENTIAL_BUCKETING", "VLLM_BUCKETING_FROM_FILE"),
)
# vllm-gaudi's container turns these into flags of `vllm serve`.
OF_THE_CONTAINER = {
    "MODEL": "--model",
    "DTYPE": "--dtype",
    "BLOCK_SIZE": "--block-size",
    "TENSOR_PARALLEL_SIZE": "--tensor-parallel-size",
    "MAX_MODEL_LEN": "--max-model-len",
    "MAX_NUM_SEQS": "--max-num-seqs",
    "MAX_NUM_BATCHED_TOKENS": "--max-num-batched-tokens",
    "GPU_MEM_UTILIZATION": "--gpu-memory-utilization",
    "ASYNC_SCHEDULING": "--async-scheduling or --no-async-scheduling",
    "ENABLE_PREFIX_CACHING": "--enable-prefix-caching or --no-enable-prefix-caching",
    "EXTRA_ARGS": "the flags that it holds",
}

_OF_THE_RUNTIME = re.compile(
    r"PT_(HPU|HPUGRAPH|ENABLE|RECIPE|DEVMEM)|(HABANA|HCCL|HCL|HLS)_|(EXPERIMENTAL_WEIGHT_SHARING"
    r"|ENABLE_(CONSOLE|EXPERIMENTAL_FLAGS|SKIP_REMOVAL_OF_GRAPH_INPUT_IDENTITY_NODES))$"
)
_NO_NIXL = "the only KV connector is --kv-pool"
_OWN_ROUTING = "experts are routed by our own operators"
_NO_WINDOW = "it is for FusedSDPA's own sliding window, and ours is a mask"
_CONTAINER_FILES = "it is for vllm-gaudi's container; give the flags to hpu-attn serve"
# The verdicts that do not follow from whose variable it is.
_VERDICTS: dict[str, tuple[Verdict, str]] = {
    **dict.fromkeys(
        BUCKET_FLAGS, ("changed", "it puts a grid in place of our buckets; see the graphs")
    ),
    "VLLM_BUCKETING_FROM_FILE": (
        "changed",
        "each decode size is warmed for every path that may run, and a missing largest is added",
    ),
    "VLLM_CONTIGUOUS_PA": (
        "changed",
        "it forces a path, and leaves prefix caching on. Without it each step takes the cheaper",
    ),
    "VLLM_DEFRAG_THRESHOLD": (
        "changed",
        "it only caps the holes that are left for new blocks to fill",
    ),
    "VLLM_PLUGINS": ("changed", "it has to name hpu_attn, and none of vllm-gaudi's plugins"),
    "PT_HPU_RECIPE_CACHE_CONFIG": (
        "changed",
        "the cache is on without it, and each of several ranks has its own folder within it",
    ),
    "PT_COMPILE_ONLY_MODE": ("drop", "warm-up sets it by itself, and under it nothing is computed"),
    "PT_HPU_SDPA_QKV_SLICE_MODE_FWD": ("drop", _NO_WINDOW),
    "PT_HPU_SDPA_BC_FACTOR": ("drop", _NO_WINDOW),
    "RUNTIME_SCALE_PATCHING": (
        "keep",
        "Habana's runtime reads it. vllm-gaudi turns it on by itself, and we do not",
    ),
    "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": ("keep", "under torch.compile it is on by default"),
    "VLLM_NIXL_SIDE_CHANNEL_HOST": ("drop", _NO_NIXL),
    "VLLM_NIXL_SIDE_CHANNEL_PORT": ("drop", _NO_NIXL),
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": ("drop", _OWN_ROUTING),
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": ("drop", _OWN_ROUTING),
    "VLLM_DISABLE_NCCL_FOR_DP_SYNCHRONIZATION": ("drop", "our replicas exchange nothing"),
    "VLLM_RPC_TIMEOUT": ("drop", "vLLM no longer reads it"),
    "VLLM_SERVER_CONFIG_FILE": ("drop", _CONTAINER_FILES),
    "VLLM_SERVER_CONFIG_NAME": ("drop", _CONTAINER_FILES),
}


def is_known(name: str) -> bool:
    """Whether this variable has a verdict of its own, or is Habana's."""
    tables = (_VERDICTS, IDLE_FLAGS, Settings.flags(), OF_THE_CONTAINER)
    return any(name in table for table in tables) or bool(_OF_THE_RUNTIME.match(name))


def judge_variable(
    name: str, text: str, of_vllm: Collection[str] | None, may_be_lazy: bool
) -> Finding | None:
    """None for a variable of some other program. `of_vllm` is None where vLLM is not installed."""
    if name in IDLE_FLAGS:
        value = text if re.fullmatch(r"[\d.,]{1,16}|(?i:true|false)", text) else None
        return Finding(
            name, value, "changed" if name in REPLACED_FLAGS else "drop", IDLE_FLAGS[name]
        )
    is_ours = name in Settings.flags() or name in BUCKET_FLAGS
    value = None
    if UNKNOWN not in text and (is_ours or name.startswith("PT_")):
        value = shown_value(name, text)
        if fault := _fault(name, text):
            return Finding(name, value, "changed", fault, stops_start=True)
    if name.startswith("PT_HPUGRAPH_") and not may_be_lazy:
        return Finding(name, value, "drop", "it is for HPU graphs, which need PT_HPU_LAZY_MODE=1")
    if verdict := _for_this_value(name, text.strip().lower()) or _VERDICTS.get(name):
        return Finding(name, value, *verdict)
    if is_ours:
        same = "it means the same here" if name.startswith("VLLM_") else "it is a flag of hpu_attn"
        return Finding(name, value, "keep", same)
    if _OF_THE_RUNTIME.match(name):
        return Finding(name, value, "keep", "Habana's runtime reads it")
    if name in (of_vllm or ()):
        return Finding(name, None, "keep", "it is vLLM's own")
    if misspelt := Settings().notices({name: "1"}):
        return Finding(name, None, "changed", misspelt[0].replace(name, "it", 1))
    if not name.startswith("VLLM_"):
        return None
    if of_vllm is None:
        return Finding(name, None, "keep", "it may be vLLM's own, but vLLM is not installed")
    return Finding(name, None, "drop", "neither hpu_attn nor the installed vLLM reads it")


def _fault(name: str, text: str) -> str | None:
    if name == "PT_HPU_LAZY_MODE" and text not in ("0", "1"):
        return "use 0 for torch.compile or 1 for HPU graphs"
    try:
        Settings.from_env({name: text})
    except InputError as error:
        return str(error).replace(f"{name}=", "", 1).rstrip(".")
    return None


def _for_this_value(name: str, text: str) -> tuple[Verdict, str] | None:
    if name == "PT_HPU_WEIGHT_SHARING" and text not in (*FALSE_WORDS, UNKNOWN):
        return "drop", "it replaces the classes of parameters that vLLM loads through"
    if name == "PT_HPUGRAPH_DISABLE_TENSOR_CACHE" and text == "1":
        return "drop", "our graphs are made with the tensor cache off anyway"
    if name == "PT_HPUGRAPH_DISABLE_TENSOR_CACHE":
        return "changed", "any value but 1 turns the tensor cache on, so that fewer graphs fit"
    if name == "VLLM_WORKER_MULTIPROC_METHOD" and text == "fork":
        return "drop", "on a Gaudi a forked worker can hang at exit"
    if name == "VLLM_ENABLE_BUCKETING" and text in FALSE_WORDS:
        return "changed", "without buckets there are no graphs either"
    return None
