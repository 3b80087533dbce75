"""Names what an engine serves, so that its compiled recipes are kept apart from all others."""

import hashlib
import json
import os
from dataclasses import asdict
from importlib.metadata import distributions

from vllm.config import VllmConfig

from hpu_attn.attention.buckets.file import read_bucket_file
from hpu_attn.engine.options import Options
from hpu_attn.vllm_plugin.translation.config import limits_of
from hpu_attn.vllm_plugin.versions.options import memory_utilization

_PACKAGES = ("hpu-attn", "vllm", "torch", "habana-torch-plugin")
# These change no graph. So a server that skips warm-up finds the recipes of one that did not.
_IDLE_SETTINGS = ("given", "device", "skip_warmup", "full_warmup", "record_steps")


def served_digest(config: VllmConfig, options: Options) -> str:
    """The same at every start with the same software, model, mode, ranks and buckets."""
    model = config.model_config
    cache = config.cache_config
    ranks = config.parallel_config
    lora = config.lora_config
    settings = asdict(options.settings)
    bucket_file = options.settings.bucket_file
    facts = {
        "software": [[found.version for found in distributions(name=x)] for x in _PACKAGES],
        "mode": [os.environ.get("PT_HPU_LAZY_MODE"), options.graphs],
        "model": [model.model, model.revision, repr(model.hf_config.to_dict()), model.model_impl],
        "head": [model.convert_type, repr(model.pooler_config)],
        "numbers": [model.dtype, model.quantization, options.cache_dtype],
        "ranks": [
            ranks.tensor_parallel_size,
            ranks.pipeline_parallel_size,
            ranks.enable_expert_parallel,
        ],
        "limits": limits_of(config, cache.num_gpu_blocks_override or 1),
        "memory": [memory_utilization(config), cache.kv_cache_memory_bytes],
        "lora": lora and [lora.max_loras, lora.max_lora_rank],
        "profile": options.profile,
        "settings": {name: x for name, x in settings.items() if name not in _IDLE_SETTINGS},
        "buckets": bucket_file and read_bucket_file(bucket_file),
    }
    text = json.dumps(facts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
