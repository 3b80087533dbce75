"""Has vLLM configure and build the hybrid families as we serve them."""

from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions.wrapping import replace

_QWEN3_5 = "hpu_attn.vllm_plugin.layers.qwen3_5:Qwen3_5"
# Each has room for its states, running or not. For Qwen3.5-27B, vLLM's 256 would take 37 GiB.
_DEFAULT_SEQUENCES = 32
# The fields of EngineArgs that say how state is kept, and the values that we serve. A field that
# is unset, or that this release of vLLM lacks, asks for nothing.
_SERVED_VALUES = {
    "mamba_cache_mode": ["none", "align"],
    "mamba_cache_dtype": ["auto"],
    "mamba_ssm_cache_dtype": ["auto", "float32"],
    "mamba_block_size": [],
    "enable_mamba_cache_stochastic_rounding": [],
    "enable_mamba_fine_grained_prefix_cache": [],
    "enable_mamba_shared_prefix_checkpoint": [],
    "prefix_match_unit": [],
    "use_replayssm": [],
    "disable_hybrid_kv_cache_manager": [],
}


def register_qwen3_5(registry: Any) -> None:
    for architecture in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):
        registry.register_model(architecture, _QWEN3_5)


def settle_arguments(arguments: Any) -> None:
    """Check a hybrid's EngineArgs, and set the defaults that differ from vLLM's."""
    for name, served in _SERVED_VALUES.items():
        value = getattr(arguments, name, None)
        if value and value not in served:
            flag = f"--{name.replace('_', '-')}"
            given = flag if value is True else f"{flag} {value}"
            raise InputError(
                f"hpu_attn does not support {given} with a hybrid model. Leave it out."
            )
    if arguments.max_num_seqs is None:
        most_tokens = arguments.max_num_batched_tokens or _DEFAULT_SEQUENCES
        arguments.max_num_seqs = min(_DEFAULT_SEQUENCES, most_tokens)
    if arguments.enable_prefix_caching is False:
        return
    if arguments.enable_chunked_prefill is False:
        raise InputError(
            "hpu_attn does not support --no-enable-chunked-prefill with a hybrid model's prefix "
            "caching, which ends chunks at blocks. Leave it out, or add --no-enable-prefix-caching."
        )
    replace(arguments, "enable_prefix_caching", True)
    replace(arguments, "mamba_cache_mode", "align")
