"""Divides a worker's memory between its largest step, its graphs and its cache."""

from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig

from hpu_attn.planning.batch import ceil_div
from hpu_attn.planning.shapes import Shape
from hpu_attn.vllm_plugin.caches import Caches, cache_specs
from hpu_attn.vllm_plugin.forward import Forward
from hpu_attn.vllm_plugin.options import Options, limits_of
from hpu_attn.vllm_plugin.parallel import largest_across_ranks


def divide_memory(model: Any, config: VllmConfig, options: Options) -> tuple[int, int]:
    """The bytes for the cache, and those for the graphs."""
    device, cache = options.device, config.cache_config
    block_bytes = sum(spec.page_size_bytes for spec in cache_specs(config, options).values())
    one_sequence = ceil_div(config.model_config.max_model_len, cache.block_size) + 1
    most_blocks = largest_across_ranks(device.memory().free // block_bytes + 1)
    usable = device.usable_memory(
        partial(_run_largest_steps, model, config, options, most_blocks),
        cache.gpu_memory_utilization,
        one_sequence * block_bytes,
    )
    graph_bytes = int(usable * options.settings.graph_reserved_mem) if options.graphs else 0
    return usable - graph_bytes - block_bytes, graph_bytes  # One block is the caches' scratch.


def _run_largest_steps(model: Any, config: VllmConfig, options: Options, most_blocks: int) -> None:
    """A gather needs no more than one real block, and takes more memory than a slice."""
    device = options.device
    Caches(config, options, num_blocks=1)
    limits = limits_of(config, most_blocks)
    forward, tokens = Forward(model, config, options), limits.decode_tokens
    for shape in (
        Shape(True, limits.prompt_tokens, 0, limits.prompt_blocks),
        Shape(False, tokens, 0, limits.decode_blocks(tokens)),
    ):
        job = forward.job(shape)
        program = partial(job.program, torch.tensor(job.idle_inputs(), device=device.torch_device))
        (device.capture(program) if options.graphs else program)()
        device.synchronize()
    if forward.is_last_stage:
        # Top-p holds the float32 logits, their sorted copy and its int64 order at once.
        logits = model.compute_logits(forward.results["hidden_states"][:tokens]).float()
        ordered = logits.sort()
        device.synchronize()
        del ordered  # Not before: lazy mode skips a result that nobody holds.
