"""Variables that a user may have set and that change nothing here, and what we say of them."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

# Those of vllm-gaudi (091bbadd) and vllm-hpu-extension (7717587d), by the reason. The first
# have another flag in their place. scripts/check_peer_flags.py holds the lists against a checkout.
_REPLACED = {
    (
        "use --quantization fp8, which converts the weights as they are loaded and needs no "
        "calibration. For an FP8 cache, use --kv-cache-dtype fp8"
    ): "QUANT_CONFIG",
    "use VLLM_BUCKETING_STRATEGY=lin": "VLLM_LINEAR_BUCKETING",
    "use HPU_ATTN_PROMPT_GRAPHS to limit the number of buckets": """
        VLLM_PROMPT_BS_BUCKET_LIMIT VLLM_PROMPT_SEQ_BUCKET_LIMIT""",
    "use HPU_ATTN_DECODE_GRAPHS to limit the number of buckets": """
        VLLM_DECODE_BS_BUCKET_LIMIT VLLM_DECODE_BLOCK_BUCKET_LIMIT""",
    "use VLLM_CONTIGUOUS_PA": "VLLM_USE_HPU_CONTIGUOUS_CACHE_FETCH",
    "use --enable-prefix-caching or --no-enable-prefix-caching": "VLLM_PREFIX_CACHING",
    "for a trace, use vLLM's --profiler-config": """
        VLLM_PROFILER_ENABLED VLLM_TORCH_PROFILER_DIR VLLM_PT_PROFILE VLLM_PROFILE_PROMPT
        VLLM_PROFILE_DECODE VLLM_PROFILE_STEPS""",
    "use VLLM_LOGGING_LEVEL": "VLLM_DEBUG",
    "to run without a card, use HPU_ATTN_DEVICE=cpu": "VLLM_USE_FAKE_HPU",
    "use HPU_ATTN_PROFILE": "VLLM_HW",
    "use PT_HPU_LAZY_MODE": "VLLM_BRIDGE_MODE",
}
_DROPPED = {
    "an FP8 cache has the checkpoint's scales, or else measures its own at start-up": """
        VLLM_DYNAMIC_KV_QUANT VLLM_PER_TOKEN_KV_SCALING_SUPPORT""",
    "FP8 weights are always fitted to the profile's range": """
        VLLM_HPU_CONVERT_TO_FP8UZ VLLM_SCALE_ADJUSTMENT""",
    "FP8 scales are always tensors, with the checkpoint's values": """
        VLLM_DISABLE_MARK_SCALES_AS_CONST HPU_ALIGNED_SCALE""",
    "prompts get the memory that the graphs of decodes leave": "VLLM_GRAPH_PROMPT_RATIO",
    "each kind of graph is warmed largest first": """
        VLLM_GRAPH_PROMPT_STRATEGY VLLM_GRAPH_DECODE_STRATEGY""",
    "prompts share a forward pass wherever that is cheaper": "VLLM_MERGED_PREFILL",
    "FusedSDPA is used wherever its features suffice": """
        VLLM_PROMPT_USE_FUSEDSDPA VLLM_PROMPT_USE_FLEX_ATTENTION VLLM_PROMPT_ATTN_IMPL
        VLLM_NAIVE_IMPL""",
    "the bucket decides how a long context is cut": """
        VLLM_HPU_FSDPA_SLICE_ENABLED VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD
        VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE VLLM_HPU_FSDPA_SLICE_WITH_GRAPH_BREAKS
        VLLM_FUSEDSDPA_SLIDE_THLD""",
    "block moves always run in graphs when the model does": "VLLM_DEFRAG_WITH_GRAPHS",
    "the softmax is our own": """
        VLLM_FUSED_BLOCK_SOFTMAX VLLM_FUSED_BLOCK_SOFTMAX_ADJUSTMENT VLLM_SOFTMAX_CONST_NORM
        VLLM_SOFTMAX_CONST_NORM_VALUE""",
    "ALiBi is always in float32": "VLLM_ALIBI_USE_FLOAT32_BIASES",
    "compiled shapes are always static": "VLLM_T_COMPILE_DYNAMIC_SHAPES",
    "a graph break is always an error": "VLLM_T_COMPILE_FULLGRAPH",
    "this flag does not change how a model is divided": "VLLM_CONFIG_HIDDEN_LAYERS",
    "tokens are always passed as one flat list": "VLLM_FLATTEN_INPUT",
    "positions are always looked up in the rotary table": "VLLM_COS_SIN_RECOMPUTE",
    "a product and its all-reduce are not cut by this flag": """
        VLLM_ROW_PARALLEL_CHUNKS VLLM_ROW_PARALLEL_CHUNK_THRESHOLD""",
    "a Gaudi always waits for each weight's copy": "VLLM_WEIGHT_LOAD_FORCE_SYNC",
    "there is one attention backend": "VLLM_UNIFIED_ATTN",
    "there is one engine, vLLM's V1": "VLLM_USE_V1 VLLM_ENGINE_VERSION",
    "tokens are sampled in the step that computes them": "VLLM_DELAYED_SAMPLING",
    "top-k always keeps the tokens that tie with the last": "VLLM_HANDLE_TOPK_DUPLICATES",
    "compilations after warm-up are always counted and logged": """
        VLLM_HPU_LOG_STEP_GRAPH_COMPILATION VLLM_HPU_LOG_STEP_GRAPH_COMPILATION_ALL""",
    "hpu-attn doctor looks for operators that fall back to the CPU": """
        VLLM_HPU_LOG_STEP_CPU_FALLBACKS VLLM_HPU_LOG_STEP_CPU_FALLBACKS_ALL""",
    "no flag has to be unlocked": "VLLM_DEVELOPER_MODE VLLM_ENABLE_EXPERIMENTAL_FLAGS",
    "the model and the releases are always detected": """
        VLLM_BUILD VLLM_MODEL_TYPE VLLM_VLLM_GAUDI_COMMIT""",
    "a server runs one model": "VLLM_HPU_MULTI_MODEL_CONFIG",
    "the only KV connector is --kv-pool": """
        VLLM_KV_CONNECTOR VLLM_KV_TRANSFER_CONFIG VLLM_HPU_HETERO_KV_LAYOUT VLLM_HPU_NIXL_JOINT_KV
        VLLM_HPU_NIXL_STAGING_SLOTS VLLM_NIXL_DEVICE_TO_DEVICE VLLM_NIXL_ABORT_REQUEST_TIMEOUT""",
    "MXFP4 stays packed, unless --quantization fp8 converts it": "HPU_MXFP4_NATIVE",
    "experts run on the runtime's operator, with its defaults": """
        VLLM_MOE_CHUNK VLLM_MOE_TOKEN_BOUNDARY VLLM_USE_DISPATCH_FN HPU_FUSED_MOE
        MAX_EXPERTS_PER_SLICE VLLM_MINIMAX_M3_MOE_TOKEN_TILE VLLM_MINIMAX_M3_MOE_DECODE_GATHER
        VLLM_MINIMAX_M3_MOE_GATHER_MAX_TOKENS""",
    "vision towers have buckets of their own, and the precision of attention": """
        VLLM_MULTIMODAL_BUCKETS VLLM_MULTIMODAL_RESOLUTIONS VLLM_FP32_SOFTMAX_VISION
        VLLM_MM_WARMUP_OUTSIDE_COMPILE_ONLY""",
    "recurrent layers run on programs of our own, with float32 state": """
        VLLM_COMPACT_GDN VLLM_GDN_COMPUTE_FP32 VLLM_GDN_EXACT_SOLVE VLLM_GDN_LEGACY_PHASE_B
        VLLM_MAMBA_USE_PYTORCH VLLM_MAMBA_USE_SELECTIVE_STATE_UPDATE_REF_PT VLLM_USE_HYBRID_CACHE
        VLLM_USE_NAIVE_MAMBA_CACHE_SHARING""",
}
# vLLM's own switches, which ask for nothing while they are off.
IDLE_SWITCHES = {
    "VLLM_BATCH_INVARIANT": "a request's logits may be rounded differently in another batch",
    "VLLM_COMPUTE_NANS_IN_LOGITS": "NaNs are not counted, so vllm:corrupted_requests stays at 0",
}
IDLE_FLAGS = IDLE_SWITCHES | {
    name: reason for reason, names in (_REPLACED | _DROPPED).items() for name in names.split()
}
REPLACED_FLAGS = " ".join(_REPLACED.values()).split()
# What the hosts' own `flat_pa` reads, and ours does not: all that the drop-in makes idle.
OF_FLAT_PA = [x for x in _DROPPED["the softmax is our own"].split() if "ADJUSTMENT" not in x]

_PREFIX = re.compile(r"^(VLLM_?|HPU_?AT+N_?|HPU_)+")


def idle_notices(names: Collection[str]) -> list[str]:
    return [
        f"{name} has no effect in hpu_attn: {reason}."
        for name, reason in IDLE_FLAGS.items()
        if name in names
    ]


def spelling_notices(names: Iterable[str], flags: Collection[str]) -> list[str]:
    """One line for each name that is close to one of `flags`, under any prefix and letter case."""
    by_stem = {_PREFIX.sub("", flag): flag for flag in flags}
    notices = []
    for name in sorted(set(names) - {*flags, *IDLE_FLAGS}):
        stem, has_prefix = _PREFIX.subn("", name.upper())
        if has_prefix and (close := get_close_matches(stem, by_stem, n=1, cutoff=0.8)):
            notices.append(f"{name} is not a flag of hpu_attn. Did you mean {by_stem[close[0]]}?")
    return notices
