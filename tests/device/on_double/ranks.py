"""A vLLM engine whose worker processes run on the double."""

import os
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from unittest.mock import Mock, patch

import zmq
from habana_frameworks import machine
from habana_frameworks.torch.distributed.launches import Launches
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_attn.vllm_plugin.launch import offline_engine
from hpu_attn.vllm_plugin.worker import Worker
from tests.device.on_double.engines import (
    LIMITS,
    NO_TOKENIZER,
    count_launches,
    greedy_sampler_only,
    mixed_buckets_only,
)
from tests.doubles.processes import STARTUP
from tests.doubles.stand_in import DEVICE

# vLLM leaves the sockets to its workers to the garbage collector, where closing them can hang.
zmq.Context.__del__ = lambda self: None


@contextmanager
def two_ranks_on_double(model, worker, flags=(), **arguments):
    """Gives an engine whose workers are of the class `worker`: by default, two tensor ranks."""
    path = os.pathsep.join([str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])])
    flags = {"PYTHONPATH": path, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"} | dict(flags)
    arguments.setdefault("tensor_parallel_size", 2)
    arguments["worker_cls"] = f"{worker.__module__}.{worker.__name__}"
    with (
        patch.dict(os.environ, flags),
        offline_engine(model, "hpu", **NO_TOKENIZER | LIMITS | arguments) as engine,
    ):
        yield engine


class WatchedWorker(Worker):
    """Tells the test's process what the double saw in this one."""

    def init_device(self):
        runtime, self._seen = DEVICE.runtime.hpu, {}
        take_card = runtime.init

        def init():
            if not runtime.is_initialized():  # The real runtime reads the variable at this moment.
                self._seen["recipe_cache"] = os.environ["PT_HPU_RECIPE_CACHE_CONFIG"]
            take_card()

        with patch.object(runtime, "init", init), _Operators() as operators:
            super().init_device()
        self._seen["start_up_operators"] = operators.names

    def initialize_from_config(self, kv_cache_config):
        with nullcontext() if machine.lazy else greedy_sampler_only():
            super().initialize_from_config(kv_cache_config)

    def seen(self):
        return self._seen | {
            "module_id": machine.module_id,
            "calls": dict(machine.calls),
            "copied_inputs": machine.copied_inputs,
            "eager_nodes": machine.eager_nodes,
        }


class GreedyWorker(Worker):
    """Warms only the sampler for greedy tokens with their logprobs."""

    def initialize_from_config(self, kv_cache_config):
        with greedy_sampler_only(logprobs=True):
            super().initialize_from_config(kv_cache_config)


class MixedWorker(Worker):
    """Has the few buckets that `check_mixed_steps` is written for."""

    def initialize_from_config(self, kv_cache_config):
        with greedy_sampler_only(logprobs=True), mixed_buckets_only():
            super().initialize_from_config(kv_cache_config)
        self._launches = count_launches(self.runner._graphs)

    def launches_of_a_cut(self):
        """What the first pass launched beyond the last, and what the model of time expects."""
        num_parts, when_cut = self._launches[0]
        _, when_whole = self._launches[-1]
        card = self.runner.time.card
        return when_cut - when_whole, round(card.cuts(num_parts) / card.launch)


class CountingWorker(Worker):
    """Follows lazy mode's launches from the loaded model on."""

    def load_model(self, **arguments):
        super().load_model(**arguments)
        self._launches, self._passes = Launches().__enter__(), []
        body = self.model.module.model
        body.layers[body.start_layer].register_forward_pre_hook(lambda *_: self._passes.append([]))
        for layer in body.layers:
            layer.register_forward_pre_hook(self._note_layer)

    def _note_layer(self, *arguments):
        self._passes[-1].append(len(self._launches.launched))

    def launches(self):
        """The first layer of a pass is left out, since it may lack an all-reduce of the others."""
        launched = self._launches.launched
        layers = [span for starts in self._passes for span in pairwise(starts[1:])]
        return {
            "of_layers": sorted({" ".join(launched[start:end]) for start, end in layers}),
            "kinds": sorted(set(launched)),
            "beside_collectives": sorted(set(self._launches.beside_collectives)),
        }


class TightWorker(Worker):
    """Notes the graphs that give way to others."""

    def allow_no_more_graph_memory(self):
        budget = self.runner._graphs._budget
        budget.limit = budget.used
        self._remove = budget.remove = Mock(wraps=budget.remove)

    def displaced(self):
        return [str(call.args[0]) for call in self._remove.call_args_list]


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))
