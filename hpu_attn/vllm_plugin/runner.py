"""One step: update the requests, place the blocks, plan, run the model, sample."""

import time
from itertools import chain
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin

from hpu_attn.graphs.graph_set import GraphSet
from hpu_attn.planning.buckets.design import design_buckets
from hpu_attn.planning.planner import Planner, StepPlan
from hpu_attn.vllm_plugin import parallel
from hpu_attn.vllm_plugin.caches import Caches
from hpu_attn.vllm_plugin.drafts import Drafts
from hpu_attn.vllm_plugin.forward import Forward, Tokens
from hpu_attn.vllm_plugin.metrics import Counters
from hpu_attn.vllm_plugin.options import Options, limits_of
from hpu_attn.vllm_plugin.requests import Requests, Scheduled
from hpu_attn.vllm_plugin.sampling import Sampling


class Runner:
    """Every rank gets the same scheduler output and decides by it alone, so all ranks agree on
    buckets, paths and block moves without talking.
    """

    def __init__(self, model: Any, config: VllmConfig, options: Options, num_blocks: int) -> None:
        self._config, self._options = config, options
        settings, limits = options.settings, limits_of(config, num_blocks)
        self._buckets = (
            design_buckets(limits, settings, options.profile) if options.bucketing else None
        )
        decode = self._buckets.decode if self._buckets else ()
        spans = sorted({shape.sliced for shape in decode if not shape.gathered})
        self.caches = Caches(config, options, num_blocks, spans)
        self._planner = Planner(
            options.profile, settings.contiguous, self.caches.widest_window, self._buckets
        )
        self._requests = Requests(limits.block_size)
        self._forward = Forward(model, config, options)
        self._graphs = GraphSet(
            options.device, settings, options.graphs, parallel.largest_across_ranks
        )
        hidden, row_counts = (
            self._forward.results["hidden_states"],
            self._padded_sizes(limits.decode_tokens),
        )
        self._sampling = Sampling(config, model.compute_logits, hidden, row_counts)
        self._transfer_sizes = self._padded_sizes(self._forward.capacity)
        self._drafts = Drafts(config) if config.speculative_config else None
        self._counters = Counters(config.additional_config, shared=config.parallel_config.rank == 0)
        self._pending: tuple[list[Scheduled], int, KVConnectorOutput | None] | None = None
        self._proposed: DraftTokenIds | None = None
        self._reason = "No sequence has decoded yet."
        self._host_seconds = 0.0  # all but running the model and moving its KV

    def warm_up(self, graph_bytes: int) -> None:
        if not self._buckets:
            return
        if not self._options.settings.skip_warmup:
            self._warm_up_outside_graphs()
        # Prompts first: their activations are the largest.
        shapes = [*reversed(self._buckets.prompt), *reversed(self._buckets.decode)]
        graphs = [*map(self._forward.graph, shapes), *self.caches.move_graphs()]
        self._graphs.warm_up(graphs, graph_bytes, progress=self._config.parallel_config.rank == 0)

    def execute(self, output: SchedulerOutput) -> ModelRunnerOutput | None:
        """None means that `sample` is to be called."""
        started = time.perf_counter()
        step, fresh = self._requests.update(output)
        if self._options.placement:  # Also with no tokens to compute: the pool may load blocks.
            graphs = self._graphs if self._buckets else None
            copies = self.caches.arrange(self._requests.blocks_in_use(), fresh, graphs)
            self._counters.add("block_copies", copies)
        plan = self._plan(step) if step else None
        self._host_seconds += time.perf_counter() - started
        # The connector loads blocks on entry, and has saved them on exit.
        connect = KVConnectorModelRunnerMixin.maybe_get_kv_connector_output
        with set_forward_context(None, self._config), connect(output) as transfers:
            if plan:
                self._run(*plan)
        if not step:
            return ModelRunnerOutput([], {}, kv_connector_output=transfers)
        self._pending = step, output.num_spec_tokens_to_schedule, transfers
        return None

    def sample(self, grammar: GrammarOutput | None) -> ModelRunnerOutput | None:
        if self._pending is None:  # `execute` failed, and vLLM reports that error.
            return None
        started = time.perf_counter()
        (step, draft_count, transfers), self._pending = self._pending, None
        ids = [work.request.id for work in step]
        output = ModelRunnerOutput(
            ids, {id: i for i, id in enumerate(ids)}, kv_connector_output=transfers
        )
        if self._forward.is_last_stage:
            output.prompt_logprobs_dict = self._sampling.prompt_logprobs(step)
            sampled = self._sampling.sample(step, grammar)
            # One rank's draw stands for all, so that they cannot drift apart.
            output.sampled_token_ids = get_tp_group().broadcast_object(sampled.tokens)
            output.logprobs = sampled.logprobs
            growing = [work.request for work in step if work.samples]
            for work, tokens in zip(step, output.sampled_token_ids, strict=True):
                work.request.tokens += tokens
            if self._drafts:
                self._proposed = self._drafts.propose(growing, draft_count)
        if self._buckets:
            self._graphs.check_for_compilation("sampling")
            self._counters.set("late_compilations", self._graphs.late_compilations)
        self._host_seconds += time.perf_counter() - started
        return output

    def take_drafts(self) -> DraftTokenIds | None:
        proposed, self._proposed = self._proposed, None
        return proposed

    def report(self) -> dict[str, Any]:
        return {
            "device": self._options.device.torch_device.type,
            "profile": self._options.profile.name,
            "kernel": self._options.kernel,
            "graphs": self._options.graphs,
            "reason": self._reason,
            "counters": self._counters.snapshot(),
            "host_seconds": self._host_seconds - self._sampling.model_seconds,
        }

    def close(self) -> None:
        self._counters.close()

    def _plan(self, step: list[Scheduled]) -> tuple[StepPlan, Tokens]:
        batch = self._requests.batch(step, self.caches.place)
        decoding = np.array([len(work.tokens) == 1 + len(work.drafts) for work in step])
        plan = self._planner.plan(batch, decoding)
        self._counters.count_step(plan)
        if plan.decode:
            self._reason = plan.reason
        ids = np.fromiter(chain.from_iterable(work.tokens for work in step), np.int64)
        return plan, Tokens(ids, *batch.positions_and_slots())

    def _run(self, plan: StepPlan, tokens: Tokens) -> None:
        forward, count = self._forward, len(tokens.ids)
        rows = next((size for size in self._transfer_sizes if size >= count), count)
        parallel.receive_from_previous_stage(forward.received, rows)
        if self._buckets:
            for part in plan.parts:
                self._graphs.run(forward.graph(part.shape), forward.inputs([part], tokens))
        else:
            forward.run_eagerly(plan.parts, tokens)
        if not self._forward.is_last_stage:
            parallel.send_to_next_stage(forward.results, rows)

    def _warm_up_outside_graphs(self) -> None:
        for rows in self._transfer_sizes:
            parallel.receive_from_previous_stage(self._forward.received, rows)
            if not self._forward.is_last_stage:
                parallel.send_to_next_stage(self._forward.results, rows)
        if self._forward.is_last_stage:
            self._sampling.warm_up()

    def _padded_sizes(self, most: int) -> list[int]:
        """Powers of two, for the work that lies outside the graphs."""
        return [min(1 << i, most) for i in range((most - 1).bit_length() + 1) if self._buckets]
