"""One step: update the requests, place the blocks, plan, run the model, and run its head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.fitting.recorder import Recorder
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.cost.card_time import CardTime
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import GraphSet, PartRun
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.clock import HostClock
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.drafting.assembly import Served, proposing_head
from hpu_attn.engine.drafting.models import Drafter, drafter_layers, layers_with_drafter
from hpu_attn.engine.drafting.passes import DrafterPasses
from hpu_attn.engine.drafting.verifier import Verifier
from hpu_attn.engine.forward import Forward, worth_running
from hpu_attn.engine.groups.base import CacheSetup, DrafterSetup, group_layouts
from hpu_attn.engine.heads.base import Head
from hpu_attn.engine.heads.lm_head import LmHead
from hpu_attn.engine.heads.ngram import NgramConfig, NgramDrafts, NgramHead
from hpu_attn.engine.heads.pooling import PoolingHead
from hpu_attn.engine.heads.sampling import SamplingHead
from hpu_attn.engine.images import ImageCache
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.model import Model, Ranks
from hpu_attn.engine.model_size import size_with_layers
from hpu_attn.engine.options import Options
from hpu_attn.engine.passes import StepPlanner
from hpu_attn.engine.programs import Graphs, geometric_sizes, padded_size
from hpu_attn.engine.requests import Requests, ScheduledStep
from hpu_attn.engine.sampling import SamplerConfig
from hpu_attn.engine.saturation import Saturation
from hpu_attn.engine.steady import SteadyDecode
from hpu_attn.engine.step import Grammar, Step, WaitForOutput
from hpu_attn.engine.token_table import TokenTable


class Runner:
    """A step is `prepare`, `forward` and `sample`. None of them waits for the device.

    Every rank gets the same steps and decides by them alone, so all ranks agree on buckets, paths,
    block moves and tokens without talking.

    Args:
        tables: the layers of each of a request's block tables, if it has several.
        allocated_blocks: gives the caches fewer blocks than the limits say, for a trial run of
            at most one request.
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
        drafter: Drafter | None = None,
        counters: Counters | None = None,
        tables: Sequence[Sequence[str]] = (),
        allocated_blocks: int | None = None,
    ) -> None:
        device = options.device
        settings = options.settings
        self._options = options
        self._ranks = ranks or Ranks()
        self._counters = counters or Counters()
        layers = layers_with_drafter(model, drafter)
        tables = tables or [list(layers)]
        layouts = group_layouts(model.layers, tables, options, limits)
        size = size_with_layers(model.size, model.layers, layouts, options, limits)
        card = CardTime(options.profile, size, is_lazy=device.runtime.lazy)
        self.time = StepTime(card, limits.block_size, limits.tokens_per_decode)

        self.buckets: Buckets | None = None
        self._graphs: Graphs = Eager(device)
        self._transfer_sizes: list[int] = []  # in tokens, between the stages of a pipeline
        if options.bucketing:
            designed = design_buckets(limits, settings, self.time)
            self.buckets = worth_running(designed, options, limits)
            self._graphs = GraphSet(device, settings, options.graphs, self._ranks.agree)
            self._transfer_sizes = geometric_sizes(limits.max_num_batched_tokens, 2)
        self._clock = HostClock(self._graphs)

        # What lasts from step to step.
        self._saturation = Saturation(options, self._counters)
        table_width = limits.max_model_len + limits.tokens_per_decode
        self.table = TokenTable(sampling.max_requests, table_width, device.torch_device)
        most_drafts = limits.tokens_per_decode - 1
        verifier = Verifier(self.table, most_drafts, device, self._graphs) if most_drafts else None
        self._verifier = verifier
        self._lags = None  # Only a drafter lets the host run ahead of the drafts.
        drafter_setup = None
        if drafter and verifier:
            self._lags = verifier.lags
            drafter_setup = DrafterSetup(
                group_layouts(drafter_layers(drafter), tables, options, limits),
                # It lags by two steps' rejections, and by the drafts that are still to come.
                Lags(self.table, 3 * most_drafts - 1),
            )
        setup = CacheSetup(
            layers=layers,
            tables=tables,
            widest=layouts[0],
            options=options,
            limits=replace(limits, num_blocks=allocated_blocks or limits.num_blocks),
            num_rows=1 if allocated_blocks else sampling.max_requests,
            time=self.time,
            dtype=model.dtype,
            saturated=self._saturation.count,
            rejected=verifier.rejected if verifier else None,
            lags=self._lags,
            drafter=drafter_setup,
        )
        self.caches = Caches(layouts, setup, self.buckets, self._graphs, self._counters)
        self._requests = Requests(sampling.max_requests, limits.block_size, len(tables))
        self.images = None
        if model.images:
            step_tokens = limits.max_num_batched_tokens
            self.images = ImageCache(model.images, step_tokens, model.dtype, options, self._graphs)

        # What plans a step, and what runs it.
        self._planner = StepPlanner(
            self.caches, self.caches.groups, self.table, options, limits, self.buckets, self.time
        )
        self._steady = SteadyDecode(
            self._requests, self.caches, limits.block_size, options.bucketing
        )
        self.passes = Forward(
            model,
            self.caches.groups,
            self.table,
            options,
            limits,
            self.buckets or Buckets(),
            self._planner.idle_inputs,
            self.images,
            lags=self._lags,
        )
        self.drafter_passes = None
        if drafter and drafter_setup:
            self.drafter_passes = DrafterPasses(
                drafter, self.caches, self.table, drafter_setup.lags, options, limits, self._graphs
            )
        self.head = self._create_head(model, limits, sampling, ngram, drafter)

        self._recorder = None
        if settings.record_steps and self._ranks.is_first and not allocated_blocks:
            self._recorder = Recorder(settings.record_steps, limits, card, settings)
        self._scheduled: ScheduledStep | None = None
        self._reason = "No sequence has decoded yet."

    def prepare(self, step: Step) -> None:
        """Afterwards the blocks lie where this step will use them, so the KV pool may load."""
        with self._clock.running():
            steady = self._steady.advance(step)
            self._scheduled = steady or self._update(step)
            if self.images:
                self.images.free(step.freed_images)
                self.images.prepare(self._scheduled, is_steady=steady is not None)
            self.head.prepare(self._scheduled)
        if step.finished and not step.request_ids:  # No step may follow for long.
            self._saturation.catch_up()

    def forward(self) -> None:
        """Run the model on the prepared step, which must have tokens."""
        scheduled = self._scheduled
        assert scheduled is not None
        with self._clock.running():
            planned = self._steady.planned or self._planner.plan(scheduled)
            self._steady.remember(scheduled, planned)
            transfer_size = padded_size(planned.counts.tokens, self._transfer_sizes)
            self.caches.checkpoints.restore(scheduled)
            self._ranks.receive(self.passes.received, transfer_size)
            parts = []
            for part in planned.cut_parts:
                parts.append(PartRun(self.passes.part_graph(part.shape), part.inputs))
            self._graphs.run(self.passes.graph(planned.shape), planned.inputs, parts)
            self._ranks.send(self.passes.results, transfer_size)

            # The accounts come last, while the device is busy.
            self._counters.count_step(planned.counts)
            if planned.counts.path:
                self._reason = planned.reason
            if self._recorder:
                batch = partial(self._planner.batch, scheduled, self.caches.widest)
                self._recorder.record(scheduled.is_decode, batch)

    def sample(self, grammar: Grammar | None = None) -> WaitForOutput:
        """Run the head on the step that `forward` has run. Afterwards the KV pool may save."""
        assert self._scheduled is not None
        with self._clock.running():
            wait = self.head.start(self._scheduled, grammar)
            self.caches.settle(self._scheduled)
            self._counters.set("late_compilations", self._graphs.late_compilations)
            self._saturation.after_step()
        return wait

    def warm_up(self, graph_bytes: int) -> None:
        """Compile all that a step can run, and capture as much of it as `graph_bytes` hold."""
        self.caches.checkpoints.check()
        if not (self.buckets and isinstance(self._graphs, GraphSet)):
            return
        if not self._options.settings.skip_warmup:  # What runs outside the graphs compiles too.
            for size in self._transfer_sizes:
                self._ranks.receive(self.passes.received, size)
                self._ranks.send(self.passes.results, size)
            self.head.warm_up_downloads()
            self._saturation.catch_up()
        # What every step runs gets its graph first, and mixed steps get the memory that is left.
        shows_progress = self._ranks.is_first
        graphs = self.head.graphs() + self.table.graphs()
        self._graphs.warm_up(graphs, graph_bytes, shows_progress, self.head.graphs_name)
        graphs = self.passes.decode_graphs() + self.caches.graphs()
        if self.passes.adapter_slots:
            graphs.append(self.passes.adapter_slots.graph())
        if self.drafter_passes:
            graphs += self.drafter_passes.decode_graphs() + self.drafter_passes.mixed_graphs()
        graphs += self.passes.mixed_graphs()
        if self.images and self.images.encoder:
            graphs += self.images.encoder.graphs()
        self._graphs.warm_up(graphs, graph_bytes, shows_progress)

    def report(self) -> dict[str, Any]:
        """Say what the engine runs on, and what it has done so far."""
        self._saturation.catch_up()
        return {
            "device": self._options.device.torch_device.type,
            "profile": self._options.profile.name,
            "kernel": self._options.kernel,
            "graphs": self._options.graphs,
            "precision": self._options.precision.name.lower(),
            "reason": self._reason,
            "counters": self._counters.snapshot(),
            "host_seconds": self._clock.seconds,
        }

    def _update(self, step: Step) -> ScheduledStep:
        """Bring the requests and the device up to date, for any step but a steady decode."""
        update = self._requests.update(step)
        for request in update.admitted:
            self.head.admit(request)
        if update.token_runs:
            self.table.write(update.token_runs, self._graphs)
            self.head.note_tokens(update.token_runs)
        if self.passes.adapter_slots:
            self.passes.adapter_slots.assign(update.scheduled.requests, self._graphs)
        self.caches.arrange(self._requests, update.fresh_blocks)
        return update.scheduled

    def _create_head(
        self,
        model: Model,
        limits: Limits,
        sampling: SamplerConfig,
        ngram: NgramConfig | None,
        drafter: Drafter | None,
    ) -> Head:
        if not self._ranks.is_last_stage:
            return Head()
        hidden_states = self.passes.results["hidden_states"]
        if model.pooler:
            return PoolingHead(model.pooler, hidden_states, self._options, self._graphs, limits)
        lm_head = LmHead(
            model,
            hidden_states,
            self.table,
            sampling,
            self._options.device,
            self._graphs,
            limits,
            self.buckets,
            self._lags,
        )
        verifier = self._verifier
        if drafter and self.drafter_passes and verifier:
            batch_of = partial(self._planner.batch, layout=self.caches.widest)
            results = self.passes.results
            served = Served(results, lm_head, verifier, self.time, self.buckets, batch_of)
            passes = self.drafter_passes
            return proposing_head(drafter, passes, served, self._options, limits, self._graphs)
        if ngram is None:
            return SamplingHead(lm_head, verifier)
        drafts = NgramDrafts(ngram, sampling.max_requests, self.table.width, limits.max_model_len)
        return NgramHead(lm_head, verifier, drafts, self._clock)
