"""Divides a rank's memory between its largest step, its graphs and its cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape, Workload
from hpu_attn.device.base import Device
from hpu_attn.device.graph_backend import Program
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.device.graphs.parts import PartProgram, at_cuts
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.engine.drafting.models import Drafter, layers_with_drafter
from hpu_attn.engine.forward import Forward
from hpu_attn.engine.groups.base import PartShape, specs_of
from hpu_attn.engine.groups.paged import attention_layers
from hpu_attn.engine.groups.recurrent import recurrent_layers
from hpu_attn.engine.model import Model, Ranks
from hpu_attn.engine.options import Options
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig
from hpu_attn.engine.towers.encoder import ImageEncoder
from hpu_attn.ops.recurrent.planning import ScanShape, StateDecodeShape, StateDraftsShape


def divide_memory(
    model: Model,
    options: Options,
    limits: Limits,
    sampling: SamplerConfig,
    ranks: Ranks,
    utilization: float,
    drafter: Drafter | None = None,
) -> tuple[int, int]:
    """Give the bytes for the cache, and those for the graphs. `limits.num_blocks` is not read.

    The states of running requests are in neither. The largest step may be the vision tower's, and
    includes the encoder cache.
    """
    memory = options.device.memory
    by_window = Counter[int | None]()
    layers = attention_layers(layers_with_drafter(model, drafter))
    for spec in specs_of(layers, options, limits).values():
        by_window[spec.window] += spec.block_bytes
    block_bytes = by_window.total()
    least_blocks = ceil_div(limits.max_model_len, limits.block_size) + 1
    most_blocks = least_blocks
    if by_window:
        # With a table for each window, a block id may hold no more than the rarest kind of layer.
        most_blocks = memory.state().free // min(by_window.values()) + 1
    limits = replace(limits, num_blocks=ranks.agree(most_blocks))
    run_largest_steps = partial(
        _run_largest_steps, model, drafter, options, limits, sampling, ranks
    )
    state_bytes = running_state_bytes(model, limits)
    least_bytes = least_blocks * block_bytes + state_bytes
    # The trial has the states of one request, and those for padding.
    trial_state_bytes = running_state_bytes(model, replace(limits, max_num_seqs=1))
    usable = memory.usable(run_largest_steps, utilization, least_bytes, trial_state_bytes)
    graph_bytes = int(usable * options.settings.graph_reserved_mem) if options.graphs else 0
    if options.device.graphs.lends_memory:  # The states may have half of their share.
        graph_bytes -= min(state_bytes, graph_bytes // 2)
    # One block is the caches' scratch.
    return usable - graph_bytes - state_bytes - block_bytes, graph_bytes


def running_state_bytes(model: Model, limits: Limits) -> int:
    """What the recurrent layers keep for running requests, with one more state for padding."""
    specs = [layer.state_spec for layer in recurrent_layers(model.layers).values()]
    of_request = sum(spec.running_bytes(limits.tokens_per_decode) for spec in specs)
    return (limits.max_num_seqs + 1) * of_request


class LargeStep(NamedTuple):
    shape: PassShape
    cut_parts: Sequence[Shape] = ()


def largest_steps(limits: Limits, buckets: Buckets | None) -> list[LargeStep]:
    """The steps that take the most memory, of each kind that will be served."""
    if limits.workload is Workload.ENCODING:  # Its last bucket has the most tokens and pairs.
        return [LargeStep(shape) for shape in (buckets or Buckets()).mixed[-1:]]
    sequences = limits.in_rows(limits.tokens_per_decode).decode_tokens
    decode = DecodeShape(sequences, 0, limits.decode_blocks(sequences), limits.tokens_per_decode)
    if not buckets:
        chunk = limits.longest_chunk
        rows = min(limits.max_num_batched_tokens // chunk, limits.max_num_seqs)
        prefill = PrefillShape(rows, chunk, limits.longest_sequence - chunk)
        return [LargeStep(PassShape.of(prefill)), LargeStep(PassShape.of(decode))]

    def gathered(shape: Shape) -> Shape:
        """A gather needs no more than one real block, and takes more memory than a slice."""
        if isinstance(shape, PrefillShape) or not shape.sliced:
            return shape
        return limits.cut_decode(replace(shape, sliced=0, gathered=shape.entries))

    # The masks of all parts last through a pass, so the largest of each kind run in one step.
    cut = LargeStep(buckets.cut[-1], _largest_parts([gathered(shape) for shape in buckets.parts]))
    whole = [PassShape.of(decode)] if buckets.decode else []
    if sharing := [shape for shape in reversed(buckets.decode) if shape.shared]:
        whole.append(PassShape.of(gathered(max(sharing, key=_shared_pairs))))
    if buckets.mixed:
        dearest = buckets.mixed[-1]
        whole.append(PassShape(dearest.tokens, tuple(map(gathered, dearest.parts))))
    return [cut, *map(LargeStep, dict.fromkeys(whole))]


def _largest_parts(shapes: Sequence[Shape]) -> list[Shape]:
    """Among equals the last is taken, which is the dearest."""
    prefills = [shape for shape in reversed(shapes) if isinstance(shape, PrefillShape)]
    decodes = [shape for shape in reversed(shapes) if isinstance(shape, DecodeShape)]
    largest: list[Shape] = []
    if decodes:
        largest.append(max(decodes, key=lambda shape: shape.entries * shape.queries))
    if sharing := [shape for shape in decodes if shape.shared]:
        largest.append(max(sharing, key=_shared_pairs))
    if prefills:
        largest.append(max(prefills, key=lambda shape: shape.tokens))
        largest.append(max(prefills, key=lambda shape: (shape.context, shape.tokens)))
    return list(dict.fromkeys(largest))


def _largest_state_parts(shapes: Sequence[PartShape]) -> list[PartShape]:
    decodes = [shape for shape in shapes if isinstance(shape, StateDecodeShape)]
    with_drafts = [shape for shape in shapes if isinstance(shape, StateDraftsShape)]
    scans = [shape for shape in shapes if isinstance(shape, ScanShape)]
    if not scans:
        return []
    return [max(decodes), *sorted(with_drafts)[-1:], max(scans)]


def _shared_pairs(shape: DecodeShape) -> int:
    return shape.shared * shape.tokens


def _run_largest_steps(
    model: Model,
    drafter: Drafter | None,
    options: Options,
    limits: Limits,
    sampling: SamplerConfig,
    ranks: Ranks,
) -> None:
    runner = Runner(
        model, options, limits, sampling, ranks=ranks, drafter=drafter, allocated_blocks=1
    )
    held: list[StaticInputs] = []  # until the last step has run
    if runner.images and runner.images.encoder:
        run_largest_image(runner.images.encoder, options, held)
    for step in largest_steps(limits, runner.buckets):
        if not attention_layers(model.layers):
            step = step._replace(cut_parts=())
        _run_step(runner.passes, step, options)
    if passes := runner.drafter_passes:
        for step in largest_steps(passes.limits, passes.buckets):
            _run_step(passes.forward, step, options)
    settling = [graph for group in runner.caches.groups for graph in group.graphs()[:1]]
    for graph in runner.head.largest_graphs() + settling:
        _run_as_in_serving(graph, [], options)


def _run_step(passes: Forward, step: LargeStep, options: Options) -> None:
    shapes: list[PartShape] = list(step.cut_parts)
    if step.shape.is_cut:
        shapes += _largest_state_parts(passes.part_shapes())
    parts = [passes.part_graph(shape) for shape in shapes]
    _run_as_in_serving(passes.graph(step.shape), parts, options)


def run_largest_image(encoder: ImageEncoder, options: Options, held: list[StaticInputs]) -> None:
    """Run the tower beside the inputs of all its buckets, which `held` then keeps.

    Those are pixels, and take hundreds of megabytes. In serving they stay on the device too.
    """
    where = options.device.torch_device
    graphs = encoder.graphs()
    held += [StaticInputs(graph.idle_inputs(), where) for graph in graphs[:-1]]
    _run_as_in_serving(encoder.largest_graph(), [], options)  # It makes its own.
    held += [StaticInputs(graph.idle_inputs(), where) for graph in graphs[-1:]]


def _run_as_in_serving(graph: Graph, parts: Sequence[Graph], options: Options) -> None:
    backend = options.device.graphs
    # What a prompt's graph keeps comes out of the graphs' budget, and not out of this peak.
    captures = options.graphs and not (graph.is_prompt and backend.keeps_activations)
    if backend.holds_memory or not captures:
        _run_once(graph, parts, options.device, captures=False)
    if captures:
        _run_once(graph, parts, options.device, captures=True)


def _run_once(graph: Graph, parts: Sequence[Graph], device: Device, captures: bool) -> None:
    """Any graphs end with this call, once they have run."""

    def program_of(graph: Graph) -> Program:
        inputs = StaticInputs(graph.idle_inputs(), device.torch_device)
        program = graph.program_on(inputs.tensors, device)
        return graph.capture(program, device) if captures else program

    program = program_of(graph)
    part_programs = [cast(PartProgram, program_of(part)) for part in parts]
    with at_cuts(part.by_cut() for part in part_programs):
        program()
        device.runtime.synchronize()
