"""Starts the engine that `vllm serve` would, on stand-ins for its cards and without weights.

It is our worker and vLLM's own start-up, so each size and each refusal is that of serving. The
first tensor rank of each pipeline stage stands for the others, none of which holds more.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.usage.usage_lib import UsageContext
from vllm.v1.kv_cache_interface import KVCacheConfig

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.card import Card, bytes_of, is_host
from hpu_attn.cost.known_shapes import KnownShapes
from hpu_attn.cost.meter import Cost, Meter
from hpu_attn.device.registry import device_for
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.groups.encoder import EncoderLayer
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.engine.groups.recurrent import RecurrentLayer, recurrent_layers
from hpu_attn.engine.memory import run_largest_image
from hpu_attn.engine.step import Step
from hpu_attn.vllm_plugin import platform, worker
from hpu_attn.vllm_plugin.layers.draft_head import VllmHead
from hpu_attn.vllm_plugin.layers.model import VllmModel
from hpu_attn.vllm_plugin.layers.recurrent import RecurrentMixer
from hpu_attn.vllm_plugin.towers.limits import ImageLimits
from hpu_attn.vllm_plugin.translation import config as translated
from hpu_attn.vllm_plugin.translation.pooling import is_encoder
from hpu_attn.vllm_plugin.versions import dry_start
from hpu_attn.vllm_plugin.versions.cache_specs import narrowest_window
from hpu_attn.vllm_plugin.versions.pool import state_tables
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replaced

# A table of recurrent states holds the blocks of a request's last token and of its next.
_WINDOW_OF_STATES = 2


class Shares(NamedTuple):
    """What a card's memory holds, in bytes."""

    weights: int
    largest_step: int
    graphs: int
    cache: int
    states: int
    tower: int  # the vision tower's weights
    encoder_cache: int


class ImageSizes(NamedTuple):
    most_tokens: int  # of one image
    cache_tokens: int
    buckets: int
    tower_peak: int  # bytes, with the inputs of all buckets


def config_of(flags: list[str], profile: Profile, tensor_ranks: int | None = None) -> VllmConfig:
    """HPU_ATTN_PROFILE must name this profile. `tensor_ranks` overrules the flags."""
    arguments = dry_start.engine_arguments(flags)
    if tensor_ranks:
        arguments.tensor_parallel_size = tensor_ranks
    with patch.object(platform, "_ON_GAUDI", not is_host(profile)):
        try:
            return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        except OSError as error:
            raise InputError(f"Model {arguments.model!r} cannot be loaded: {error}") from error


@contextmanager
def dry_run(config: VllmConfig, profile: Profile, memory: int) -> Iterator["DryRun"]:
    """Each card has `memory` bytes."""
    with dry_start.absent_ranks(config), dry_start.autocast_on_meta(), KnownShapes():
        stages = range(config.parallel_config.pipeline_parallel_size)
        experts = config.model_config.get_num_experts()
        run = DryRun(config, [Stage(config, i, Card(profile, memory, experts)) for i in stages])
        try:
            run.start()
            yield run
        finally:
            run.call("shutdown")


