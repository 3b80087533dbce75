"""The out-of-tree platform: it names our worker and backend, and sets vLLM up for them."""

import logging
import os
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.device import habana
from hpu_attn.device.registry import device_for, profile_for
from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.translation import pool, replicas, validation
from hpu_attn.vllm_plugin.translation.config import options_of
from hpu_attn.vllm_plugin.translation.quantization import choose_cache_dtype
from hpu_attn.vllm_plugin.translation.scheduling import choose_scheduling
from hpu_attn.vllm_plugin.translation.support import check_config
from hpu_attn.vllm_plugin.versions import check_version, patches, pool_arguments
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.server import arguments
from hpu_attn.vllm_plugin.versions.wrapping import apply, overrides, replace

if TYPE_CHECKING:
    from vllm.config import VllmConfig

check_version()
# vLLM reads the device from class attributes, so it is fixed when the platform is loaded.
_AT_LOADING = Settings.from_env()
_ON_GAUDI = _AT_LOADING.device != "cpu"
DEVICE = device_for("hpu" if _ON_GAUDI else "cpu")


def _adapt_process() -> None:
    apply(When.PLATFORM_LOADS)
    # Log through vLLM's handlers, at its level.
    our_log = logging.getLogger("hpu_attn")
    if patches.vllm_has_a_log_handler() and not our_log.handlers:
        our_log.parent = logging.getLogger("vllm")
    if _ON_GAUDI:
        # Under plain `vllm serve` torch may have loaded the runtime already. Workers load it anew,
        # with these settings; one that is forked instead can hang at exit.
        habana.configure()
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if os.environ["PT_HPU_LAZY_MODE"] == "1":
            torch._dynamo.config.disable = True  # Lazy tensors cannot be traced.


_adapt_process()


@overrides()
class HpuAttnPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = DEVICE.torch_device.type
    dispatch_key = device_type.upper()
    dist_backend = DEVICE.runtime.dist_backend
    ray_device_key = "HPU"
    device_control_env_var = replicas.CARDS_VARIABLE
    # Helpers of vLLM that it would compile on first use run as they are written.
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """--dtype auto turns any other into the first. A Gaudi has no SiLU in float16."""
        return [torch.bfloat16, torch.float32] if _ON_GAUDI else super().supported_dtypes

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        apply(When.FRONT_END_STARTS)
        apply(When.EVERY_PROCESS_STARTS)
        if parser is not None:
            pool_arguments.hide_credentials_in_errors(parser)
            arguments.adapt_parser(parser)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        replace(vllm_config.compilation_config, "mode", CompilationMode.NONE)
        replace(vllm_config.compilation_config, "cudagraph_mode", CUDAGraphMode.NONE)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.model_config is None:
            return
        from hpu_attn.vllm_plugin.versions import engine_patches, gemma4
        from hpu_attn.vllm_plugin.versions.restating import withhold_unused_window

        check_config(vllm_config)
        withhold_unused_window(vllm_config)
        gemma4.withhold_fast_prefill(vllm_config)
        if _ON_GAUDI and vllm_config.model_config.dtype == torch.float16:
            raise InputError("hpu_attn does not run float16 models on a Gaudi. Use bfloat16.")
        if transfer := vllm_config.kv_transfer_config:
            vllm_config.kv_transfer_config = pool.completed(transfer)
        choose_cache_dtype(vllm_config)
        options = options_of(vllm_config, DEVICE)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "hpu_attn.vllm_plugin.worker.Worker"
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = options.profile.block_size
        choose_scheduling(vllm_config)
        vllm_config.additional_config = metrics.with_file_name(vllm_config.additional_config)
        replicas.note_count(vllm_config)
        engine_patches.install(vllm_config)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """vLLM calls it before it looks up the format's class. `check_model` does the refusing."""
        from hpu_attn.vllm_plugin.layers.fp8_formats import register_formats

        register_formats()

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Any size works, so the profile's or the user's stands."""

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        validation.check_params(params)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, *args: Any, **kwargs: Any) -> str:
        if selected_backend is not None and selected_backend.name != "CUSTOM":
            raise InputError(
                f"hpu_attn does not support --attention-backend {selected_backend.name}."
            )
        return "hpu_attn.vllm_plugin.layers.attention.Backend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "hpu_attn.vllm_plugin.parallel.Communicator"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return profile_for(DEVICE, _AT_LOADING).name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """Report none, as vllm-gaudi does, so that vLLM picks the same default limits.

        vLLM uses this figure for nothing else here. From 70 GiB it would serve 8,192 tokens and
        1,024 sequences a step, which spreads the buckets thin.
        """
        return 0

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """The worker has taken its card."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """torch.manual_seed, which vLLM also calls, reaches a Gaudi too."""

    @classmethod
    def use_sync_weight_loader(cls) -> bool:
        return _ON_GAUDI

    @classmethod
    def make_synced_weight_loader(
        cls, original_weight_loader: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Copies into a shard wait in a queue, each holding its source, until the card is full."""

        @wraps(original_weight_loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            result = original_weight_loader(*args, **kwargs)
            DEVICE.runtime.synchronize()
            return result

        return load

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's compiled kernels is used."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
