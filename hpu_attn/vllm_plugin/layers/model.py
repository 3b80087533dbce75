"""One of vLLM's models, as the engine sees a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.sequence import IntermediateTensors

from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.engine.model import Activations, AttentionLayer, Metadata
from hpu_attn.engine.options import Options
from hpu_attn.errors import InputError
from hpu_attn.vllm_plugin.layers.all_reduce import copy_summed_embeddings, fuse_all_reduces
from hpu_attn.vllm_plugin.layers.fused import register_fused_layers
from hpu_attn.vllm_plugin.layers.linears import pack_linears
from hpu_attn.vllm_plugin.versions import patches


class VllmModel:
    def __init__(self, config: VllmConfig, options: Options) -> None:
        """Load this rank's weights, and adapt the layers to the device."""
        device, self._config = options.device, config
        self.dtype, self._where = config.model_config.dtype, device.torch_device
        if has_fused_layers(self._where):
            register_fused_layers()
        with set_current_vllm_config(config):
            self.module: Any = get_model(vllm_config=config)
        self.layers: Mapping[str, AttentionLayer] = _attention_layers(config)
        patches.make_parameters_plain(self.module)
        compile_regions = device.graphs.compile_regions if options.graphs else None
        self.fused_all_reduces = fuse_all_reduces(self.module, across_layers=not compile_regions)
        if not options.graphs:  # A packed weight cannot be traced.
            pack_linears(self.module, device)
        if compile_regions and options.settings.compile_by_layer:
            for attention in _attentions(self.module):
                patches.bypass_lookup_by_name(attention)
            compile_regions(_regions(self.module))
        elif compile_regions:
            copy_summed_embeddings(self.module)
        device.runtime.synchronize()

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        def between_stages() -> Activations:
            return self.module.make_empty_intermediate_tensors(
                tokens, self.dtype, self._where
            ).tensors

        received = {} if get_pp_group().is_first_rank else between_stages()
        if not get_pp_group().is_last_rank:
            return received, between_stages()
        # Some models project their last hidden states to the size of the embedding.
        head = getattr(self.module, "lm_head", None)
        width = getattr(head, "embedding_dim", self._config.model_config.get_hidden_size())
        hidden_states = torch.zeros(tokens, width, dtype=self.dtype, device=self._where)
        return received, {"hidden_states": hidden_states}

    def forward(
        self, ids: Tensor, positions: Tensor, received: Activations, metadata: Metadata
    ) -> Activations:
        with set_forward_context(metadata, self._config):
            output = self.module(
                input_ids=None if received else ids,
                positions=positions,
                intermediate_tensors=IntermediateTensors(received) if received else None,
            )
        return {"hidden_states": output} if isinstance(output, Tensor) else output.tensors

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.module.compute_logits(hidden_states)


def _attention_layers(config: VllmConfig) -> dict[str, AttentionLayer]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    for name, layer in layers.items():
        if type(layer) is not Attention or layer.head_size_v != layer.head_size:
            raise InputError(f"hpu_attn does not support the {type(layer).__name__} in {name}.")
    return {name: layer.impl.layer for name, layer in layers.items()}


def _attentions(module: nn.Module) -> list[Any]:
    return [inner for inner in module.modules() if isinstance(inner, Attention)]


def _regions(model: nn.Module) -> list[nn.Module]:
    """Each layer of the stack, and the modules beside it, such as the embedding and the last norm.

    Layers share their graphs, so a bucket traces one or two of them and not the whole stack.
    """

    def is_stack(module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) and bool(_attentions(module))

    bodies = [module for module in model.modules() if any(map(is_stack, module.children()))]
    return [
        region
        for body in bodies
        for child in body.children()
        for region in (child.children() if is_stack(child) else [child])
        if list(region.parameters())  # Those of other pipeline stages have none.
    ]
