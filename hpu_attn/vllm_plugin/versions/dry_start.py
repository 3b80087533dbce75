"""The patches with which vLLM starts an engine in one process, without weights or other ranks."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_pp_group, parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor import custom_op
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.layers.experts import register_experts
from hpu_attn.vllm_plugin.layers.fused import register_fused_layers
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.replicas import make_independent
from hpu_attn.vllm_plugin.versions.wrapping import edited, overrides, replace, replaced

_LOAD_FORMAT = "hpu_attn_shapes"
_READS = (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__float__, torch.where)


def engine_arguments(flags: list[str]) -> AsyncEngineArgs:
    """What `vllm serve` makes of these flags, the model among them."""

    def refuse(parser: ArgumentParser, message: str) -> NoReturn:
        raise InputError(message)

    with replaced(FlexibleArgumentParser, "error", refuse):
        # A copy, since vLLM writes some flags into the defaults, which the next call reads.
        args = deepcopy(_serve_parser().parse_args(["serve", *flags]))
    args.model = args.model_tag or args.model
    if not args.model:
        raise InputError("A model is needed: a folder, or a name on Hugging Face's hub.")
    ServeSubcommand().validate(args)
    return AsyncEngineArgs.from_cli_args(args)


@cache
def _serve_parser() -> FlexibleArgumentParser:
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser")).set_defaults(
        model=None
    )
    return parser


@contextmanager
def absent_ranks(config: VllmConfig) -> Iterator[None]:
    """Set up vLLM's groups for the first rank, with collectives that reach nobody."""
    ranks = config.parallel_config
    make_independent(ranks)
    new_group = dist.new_group
    coordinator = parallel_state.GroupCoordinator.__init__

    def without_queue(*args: Any, **kwargs: Any) -> None:
        coordinator(*args, **kwargs | {"use_message_queue_broadcaster": False})

    with (
        replaced(parallel_state.GroupCoordinator, "__init__", without_queue),
        patch.multiple(
            dist,
            new_group=lambda members, **_: new_group(members, backend="fake"),
            send=lambda *_: None,
            recv=lambda *_: None,
        ),
        replaced(parallel_state, "_node_count", lambda pg: 1),
    ):
        dist.init_process_group("fake", rank=0, world_size=ranks.world_size, store=FakeStore())
        try:
            with set_current_vllm_config(config):
                parallel_state.init_distributed_environment(
                    ranks.world_size, 0, local_rank=0, backend="fake"
                )
                parallel_state.initialize_model_parallel(
                    ranks.tensor_parallel_size, ranks.pipeline_parallel_size
                )
            yield
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()


def enter_stage(stage: int) -> None:
    """Within `absent_ranks`, become the first rank of this pipeline stage."""
    group = get_pp_group()
    group.rank = group.ranks[stage]
    group.rank_in_group = stage


@contextmanager
def autocast_on_meta() -> Iterator[None]:
    """Some models turn autocast off for their device, and torch knows none for this one."""

    def as_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(
            *("cpu" if x == "meta" else x for x in args),
            **{name: "cpu" if x == "meta" else x for name, x in kwargs.items()},
        )

    with (
        patch.object(torch, "is_autocast_enabled", as_on_cpu(torch.is_autocast_enabled)),
        patch.object(torch.autocast, "__init__", as_on_cpu(torch.autocast.__init__)),
    ):
        yield


@contextmanager
def loading_shapes(config: VllmConfig) -> Iterator[None]:
    """Within it vLLM builds this model on the meta device, and reads no checkpoint."""
    _register_loader()
    config.load_config.load_format = _LOAD_FORMAT
    config.load_config.device = None
    replace(config.load_config, "model_loader_extra_config", {})
    config.device_config.device = torch.device("meta")
    register_experts()
    try:
        with (
            patch.dict(edited(custom_op, "op_registry_oot", When.FOR_A_WHILE)),
            replaced(type(current_platform), "device_type", "meta"),
            _ReadingZeros(),
        ):
            yield
    finally:
        register_fused_layers.cache_clear()


def start_caches(config: VllmConfig, call_workers: Callable[..., list[Any]]) -> KVCacheConfig:
    """Size and make the caches and warm up, as the engine core does once the model is loaded.

    `call_workers` takes the name of a worker's method, and then its arguments.
    """

    @overrides()
    class InProcess(Executor):
        def _init_executor(self) -> None:
            """The workers are there already."""

        def check_health(self) -> None:
            """They cannot die on their own."""

        def collective_rpc(
            self,
            method: str,
            timeout: Any = None,
            args: Any = (),
            kwargs: Any = None,
            non_block: bool = False,
        ) -> list[Any]:
            return call_workers(method, *args, **kwargs or {})

    core = EngineCore.__new__(EngineCore)  # Without a scheduler, which would reach the KV pool.
    core.model_executor = InProcess(config)
    return core._initialize_kv_caches(config)


@cache
def _register_loader() -> None:
    register_model_loader(_LOAD_FORMAT)(_ShapeLoader)


@overrides()
class _ShapeLoader(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        # vLLM branches on the KV scales, so those get a value.
        for layer in (x for x in model.modules() if isinstance(x, Attention)):
            for name, scale in [*layer.named_parameters(recurse=False)]:
                if name.endswith("_scale"):
                    delattr(layer, name)  # A parameter would be moved to the meta device.
                    setattr(layer, name, torch.ones(scale.shape, dtype=scale.dtype, device="cpu"))


class _ReadingZeros(TorchFunctionMode):
    """Loading reads some tensors on the host, such as ALiBi's slopes. No size depends on them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cpu and args[0].is_meta:
            return args[0]
        if func in _READS and len(args) == 1 and args[0].is_meta:
            return func(torch.zeros_like(args[0], device="cpu"))
        return func(*args, **kwargs or {})
