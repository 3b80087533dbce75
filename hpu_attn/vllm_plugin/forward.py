"""The model's forward pass as a program over static buffers, which is what a graph holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.sequence import IntermediateTensors

from hpu_attn.planning.batch import Ints
from hpu_attn.planning.shapes import Part, Shape
from hpu_attn.vllm_plugin.backend import Metadata
from hpu_attn.vllm_plugin.options import Options
from hpu_attn.warmup.graph_set import Job


def compile_by_layer(model: nn.Module, options: Options) -> None:
    """Where the device can, trace one layer for each bucket instead of the whole stack.

    The modules beside the stack, such as the embedding and the last norm, become graphs too.
    """
    if not (
        options.settings.compile_by_layer and options.graphs and options.device.compile_regions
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
    options.device.compile_regions(regions)


class Forward:
    """A step may take several passes, so each writes its tokens' rows of the step's buffers.

    A pass's inputs are one array: four rows per token (id, position, slot, and place in the step),
    then each part's index. Padding has slot -1 and the place after the last.
    """

    def __init__(self, model: Any, config: VllmConfig, options: Options) -> None:
        self._model, self._config, self._options = model, config, options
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

    def inputs(self, parts: Sequence[Part], per_token: Ints) -> Ints:
        """`per_token` is [3, the step's tokens]: ids, positions and slots."""
        rows, start = self._padding(sum(part.shape.tokens for part in parts)), 0
        for part in parts:
            real = slice(start, start + len(part.places))
            rows[:3, real], rows[3, real] = per_token[:, part.places], part.places
            start += part.shape.tokens
        return np.concatenate([rows.ravel(), *(part.index for part in parts)])

    def job(self, shape: Shape) -> Job:
        def idle_inputs() -> Ints:
            return np.concatenate([self._padding(shape.tokens).ravel(), shape.idle_index()])

        return Job(shape, partial(self._run, ((shape, None),)), idle_inputs)

    def run_eagerly(self, parts: Sequence[Part], per_token: Ints) -> None:
        """All parts in one pass, in their exact shapes."""
        inputs = torch.from_numpy(self.inputs(parts, per_token)).to(
            self._options.device.torch_device
        )
        self._run([(part.shape, part.index) for part in parts], inputs)

    def _padding(self, tokens: int) -> Ints:
        return np.array([[0], [0], [-1], [self.capacity]]).repeat(tokens, 1)

    def _run(self, parts: Sequence[tuple[Shape, Ints | None]], inputs: Tensor) -> None:
        tokens = sum([shape.tokens for shape, _ in parts])
        rows, *indices = inputs.split([4 * tokens, *(shape.index_size for shape, _ in parts)])
        ids, positions, slots, places = rows.view(4, tokens).unbind()
        indexed = tuple((shape, indices[i], host) for i, (shape, host) in enumerate(parts))
        received = {name: x.index_select(0, places) for name, x in self.received.items()}
        with set_forward_context(Metadata(self._options.kernel, slots, indexed), self._config):
            output = self._model(
                input_ids=None if received else ids,
                positions=positions,
                intermediate_tensors=IntermediateTensors(received) if received else None,
            )
        outputs = {"hidden_states": output} if isinstance(output, Tensor) else output.tensors
        for name, buffer in self.results.items():
            buffer.index_copy_(0, places, outputs[name])