class DryRun:
    limits: Limits  # These are set if the model fits.
    windows: list[int | None]  # for each block table, if it frees the blocks that leave one
    chunk_unit: int  # A prompt's chunks are multiples of this, but for its last.

    def __init__(self, config: VllmConfig, stages: list["Stage"]) -> None:
        self.config = config
        self.stages = stages
        self.shortage: str | None = None  # why the model does not fit

    def start(self) -> None:
        self.call("init_device")
        self.call("load_model")
        if shortage := self._overflow("The weights"):
            self.shortage = shortage
            return
        for config in (self.config, *(stage.vllm_config for stage in self.stages)):
            config.kv_transfer_config = None  # A dry run must not reach the KV pool.
        try:
            with patch.object(worker, "of_all_stages", lambda specs: self._specs()):
                caches = dry_start.start_caches(self.config, self.call)
        except ValueError as error:
            if isinstance(error, InputError) or "memory" not in str(error):
                raise
            self.shortage = " ".join(str(error).partition(" Try increasing")[0].split())
            return
        self.shortage = self._overflow("The weights, the largest step and a cache of that size")
        self.limits = translated.limits_of(self.config, caches.num_blocks)
        self.windows = self._windows(caches)
        self.chunk_unit = self.limits.block_size if state_tables(caches) else 1

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for stage in self.stages:
            with stage.entered():
                results.append(getattr(stage, method)(*args, **kwargs))
        return results

    def _windows(self, caches: KVCacheConfig) -> list[int | None]:
        windows: list[int | None] = [None] * len(caches.kv_cache_groups)
        if narrowest_window(caches):
            for stage in self.stages:
                for group in stage.runner.caches.groups:
                    windows[group.layout.table] = group.layout.window
        for table in state_tables(caches):
            windows[table] = _WINDOW_OF_STATES
        return windows

    def _specs(self) -> list[Any]:
        """What the stages would tell each other of their layers."""
        return [item for stage in self.stages for item in stage.layer_specs().items()]

    def _overflow(self, what: str) -> str | None:
        needed = max(sum(stage.shares()) for stage in self.stages)
        total = self.stages[0].card.memory.total
        if needed <= total:
            return None
        return f"{what} take {needed / 2**30:,.2f} GiB on a card that has {total / 2**30:,.2f} GiB."


@overrides(adds=["entered", "shares", "image_sizes", "count", "_measure_without_cache"])
class Stage(worker.Worker):
    def __init__(self, config: VllmConfig, number: int, card: Card) -> None:
        # Not rank 0, which would show its progress.
        super().__init__(deepcopy(config), 0, 1 + number, "")
        self.number = number
        self.card = card
        self._cache_bytes = 0
        self._state_bytes = 0
        self._tower_bytes = 0
        self._encoder_cache_bytes = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        dry_start.enter_stage(self.number)
        # A layer finds its device by that of its tensors.
        with (
            patch.object(device_for("meta"), "runtime", self.card.runtime),
            set_current_vllm_config(self.vllm_config),
        ):
            yield

    def init_device(self) -> None:
        self.options = translated.options_of(self.vllm_config, self.card)
        self.device = self.card.torch_device

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        _check_for_processor(self.vllm_config)
        with dry_start.loading_shapes(self.vllm_config):
            super().load_model()
        module = self.model.module
        adapters = self.model.adapters
        slots = tree_leaves(adapters.on_device) if adapters else []
        modules = nn.ModuleList([module])
        if isinstance(self.drafter, VllmModel | VllmHead):
            modules.append(self.drafter.module)
        self.card.load([*modules.parameters(), *modules.buffers(), *slots])
        if self.model.images and self.model.images.tower:
            self._tower_bytes = bytes_of([*module.towers.parameters(), *module.towers.buffers()])
        _count_like_layers_once(module, self.card.meter)

    def determine_available_memory(self) -> int:
        """A cache of a given size must also leave room for the largest step."""
        with replaced(self.cache_config, "kv_cache_memory_bytes", None):
            derived = super().determine_available_memory()
        return self.cache_config.kv_cache_memory_bytes or derived

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        if is_encoder(self.model_config):
            self._measure_without_cache()
        self.captures = self.options.graphs
        # The stand-in warms up at no cost only what it captures, and that is how they are counted.
        settings = replace(self.options.settings, skip_warmup=False)
        self.options = replace(self.options, graphs=self.options.bucketing, settings=settings)
        super().initialize_from_config(kv_cache_configs[self.number])
        caches = self.runner.caches.storages
        stored = [tensor for cache in caches for tensor in cache.stored]
        self._cache_bytes = bytes_of(stored)
        states = []
        for layer in recurrent_layers(self.model.layers).values():
            states += [layer.cache.conv, layer.cache.recurrent, *(layer.cache.pending or ())]
        self._state_bytes = bytes_of(states)
        self.card.meter.name("cache", [*stored, *states])
        if self.runner.images and self.runner.images.encoder:
            self._encoder_cache_bytes = self.runner.images.encoder.cache.nbytes

    def _measure_without_cache(self) -> None:
        """vLLM asks no model without a cache for its memory. Graphs get a share of what is free."""
        self.determine_available_memory()
        if self.options.graphs:
            free = self.card.memory.total - self.card.memory.weights
            self._graph_bytes = int(free * self.options.settings.graph_reserved_mem)

    def _new_counters(self) -> Counters:
        return Counters()  # No server reads them.

    def shares(self) -> Shares:
        memory = self.card.memory
        shares = Shares(
            weights=memory.weights - self._tower_bytes,
            # The trial has an encoder cache of its own. A CPU runs no trial.
            largest_step=max(0, memory.largest_step - self._encoder_cache_bytes),
            graphs=0,
            cache=self._cache_bytes,
            states=self._state_bytes,
            tower=self._tower_bytes,
            encoder_cache=self._encoder_cache_bytes,
        )
        left = memory.total - sum(shares)
        return shares._replace(graphs=max(0, min(self._graph_bytes, left)))

    def image_sizes(self) -> ImageSizes | None:
        """Only the first stage of a model that takes images has them."""
        images = self.model.images
        encoder = self.runner.images and self.runner.images.encoder
        if not (images and images.tower and encoder):
            return None
        with self.entered():
            cost = self.card.meter.measure(partial(run_largest_image, encoder, self.options, []))
        return ImageSizes(
            most_tokens=images.tower.most_tokens,
            cache_tokens=images.cache_tokens,
            buckets=len(encoder.graphs()),
            tower_peak=cost.peak_bytes,
        )

    def count(self, step: Step) -> Cost:
        """Run a step. Its cost is that of its forward passes, the LM head and the sampler."""
        self.card.meter.real_tokens = int(step.num_scheduled_tokens.sum())
        # The requests stand for running ones, which need no states from a checkpoint.
        as_running = patch.object(self.runner.caches.checkpoints, "restore")
        with self.entered(), torch.inference_mode(), as_running:
            self.runner.prepare(step)
            cost = self.card.meter.measure(self.runner.forward)
            cost.add(self.card.meter.measure(self.runner.sample))
        return cost


