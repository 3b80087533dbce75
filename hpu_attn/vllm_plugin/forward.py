"""The model's forward pass as a program over static buffers, which is what a graph holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.sequence import IntermediateTensors

from hpu_attn.graphs.graph_set import Graph
from hpu_attn.kernels.kernel import Part
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.planner import PartPlan
from hpu_attn.planning.step_time import Shape
from hpu_attn.vllm_plugin.backend import Metadata
from hpu_attn.vllm_plugin.caches import attention_layers
from hpu_attn.vllm_plugin.options import Options


def compile_by_layer(model: nn.Module, options: Options) -> None:
    """Where the device can, trace one layer for each bucket instead of the whole stack.

    The modules beside the stack, such as the embedding and the last norm, become graphs too.
    """
    if not (
        options.settings.compile_by_layer
        and options.graphs
        and options.device.graphs.compile_regions
    ):
        return

    def attentions(module: nn.Module) -> list[Any]:
        return [inner for inner in module.modules() if isinstance(inner, Attention)]

    def is_stack(module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) and bool(attentions(module))

    bodies = [module for module in model.modules() if any(map(is_stack, module.children()))]
    regions = [
        region
        for body in bodies
        for child in body.children()
        for region in (child.children() if is_stack(child) else [child])
        if list(region.parameters())  # Those of other pipeline stages have none.
    ]
    for attention in attentions(model):
        attention.forward = attention.impl.forward_unnamed
    options.device.graphs.compile_regions(regions)


class Tokens(NamedTuple):
    """One number of each kind for every token, as arrays or as tensors."""

    ids: Any
    positions: Any
    slots: Any


class _Inputs(NamedTuple):
    tokens: Tokens
    token_indices: Any  # in the step, which is where each token's results go
    indices: tuple[Any, ...]  # a DecodeIndex or PrefillIndex for each part


class Forward:
    """A step may take several forward passes, and each writes its rows of the step's buffers.

    Padding goes to the caches' scratch slot, and to one more row of those buffers.
    """

    def __init__(self, model: Any, config: VllmConfig, options: Options) -> None:
        """The layers must have their caches."""
        self._model, self._config, self._options = model, config, options
        self._kernels = [layer.kernel for layer in attention_layers(config).values()]
        self._padding = Tokens(0, 0, self._kernels[0].layout.num_slots)
        self._dtype = config.model_config.dtype
        self.capacity = config.scheduler_config.max_num_batched_tokens
        rows, dtype, device = (
            self.capacity + 1,
            config.model_config.dtype,
            options.device.torch_device,
        )

        def between_stages() -> dict[str, Tensor]:
            return model.make_empty_intermediate_tensors(rows, dtype, device).tensors

        self.received = {} if get_pp_group().is_first_rank else between_stages()
        self.is_last_stage = get_pp_group().is_last_rank
        if self.is_last_stage:
            width = config.model_config.get_hidden_size()
            self.results = {"hidden_states": torch.zeros(rows, width, dtype=dtype, device=device)}
        else:
            self.results = between_stages()

    def inputs(self, plans: Sequence[PartPlan], tokens: Tokens) -> _Inputs:
        """For a forward pass over these parts of a step, which has `tokens`."""
        order = np.concatenate([plan.token_indices for plan in plans])
        return self._inputs(tokens, order, tuple(plan.index for plan in plans))

    def graph(self, shape: Shape) -> Graph:
        def idle_inputs() -> _Inputs:
            none = Tokens(*np.zeros((3, 0), np.int64))
            return self._inputs(none, np.full(shape.tokens, -1), (shape.idle_index(),))

        return Graph(shape, partial(self._run, (shape,)), idle_inputs)

    def run_eagerly(self, plans: Sequence[PartPlan], tokens: Tokens) -> None:
        """All parts in one forward pass, in their exact shapes."""
        device = self._options.device.torch_device
        inputs = tree_map(lambda x: torch.from_numpy(x).to(device), self.inputs(plans, tokens))
        self._run([plan.shape for plan in plans], inputs)

    def _inputs(self, tokens: Tokens, order: Ints, indices: tuple[Any, ...]) -> _Inputs:
        padded = (np.append(*pair)[order] for pair in zip(tokens, self._padding, strict=True))
        return _Inputs(Tokens(*padded), np.where(order < 0, self.capacity, order), indices)

    def _run(self, shapes: Sequence[Shape], inputs: _Inputs) -> None:
        tokens, rows = inputs.tokens, inputs.token_indices
        parts = tuple([Part(shape, inputs.indices[i], {}) for i, shape in enumerate(shapes)])
        for part in parts:  # Here, so that the layers' graphs only read the masks.
            for kernel in self._kernels:
                kernel.masks(part, self._dtype)
        received = {name: x.index_select(0, rows) for name, x in self.received.items()}
        with set_forward_context(Metadata(tokens.slots, parts), self._config):
            output = self._model(
                input_ids=None if received else tokens.ids,
                positions=tokens.positions,
                intermediate_tensors=IntermediateTensors(received) if received else None,
            )
        outputs = {"hidden_states": output} if isinstance(output, Tensor) else output.tensors
        for name, buffer in self.results.items():
            buffer.index_copy_(0, rows, outputs[name])
