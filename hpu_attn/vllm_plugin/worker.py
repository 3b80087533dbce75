"""The worker that vLLM's executors drive: it hands start-up and each step to the engine."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import (
    ensure_kv_transfer_initialized,
    ensure_kv_transfer_shutdown,
    get_kv_transfer_group,
    has_kv_transfer_group,
)
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from hpu_attn.device import habana, host_threads, recipe_cache
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.drafting.models import layers_with_drafter
from hpu_attn.engine.groups.base import LayerSpec, specs_of
from hpu_attn.engine.kv_scales import calibrated_scales
from hpu_attn.engine.memory import divide_memory, running_state_bytes
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.step import StepOutput
from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.connector.checkpoint import Checkpoint, PinnedCheckpoint
from hpu_attn.vllm_plugin.connector.code import foreign_code
from hpu_attn.vllm_plugin.connector.messages import Loaded
from hpu_attn.vllm_plugin.connector.states import stage_layers
from hpu_attn.vllm_plugin.layers.draft_head import load_drafter
from hpu_attn.vllm_plugin.layers.model import VllmModel
from hpu_attn.vllm_plugin.lora.registry import Outcome
from hpu_attn.vllm_plugin.parallel import VllmRanks, of_all_stages, open_collectives
from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.recipes import served_digest
from hpu_attn.vllm_plugin.translation import config as translated
from hpu_attn.vllm_plugin.translation import replicas
from hpu_attn.vllm_plugin.translation.params import sampling_notices
from hpu_attn.vllm_plugin.translation.pooling import is_encoder, task_of
from hpu_attn.vllm_plugin.translation.speculation import has_head, method_of
from hpu_attn.vllm_plugin.versions import steps
from hpu_attn.vllm_plugin.versions.cache_specs import stage_specs, tables_of
from hpu_attn.vllm_plugin.versions.drafters import config_of_drafter
from hpu_attn.vllm_plugin.versions.options import memory_utilization
from hpu_attn.vllm_plugin.versions.profiler import torch_profiler
from hpu_attn.vllm_plugin.versions.workers import AnyReleaseWorker
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace

logger = logging.getLogger(__name__)

# WorkerBase does not declare these. The executor calls them by name, and fails by name.
_CALLED_BY_VLLM = (
    "determine_available_memory",
    "update_max_model_len",
    "initialize_from_config",
    "take_draft_token_ids",
    "profile",
    "get_supported_tasks",
    "get_kv_connector_handshake_metadata",
    "reset_encoder_cache",
)


_OUR_OWN = ("report", "load_adapter", "keep_adapters", "layer_specs", "_new_counters")


@overrides(adds=[*_CALLED_BY_VLLM, *_OUR_OWN])
class Worker(AnyReleaseWorker):
    runner: Runner
    _graph_bytes = 0
    # With a KV pool, the first rank of each host has the model's, and then that of an EAGLE head.
    _checkpoints: Sequence[Checkpoint] = ()
    _counters_file: Path | None = None
    _profiler: Any = None  # from `start_profile` to `stop_profile`
    _awaits_sampling = False

    def init_device(self) -> None:
        self.options = translated.options_of(self.vllm_config, DEVICE)
        ranks = self.parallel_config
        num_replicas = replicas.replica_count(self.vllm_config)
        host_threads.keep_within_quota()
        self._rank_among_replicas = replicas.rank_among_replicas(self.vllm_config, self.rank)
        if DEVICE.runtime.dist_backend == "hccl":
            habana.block_sigpipe()  # Another thread may have loaded the platform.
            rank = self._rank_among_replicas if ranks.world_size * num_replicas > 1 else None
            recipe_cache.use_folder(served_digest(self.vllm_config, self.options), rank)
        DEVICE.runtime.select(replicas.card_index(self.vllm_config, self.local_rank))
        self.device = DEVICE.torch_device
        seconds = ranks.distributed_timeout_seconds
        init_distributed_environment(
            ranks.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            DEVICE.runtime.dist_backend,
            timedelta(seconds=seconds) if seconds else None,
        )
        ensure_model_parallel_initialized(ranks.tensor_parallel_size, ranks.pipeline_parallel_size)
        open_collectives(self.device)
        set_random_seed(self.model_config.seed)
        if self.rank == 0:
            for notice in (*self.options.settings.notices(), *sampling_notices(self.vllm_config)):
                logger.warning(notice)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        dtype = self.model_config.dtype
        agree = VllmRanks(self.rank).agree_across_stages
        self.options = self.options.with_precision_tried(dtype, agree)
        config = self.vllm_config
        pinned = []
        if config.kv_transfer_config:
            pinned.append(PinnedCheckpoint(config))
            if method_of(config) in ("eagle", "eagle3"):
                pinned.append(PinnedCheckpoint(config_of_drafter(config)))
        self.model = VllmModel(config, self.options)
        self.drafter = load_drafter(config, self.model, self.options)
        if self.local_rank == 0:
            self._checkpoints = [checkpoint.identify() for checkpoint in pinned]
            return
        for checkpoint in pinned:
            checkpoint.check()

    def layer_specs(self) -> dict[str, LayerSpec]:
        layers = layers_with_drafter(self.model, self.drafter)
        return specs_of(layers, self.options, translated.limits_of(self.vllm_config, 1))

    def get_kv_cache_spec(self) -> dict[str, Any]:
        specs = self.layer_specs()
        everywhere = dict(of_all_stages([*specs.items()]))
        return stage_specs(self.vllm_config, specs, everywhere)

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        """Bytes for the cache: what is left beside the largest step, the graphs and the states."""
        limits = translated.limits_of(self.vllm_config, 1)
        if state_bytes := running_state_bytes(self.model, limits):
            logger.info(
                "Recurrent states take %.2f GiB beside the cache, for --max-num-seqs %d.",
                state_bytes / 2**30,
                limits.max_num_seqs,
            )
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        cache_bytes, self._graph_bytes = divide_memory(
            self.model,
            self.options,
            limits,
            translated.sampler_config_of(self.vllm_config),
            VllmRanks(self.rank),
            memory_utilization(self.vllm_config),
            self.drafter,
        )
        return cache_bytes

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        replace(self.cache_config, "num_gpu_blocks", kv_cache_config.num_blocks)
        config = self.vllm_config
        self.runner = Runner(
            self.model,
            self.options,
            translated.limits_of(config, kv_cache_config.num_blocks),
            translated.sampler_config_of(config),
            ranks=VllmRanks(self.rank),
            ngram=translated.ngram_config_of(config),
            drafter=self.drafter,
            counters=self._new_counters(),
            tables=tables_of(kv_cache_config),
        )
        ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        if has_kv_transfer_group():
            get_kv_transfer_group().register_kv_caches(self.runner.caches)
        options = self.options
        logger.info(
            "hpu_attn runs on %s with the %s profile and the %s kernel, at the %s level of "
            "precision.",
            self.device,
            options.profile.name,
            options.kernel,
            options.precision.name.lower(),
        )

    def _new_counters(self) -> Counters:
        counters, self._counters_file = metrics.shared_counters(self.vllm_config, self.rank)
        return counters

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        # With a cache of a given size, the graphs' share is of what that leaves.
        share = int(DEVICE.memory.state().free * self.options.settings.graph_reserved_mem)
        started = time.perf_counter()
        # As in a step. A compiled graph depends on whether it was entered within a context.
        with set_forward_context(None, self.vllm_config):
            self.runner.warm_up(max(self._graph_bytes, share))
        return CompilationTimes(language_model=time.perf_counter() - started, encoder=0.0)

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput
    ) -> ModelRunnerOutput | steps.PendingOutput | None:
        """None means that `sample_tokens` is to be called."""
        if self._profiler:
            self._profiler.step()
        step = steps.step_of(scheduler_output, is_encoder(self.model_config))
        self.runner.prepare(step)
        steps.advance_loads(scheduler_output)
        if not step.request_ids:
            return steps.runner_output(StepOutput([], []), steps.start_saves())
        with set_forward_context(None, self.vllm_config):
            self.runner.forward()
        self._awaits_sampling = True
        # For a pooling model, vLLM makes no second call.
        return self.sample_tokens(None) if self.model.pooler else None

    @torch.inference_mode()
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | steps.PendingOutput | None:
        if not self._awaits_sampling:  # `execute_model` failed, and vLLM reports that error.
            return None
        self._awaits_sampling = False
        with set_forward_context(None, self.vllm_config) if self.drafter else nullcontext():
            wait = self.runner.sample(steps.grammar_of(grammar_output))
        pending = steps.PendingOutput(wait, steps.start_saves())
        if self.scheduler_config.async_scheduling:
            return pending
        return pending.get_output()

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        proposed = self.runner.head.take_drafts()
        if not proposed:
            return None
        return DraftTokenIds(list(proposed), list(proposed.values()))

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        if is_start and not self._profiler:
            name = "_".join(filter(None, [profile_prefix, f"rank{self._rank_among_replicas}"]))
            config = self.vllm_config.profiler_config
            runtime = DEVICE.runtime
            self._profiler = torch_profiler(config, name, self.rank, runtime.profiler_activities)
            self._profiler.start()
        elif not is_start and self._profiler:
            DEVICE.runtime.synchronize()  # The work that is still queued belongs in the trace.
            self._profiler.stop()
            self._profiler = None

    def report(self) -> dict[str, Any]:
        """What this rank runs on and has done so far, for `collective_rpc("report")`."""
        adapters = self.model.adapters
        return self.runner.report() | {
            "kv_scales": calibrated_scales(self.model.layers),
            "fused_all_reduces": self.model.fused_all_reduces,
            "fp8_all_reduces": self.model.fp8_all_reduces,
            "adapters_on_host": len(adapters.on_host) if adapters else 0,
        }

    def load_adapter(self, path: str) -> Outcome:
        assert self.model.lora
        return self.model.lora.load(path)

    def keep_adapters(self, digests: set[str]) -> None:
        assert self.model.adapters
        for digest in self.model.adapters.on_host.keys() - digests:
            del self.model.adapters.on_host[digest]

    def get_model(self) -> torch.nn.Module:
        return self.model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return (task_of(self.model_config),)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Loaded]:
        """What the KV pool's key needs of this rank."""
        pooled_drafter = self.drafter if has_head(self.vllm_config) else None
        loaded = Loaded(
            checkpoint=self._checkpoints[0] if self._checkpoints else None,
            head_checkpoints=self._checkpoints[1:],
            foreign_code=foreign_code(self.model.module),
            precision=self.options.precision,
            kv_scales=calibrated_scales(self.model.layers),
            layers=stage_layers(layers_with_drafter(self.model, pooled_drafter)),
        )
        return {divmod(self.rank, self.parallel_config.tensor_parallel_size): loaded}

    def reset_encoder_cache(self) -> None:
        if self.runner.images:
            self.runner.images.clear()

    def shutdown(self) -> None:
        self.profile(is_start=False)
        ensure_kv_transfer_shutdown()
        if self._counters_file:
            self._counters_file.unlink(missing_ok=True)
