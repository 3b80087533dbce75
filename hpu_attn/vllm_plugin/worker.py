"""The worker that vLLM's executors drive: start-up here, each step in the runner."""

import logging
import time
from datetime import timedelta
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.distributed.kv_transfer import (
    ensure_kv_transfer_initialized,
    ensure_kv_transfer_shutdown,
    get_kv_transfer_group,
    has_kv_transfer_group,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from hpu_attn.device import habana
from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.vllm_plugin.caches import cache_specs
from hpu_attn.vllm_plugin.forward import compile_by_layer
from hpu_attn.vllm_plugin.layers import register_fused_layers
from hpu_attn.vllm_plugin.linears import pack_linears
from hpu_attn.vllm_plugin.memory import divide_memory
from hpu_attn.vllm_plugin.options import resolve_options
from hpu_attn.vllm_plugin.parallel import copy_summed_embeddings, fuse_all_reduces, open_collectives
from hpu_attn.vllm_plugin.platform import DEVICE
from hpu_attn.vllm_plugin.runner import Runner

logger = logging.getLogger(__name__)


class Worker(WorkerBase):
    runner: Runner
    _graph_bytes = 0

    def init_device(self) -> None:
        self.options = resolve_options(self.vllm_config, DEVICE)
        ranks = self.parallel_config
        if ranks.world_size > 1:
            habana.separate_recipe_cache(self.rank)
        DEVICE.runtime.select(self.local_rank)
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
            for notice in self.options.settings.notices():
                logger.warning(notice)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if has_fused_layers(DEVICE.torch_device):
            register_fused_layers()
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)
        # vLLM's subclasses of Parameter serve loading only, and tracers cannot follow them.
        for parameter in self.model.parameters():
            parameter.__class__ = torch.nn.Parameter
            parameter.requires_grad_(False)
        compiles = self.options.graphs and DEVICE.graphs.compile_regions is not None
        self._fused_all_reduces = fuse_all_reduces(self.model, across_layers=not compiles)
        if compiles and not self.options.settings.compile_by_layer:
            copy_summed_embeddings(self.model)
        if not self.options.graphs:  # A packed weight cannot be traced.
            pack_linears(self.model, DEVICE)
        compile_by_layer(self.model, self.options)
        DEVICE.runtime.synchronize()

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        return cache_specs(self.vllm_config, self.options)

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        """Bytes for the cache: what is left beside the largest step and the graphs."""
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        cache_bytes, self._graph_bytes = divide_memory(self.model, self.vllm_config, self.options)
        return cache_bytes

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.runner = Runner(self.model, self.vllm_config, self.options, kv_cache_config.num_blocks)
        ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        if has_kv_transfer_group():
            get_kv_transfer_group().register_kv_caches(self.runner.caches)
        options = self.options
        logger.info(
            "hpu_attn runs on %s with the %s profile and the %s kernel.",
            self.device,
            options.profile.name,
            options.kernel,
        )

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        # With a cache of a given size, the graphs' share is of what that leaves.
        share = int(DEVICE.memory.state().free * self.options.settings.graph_reserved_mem)
        started = time.perf_counter()
        # As in a step. A compiled graph depends on whether it was entered within a context.
        with set_forward_context(None, self.vllm_config):
            self.runner.warm_up(max(self._graph_bytes, share))
        set_random_seed(self.model_config.seed)  # Warm-up drew from the generator.
        return CompilationTimes(language_model=time.perf_counter() - started, encoder=0.0)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        return self.runner.execute(scheduler_output)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | None:
        return self.runner.sample(grammar_output)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.runner.take_drafts()

    def report(self) -> dict[str, Any]:
        """What this rank runs on and has done so far, for `collective_rpc("report")`."""
        return self.runner.report() | {"fused_all_reduces": self._fused_all_reduces}

    def get_model(self) -> torch.nn.Module:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_connector_handshake_metadata(self) -> None:
        """Our connector needs no handshake."""

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def shutdown(self) -> None:
        ensure_kv_transfer_shutdown()
        if hasattr(self, "runner"):
            self.runner.close()