def _check_for_processor(config: VllmConfig) -> None:
    """A text model's folder needs only its config, so one with images may well have no more."""
    if not config.model_config.is_multimodal_model:
        return
    try:
        ImageLimits(config)
    except OSError as error:
        raise InputError(
            f"The largest image of {config.model_config.model} follows from its processor, which "
            "cannot be loaded. Put the checkpoint's processor and tokenizer files beside its "
            "config, or give --language-model-only."
        ) from error


def _count_like_layers_once(model: nn.Module, meter: Meter) -> None:
    """Shapes are worked out in Python, which would take minutes for all layers and steps."""

    def run(forward: Any, build: int, cached: list[Any], *args: Any, **kwargs: Any) -> Any:
        given = tuple(map(_described, tree_leaves((args, kwargs))))
        plans = tuple(_plan_of(layer) for layer in cached)
        return meter.once((build, given, plans), partial(forward, *args, **kwargs))

    builds: dict[object, int] = {}
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for stack in stacks:
        for layer in stack:
            cached = [part.impl.layer for part in layer.modules() if isinstance(part, Attention)]
            cached += [part.layer for part in layer.modules() if isinstance(part, RecurrentMixer)]
            if cached:
                build = builds.setdefault(_build_of(layer), len(builds))
                layer.forward = partial(run, layer.forward, build, cached)


def _plan_of(layer: AttentionLayer | EncoderLayer | RecurrentLayer) -> object:
    if isinstance(layer, EncoderLayer):
        return layer.entry.read().shapes
    at_cut: list[Any] = layer.cut.programs  # Each is bound, last of all, to its arguments.
    records = [program.args[-1].record for program in at_cut]
    if isinstance(layer, RecurrentLayer):
        return tuple(map(_described, tree_leaves((layer.entry.read(), records))))
    shapes = tuple(part.shape for part in layer.entry.read().parts)
    return layer.kernel.scoring.window, shapes, tuple(record.part.shape for record in records)


def _build_of(layer: nn.Module) -> object:
    """Equal for layers that run the same operators: their parts, switches and weights' shapes."""
    parts = tuple(
        (type(part), type(getattr(part, "quant_method", None)), *_switches(part))
        for part in layer.modules()
    )
    return parts, tuple(map(_described, layer.parameters()))


def _switches(module: nn.Module) -> list[bool]:
    return [value for value in vars(module).values() if isinstance(value, bool)]


def _described(value: object) -> object:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else type(value)
