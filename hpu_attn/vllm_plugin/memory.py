"""Divides a worker's memory between its largest step, its graphs and its cache."""

from functools import partial
from typing import Any

from vllm.config import VllmConfig

from hpu_attn.graphs.static_inputs import StaticInputs
from hpu_attn.planning.batch import ceil_div
from hpu_attn.planning.buckets.design import design_buckets
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.decode import DecodeShape
from hpu_attn.planning.prefill import PrefillShape
from hpu_attn.planning.step_time import Shape
from hpu_attn.vllm_plugin.caches import Caches, cache_specs
from hpu_attn.vllm_plugin.forward import Forward
from hpu_attn.vllm_plugin.options import Options, limits_of
from hpu_attn.vllm_plugin.parallel import largest_across_ranks


def divide_memory(model: Any, config: VllmConfig, options: Options) -> tuple[int, int]:
    """The bytes for the cache, and those for the graphs."""
    device, cache = options.device, config.cache_config
    block_bytes = sum(spec.page_size_bytes for spec in cache_specs(config, options).values())
    one_sequence = ceil_div(config.model_config.max_model_len, cache.block_size) + 1
    most_blocks = largest_across_ranks(device.memory.state().free // block_bytes + 1)
    usable = device.memory.usable(
        partial(_run_largest_steps, model, config, options, most_blocks),
        cache.gpu_memory_utilization,
        one_sequence * block_bytes,
    )
    graph_bytes = int(usable * options.settings.graph_reserved_mem) if options.graphs else 0
    return usable - graph_bytes - block_bytes, graph_bytes  # One block is the caches' scratch.


def largest_shapes(limits: Limits, options: Options) -> list[Shape]:
    """The forward passes that take the most memory, of each kind that will be served."""
    tokens = limits.decode_tokens
    # A gather needs no more than one real block, and takes more memory than a slice.
    decode = DecodeShape(tokens, 0, limits.decode_blocks(tokens))
    if not options.bucketing:
        chunk = limits.longest_chunk
        rows = min(limits.max_num_batched_tokens // chunk, limits.max_num_seqs)
        return [PrefillShape(rows, chunk, limits.longest_sequence - chunk), decode]
    prompt = design_buckets(limits, options.settings, options.profile).prompt

    def keys(shape: Shape) -> int:
        if isinstance(shape, DecodeShape):
            return shape.gathered * limits.block_size * shape.queries
        return shape.context

    largest = (max(prompt, key=lambda shape: shape.tokens), max(prompt, key=keys), prompt[-1])
    return [*dict.fromkeys(largest), decode]


def _run_largest_steps(model: Any, config: VllmConfig, options: Options, most_blocks: int) -> None:
    device, limits = options.device, limits_of(config, most_blocks)
    Caches(config, options, num_blocks=1)
    forward, tokens = Forward(model, config, options), limits.decode_tokens
    for graph in map(forward.graph, largest_shapes(limits, options)):
        inputs = StaticInputs(graph.idle_inputs(), device.torch_device)
        program = partial(graph.program, inputs.tensors)
        (device.graphs.capture(program) if options.graphs else program)()
        device.runtime.synchronize()
    if forward.is_last_stage:
        # Top-p holds the float32 logits, their sorted copy and its int64 order at once.
        logits = model.compute_logits(forward.results["hidden_states"][:tokens]).float()
        ordered = logits.sort()
        device.runtime.synchronize()
        del ordered  # Not before: lazy mode skips a result that nobody holds.
