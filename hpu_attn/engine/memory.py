"""Divides a rank's memory between its largest step, its graphs and its cache."""

from collections import Counter
from dataclasses import replace
from functools import partial

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, Shape
from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import Program
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.engine.groups.base import specs_of
from hpu_attn.engine.model import Model, Ranks
from hpu_attn.engine.options import Options
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig


def divide_memory(
    model: Model,
    options: Options,
    limits: Limits,
    sampling: SamplerConfig,
    ranks: Ranks,
    utilization: float,
) -> tuple[int, int]:
    """Give the bytes for the cache, and those for the graphs. `limits.num_blocks` is not read."""
    memory = options.device.memory
    by_window = Counter[int | None]()
    for spec in specs_of(model.layers, options, limits).values():
        by_window[spec.window] += spec.block_bytes
    block_bytes = by_window.total()
    # With a table for each window, a block id may hold no more than the rarest kind of layer.
    most_blocks = memory.state().free // min(by_window.values()) + 1
    limits = replace(limits, num_blocks=ranks.agree(most_blocks))
    run_largest_steps = partial(_run_largest_steps, model, options, limits, sampling, ranks)
    least_blocks = ceil_div(limits.max_model_len, limits.block_size) + 1
    usable = memory.usable(run_largest_steps, utilization, least_blocks * block_bytes)
    graph_bytes = int(usable * options.settings.graph_reserved_mem) if options.graphs else 0
    return usable - graph_bytes - block_bytes, graph_bytes  # One block is the caches' scratch.


def largest_shapes(limits: Limits, buckets: Buckets | None) -> list[Shape]:
    """The forward passes that take the most memory, of each kind that will be served."""
    # A gather needs no more than one real block, and takes more memory than a slice.
    sequences = limits.in_rows(limits.tokens_per_decode).decode_tokens
    decode = DecodeShape(sequences, 0, limits.decode_blocks(sequences), limits.tokens_per_decode)
    if not buckets:
        chunk = limits.longest_chunk
        rows = min(limits.max_num_batched_tokens // chunk, limits.max_num_seqs)
        return [PrefillShape(rows, chunk, limits.longest_sequence - chunk), decode]

    # Among equals the last is taken, which is the dearest.
    prompt = list(reversed(buckets.prompt_parts))
    prefills = [shape for shape in prompt if isinstance(shape, PrefillShape)]
    as_decodes = [shape for shape in prompt if isinstance(shape, DecodeShape)]
    sharing = [shape for shape in (*reversed(buckets.decode), *as_decodes) if shape.shared]
    largest: list[Shape] = []
    if prefills:
        largest.append(max(prefills, key=lambda shape: shape.tokens))
        largest.append(max(prefills, key=lambda shape: (shape.context, shape.tokens)))
    if as_decodes:
        largest.append(max(as_decodes, key=lambda shape: shape.gathered * shape.queries))
    if sharing:
        largest.append(max(sharing, key=lambda shape: shape.shared * shape.tokens))
    return [*dict.fromkeys(largest), decode]


def _run_largest_steps(
    model: Model, options: Options, limits: Limits, sampling: SamplerConfig, ranks: Ranks
) -> None:
    device = options.device
    runner = Runner(model, options, limits, sampling, ranks=ranks, allocated_blocks=1)
    graphs = [runner.passes.graph([shape]) for shape in largest_shapes(limits, runner.buckets)]
    for graph in graphs + runner.head.largest_graphs():
        inputs = StaticInputs(graph.idle_inputs(), device.torch_device)
        program = partial(graph.program, inputs.tensors)
        # What a prompt's graph keeps comes out of the graphs' budget, and not out of this peak.
        captures = options.graphs and not (graph.is_prompt and device.graphs.keeps_activations)
        if device.graphs.holds_memory or not captures:  # as in serving
            program()
            device.runtime.synchronize()
        if captures:
            _run_captured(device, program)


def _run_captured(device: Device, program: Program) -> None:
    """The graph ends with this call, once it has run."""
    replay = device.graphs.capture(program)
    replay()
    device.runtime.synchronize()
