"""One step: update the requests, remap the blocks, plan, run the model, and sample."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.fitting.recording import Recorder
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.groups import groups_of
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.planning.advancing import one_token_later
from hpu_attn.attention.planning.batch import Batch, Ints
from hpu_attn.attention.planning.planner import Buckets, PartPlan, Planner, StepPlan
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.attention.planning.windows import plan_for_window
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.engine.caches import Caches, specs_of
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.drafts import NgramConfig, NgramDrafts
from hpu_attn.engine.forward import Forward, Tokens
from hpu_attn.engine.lm_head import LmHead
from hpu_attn.engine.model import Model, Ranks
from hpu_attn.engine.options import Options
from hpu_attn.engine.requests import Requests, Scheduled
from hpu_attn.engine.results import start_sampling
from hpu_attn.engine.sampling import Sampler, SamplerConfig, SamplingParams
from hpu_attn.engine.saturation import Saturation
from hpu_attn.engine.step import Grammar, Step, StepOutput
from hpu_attn.engine.token_table import Run, TokenTable

_DECODE_GRAPHS_PER_SAMPLER_SIZE = 20


class Runner:
    """A step is `prepare`, `forward` and `sample`. None of them waits for the device.

    Every rank gets the same steps and decides by them alone, so all ranks agree on buckets, paths,
    block moves and tokens without talking.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        limits: Limits,
        sampling: SamplerConfig,
        *,
        ranks: Ranks | None = None,
        ngram: NgramConfig | None = None,
        counters: Counters | None = None,
        tables: Sequence[Sequence[str]] = (),
        allocated_blocks: int | None = None,
    ) -> None:
        """`tables` lists the layers of each of a sequence's block tables, if it has several.

        `allocated_blocks` gives the caches fewer blocks than the limits say, for profiling.
        """
        device, settings = options.device, options.settings
        self._options, self._limits, self._ranks = options, limits, ranks or Ranks()
        self._counters = counters or Counters()
        specs, tables = specs_of(model.layers, options, limits), tables or [[*model.layers]]
        groups = groups_of(specs, tables)
        further = tuple((group.window, len(group.layers) / len(specs)) for group in groups[1:])
        limits = replace(limits, narrower_groups=further)
        self.buckets = (
            design_buckets(limits, settings, options.profile) if options.bucketing else None
        )
        self._graphs: GraphSet | Eager = Eager(device.torch_device)
        spans, sampler_sizes = [], []
        if self.buckets:
            self._graphs = GraphSet(device, settings, options.graphs, self._ranks.agree)
            spans = sorted({shape.sliced for shape in self.buckets.decode if not shape.gathered})
            count = (
                sum(not x.shared for x in self.buckets.decode) // _DECODE_GRAPHS_PER_SAMPLER_SIZE
            )
            sampler_sizes = _padded_sizes(limits.decode_tokens, 4)[-max(count, 1) :]
        self._prompt_shapes = _captured_prompts(self.buckets, options, limits)
        allocated = replace(limits, num_blocks=allocated_blocks or limits.num_blocks)
        self.caches = Caches(model.layers, options, allocated, tables, spans)
        self._saturation: Saturation | None = None
        if options.cache_dtype == FP8:
            self._saturation = Saturation(self.caches.saturated, device.runtime, self._counters)
        costs = model.layers[groups[0].layers[0]].kernel.costs
        self._planner = Planner(options.profile, settings.contiguous, self.buckets, costs)
        # A window drops blocks as it moves, so its plan does not follow from the last one.
        self._advances = self.buckets and len(tables) == 1 and not any(x.window for x in groups)
        rows, width = sampling.max_requests, limits.max_model_len + limits.tokens_per_decode
        self.table = TokenTable(rows, width, device.torch_device)
        self.passes = Forward(model, groups, self.table, limits.max_num_batched_tokens)
        self.head: LmHead | None = None
        if self._ranks.is_last_stage:
            sampler, hidden = Sampler(sampling, device.torch_device), self.passes.results
            self.head = LmHead(
                model,
                hidden["hidden_states"],
                self.table,
                sampler,
                device,
                self._graphs,
                limits.decode_tokens,
                sampler_sizes,
            )
        admit = partial(self._admit, sampler) if self.head else lambda row, params, length: params
        self._requests = Requests(rows, limits.block_size, len(tables), admit)
        self._drafts = NgramDrafts(ngram, rows, width, limits.max_model_len) if ngram else None
        self._transfer_sizes = (
            _padded_sizes(limits.max_num_batched_tokens, 2) if self.buckets else []
        )
        self._recorder = None
        if settings.record_steps and self._ranks.is_first and not allocated_blocks:
            self._recorder = Recorder(
                settings.record_steps, limits, groups[0].window, options.profile, settings
            )
        self._scheduled: Scheduled | None = None
        self._last_decode: tuple[StepPlan, Tokens] | None = None  # while the next may follow it
        self.proposed_drafts: dict[str, list[int]] = {}
        self._reason = "No sequence has decoded yet."
        self._seconds = 0.0

    def warm_up(self, graph_bytes: int) -> None:
        graphs, progress = self._graphs, self._ranks.is_first
        if not (self.buckets and isinstance(graphs, GraphSet)):
            return
        if not self._options.settings.skip_warmup:  # What runs outside the graphs compiles too.
            for size in self._transfer_sizes:
                self._ranks.receive(self.passes.received, size)
                self._ranks.send(self.passes.results, size)
            if self.head:
                self.head.warm_up_downloads()
            if self._saturation:
                self._saturation.catch_up()
        # What every step runs gets its graph first, and the prompts get the memory that is left.
        small = [*(self.head.graphs() if self.head else ()), *self.table.graphs()]
        graphs.warm_up(small, graph_bytes, progress, "sampler shapes")
        others = [self.pass_graph([shape]) for shape in reversed(self.buckets.decode)]
        others += self.caches.graphs()
        if slots := self.passes.adapter_slots:
            others.append(slots.graph())
        others += [self.pass_graph([shape]) for shape in reversed(self.buckets.prompt)]
        graphs.warm_up(others, graph_bytes, progress)

    def pass_graph(self, shapes: Sequence[Shape], further: Sequence[Sequence[Shape]] = ()) -> Graph:
        """As `Forward.graph`, and it says whether the pass is a prompt's and may be captured."""
        graph = self.passes.graph(shapes, further)
        may_capture = self._prompt_shapes.get(graph.key)
        if may_capture is None:
            return graph
        return graph._replace(is_prompt=True, may_capture=may_capture)

    def prepare(self, step: Step) -> None:
        """Afterwards the blocks lie where this step will use them, so the KV pool may load."""
        with self._timed():
            self._scheduled, fresh, runs = self._requests.update(step)
            if runs:
                self.table.write(runs, self._graphs)
                if self._drafts:
                    self._drafts.write(runs)
            if not self._scheduled.steady:
                self._last_decode = None
                if slots := self.passes.adapter_slots:
                    slots.assign(self._scheduled.requests, self._graphs)
            if self._options.remaps_blocks:
                self._arrange(fresh)
        if self._saturation and step.finished and not step.ids:  # No step may follow for long.
            self._saturation.catch_up()

    def forward(self) -> None:
        """Run the model on the prepared step, which must have tokens."""
        assert self._scheduled is not None
        with self._timed():
            plan, tokens, batches = self._advance(self._scheduled) or self._plan(self._scheduled)
            reusable = self._advances and len(plan.decode) == 1
            self._last_decode, count = (plan, tokens) if reusable else None, len(tokens.cells)
            self._counters.count_step(plan, count, self.buckets is not None)
            if plan.decode:
                self._reason = plan.reason
            size = next((size for size in self._transfer_sizes if size >= count), count)
            self._ranks.receive(self.passes.received, size)
            slots = [batch.positions_and_slots()[1] for batch in batches[1:]]
            for parts in [[part] for part in plan.parts] if self.buckets else [plan.parts]:
                self._run_pass(parts, batches, tokens, slots)
            self._ranks.send(self.passes.results, size)
            if self._recorder:  # Last, while the device is busy.
                batch = partial(self._requests.batch, self._scheduled, self.caches.groups[0], None)
                self._recorder.record(_decoding(self._scheduled), batch)

    def sample(self, grammar: Grammar | None = None) -> Callable[[], StepOutput]:
        """Returns what waits for the step's output. The next step may start before it is called."""
        assert self._scheduled is not None
        scheduled, ids = self._scheduled, self._scheduled.step.ids
        with self._timed():
            wait = start_sampling(scheduled, grammar, self.head, self.table) if self.head else None
            self._counters.set("late_compilations", self._graphs.late_compilations)
            if self._saturation:
                self._saturation.after_step()
        if not (wait and self._drafts):
            return wait or (lambda: StepOutput(ids, []))
        output = wait()  # Drafts are looked up on the host, so they need the tokens now.
        with self._timed():
            self._propose(self._drafts, scheduled, output)
        return lambda: output

    def report(self) -> dict[str, Any]:
        if self._saturation:
            self._saturation.catch_up()
        return {
            "device": self._options.device.torch_device.type,
            "profile": self._options.profile.name,
            "kernel": self._options.kernel,
            "graphs": self._options.graphs,
            "precision": self.caches.precision.name.lower(),
            "kv_scales": self.caches.calibrated_scales,
            "reason": self._reason,
            "counters": self._counters.snapshot(),
            "host_seconds": self._seconds,  # in steps, without the programs that they run
        }

    def _admit(
        self, sampler: Sampler, row: int, params: SamplingParams, prompt_len: int
    ) -> SamplingParams:
        params = sampler.admit(row, params, prompt_len)
        # Or lazy mode would compile these writes anew with whatever is queued after them.
        self._options.device.runtime.launch()
        return params

    def _arrange(self, fresh: Ints) -> None:
        copies = self.caches.extend(fresh, self._graphs) if self._last_decode else None
        if copies is None:
            self._last_decode = None
            in_use = self._requests.blocks_in_use(self.caches.groups[0])
            copies = self.caches.arrange(in_use, fresh, self._graphs)
        self._counters.add("block_copies", copies)

    def _run_pass(
        self, parts: list[PartPlan], batches: list[Batch], tokens: Tokens, slots: list[Ints]
    ) -> None:
        padded = self.buckets is not None
        narrowed = self.passes.further_shapes([part.shape for part in parts])
        further = [
            [plan_for_window(x, batches[0], batch, own[i], padded) for i, x in enumerate(parts)]
            for batch, own in zip(batches[1:], narrowed, strict=True)
        ]
        shapes = [[part.shape for part in own] for own in (parts, *further)]
        inputs = self.passes.inputs([parts, *further], tokens, slots, padded)
        self._graphs.run(self.pass_graph(shapes[0], shapes[1:]), inputs)
        self._counters.add("forward_passes", 1)

    def _plan(self, scheduled: Scheduled) -> tuple[StepPlan, Tokens, list[Batch]]:
        step = scheduled.step
        physical = self.caches.physical if self._options.remaps_blocks else None
        batches = [self._requests.batch(scheduled, x, physical) for x in self.caches.groups]
        plan = self._planner.plan(batches[0], _decoding(scheduled), batches[1:])
        positions, slots = batches[0].positions_and_slots()
        cells = self.table.cells_at(scheduled.rows.repeat(step.counts), positions)
        return plan, Tokens(cells, positions, slots, np.arange(len(cells))), batches

    def _advance(self, scheduled: Scheduled) -> tuple[StepPlan, Tokens, list[Batch]] | None:
        """A steady step's plan follows from the last one, without a look at any block table."""
        if not (scheduled.steady and self._last_decode):
            return None
        (last, tokens), (growing, ids) = self._last_decode, scheduled.steady
        blocks, slots = self.caches.physical[ids[0]], tokens.slots + 1
        decode = last.decode[0]
        if not (index := one_token_later(decode.shape, decode.index, growing, blocks)):
            return None
        decode = replace(decode, index=index, blocks_in_use=decode.blocks_in_use + len(growing))
        slots[growing] = blocks * self._limits.block_size
        plan = StepPlan([decode], (), last.path, last.reason)
        return plan, Tokens(tokens.cells + 1, scheduled.step.starts, slots, tokens.indices), []

    def _propose(self, drafts: NgramDrafts, scheduled: Scheduled, output: StepOutput) -> None:
        step, self.proposed_drafts = scheduled.step, {}
        known = (step.starts + step.counts - scheduled.draft_counts).tolist()
        for request, length, tokens in zip(scheduled.requests, known, output.tokens, strict=True):
            if tokens:
                drafts.write([Run(request.row, length, tokens)])
                proposed = drafts.propose(request.row, length + len(tokens), step.drafts_wanted)
                self.proposed_drafts[request.id] = proposed

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter() - self._graphs.program_seconds
        yield
        self._seconds += time.perf_counter() - self._graphs.program_seconds - started


def _captured_prompts(
    buckets: Buckets | None, options: Options, limits: Limits
) -> dict[Hashable, bool]:
    """For each bucket that only prompts use, whether it may be captured."""
    if buckets is None:
        return {}
    shapes = set(buckets.prompt) - set(buckets.decode)
    if not options.device.graphs.keeps_activations:
        return dict.fromkeys(shapes, True)
    most = options.max_capture_size
    if most is None:
        most = limits.max_num_batched_tokens
    return {shape: _tokens_with_context(shape, limits.block_size) <= most for shape in shapes}


def _tokens_with_context(shape: Shape, block_size: int) -> int:
    if isinstance(shape, PrefillShape):
        return shape.rows * (shape.queries + shape.context)
    return max(shape.tokens, shape.blocks * block_size)  # The blocks hold its own tokens too.


def _decoding(scheduled: Scheduled) -> np.ndarray:
    """Marks the requests that compute one token and their drafts."""
    return np.equal(scheduled.step.counts, 1 + scheduled.draft_counts)


def _padded_sizes(most: int, factor: int) -> list[int]:
    """In order, each `factor` times the one before."""
    return sorted({-(-most // factor**i) for i in range(most.bit_length() + 1)})
