"""One of vLLM's models, as the engine sees a model."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.sequence import IntermediateTensors

from hpu_attn.config.errors import InputError
from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.engine.adapters import Adapters
from hpu_attn.engine.groups.base import Layers
from hpu_attn.engine.images import ImageInputs, Images
from hpu_attn.engine.model import Activations
from hpu_attn.engine.options import Options
from hpu_attn.vllm_plugin.layers import transformers_code
from hpu_attn.vllm_plugin.layers.all_reduce import (
    copy_summed_embeddings,
    fuse_all_reduces,
    round_in_all_reduces,
)
from hpu_attn.vllm_plugin.layers.cpu_layers import use_cpu_layers
from hpu_attn.vllm_plugin.layers.encoder import EncoderEmbeddings, adapt_encoder
from hpu_attn.vllm_plugin.layers.experts import register_experts
from hpu_attn.vllm_plugin.layers.fused import register_fused_layers
from hpu_attn.vllm_plugin.layers.image_model import ImageModel
from hpu_attn.vllm_plugin.layers.kv_scales import calibrate_kv_scales, use_kv_scales
from hpu_attn.vllm_plugin.layers.latent import absorb_latents
from hpu_attn.vllm_plugin.layers.loading import load_whole_model
from hpu_attn.vllm_plugin.layers.model_size import measure
from hpu_attn.vllm_plugin.layers.pooler import check_answer_tokens, pooler_of
from hpu_attn.vllm_plugin.layers.recurrent import RecurrentMixer
from hpu_attn.vllm_plugin.layers.rotary_tables import building_tables_on_host, tabulate_rotations
from hpu_attn.vllm_plugin.layers.trial import (
    TRIAL_TOKENS,
    attention_without_caches,
    check_position_tables,
    recurrence_without_state,
    refusing_by_name,
)
from hpu_attn.vllm_plugin.lora.linears import AdaptedModel, watching_linears
from hpu_attn.vllm_plugin.towers.registry import tower_of
from hpu_attn.vllm_plugin.translation.families import is_of_hybrid_family
from hpu_attn.vllm_plugin.versions import models, multimodal, patches
from hpu_attn.vllm_plugin.versions.attention_kinds import chunk_size_of
from hpu_attn.vllm_plugin.versions.drafters import feature_layers
from hpu_attn.vllm_plugin.versions.image_runs import let_layers_look_ahead
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.wrapping import apply, replace


class VllmModel:
    def __init__(self, config: VllmConfig, options: Options) -> None:
        """Load this rank's weights, adapt the layers to the device, and try the result."""
        device = options.device
        self._config = config
        self._where = device.torch_device
        self.dtype = config.model_config.dtype
        self.max_model_len = config.model_config.max_model_len
        if has_fused_layers(self._where):
            register_fused_layers()
        register_experts()
        apply(When.MODEL_LOADS)
        compiles = options.graphs and device.graphs.compile_regions is not None
        with refusing_by_name(config.model_config.architectures[0]):
            check_answer_tokens(config)
            with building_tables_on_host(self._where):
                self.module: Any = _load(config)
            adapt_encoder(self.module)
            self.pooler = pooler_of(self.module, config)
            tabulate_rotations(self.module, config.model_config, self._where)
            self.images = _images_of(self.module, config, options)
            text_model: Any = self.module.language_model if self.images else self.module
            self.text_model = text_model
            gives_features = _give_features(text_model, config)
            parts: list[Any] = [text_model, self.module.merge] if self.images else [text_model]
            for part in parts:
                check_position_tables(part, config.model_config.max_model_len)
            attentions = _checked_attentions(config)
            let_layers_look_ahead(attentions, config)
            patches.make_parameters_plain(self.module)
            absorb_latents(self.module)
            mixers = get_layers_from_vllm_config(config, RecurrentMixer)
            for mixer in mixers.values():
                mixer.build_layer(self.dtype)
            use_kv_scales(attentions.values())
            self.size = measure(text_model, config)
            # Features are read between layers, where the ranks' results must be summed already.
            across_layers = not (compiles or gives_features)
            self.fused_all_reduces = fuse_all_reduces(self.module, across_layers)
            self.fp8_all_reduces = 0 if config.lora_config else round_in_all_reduces(self.module)
            use_cpu_layers(text_model, config, options)
            with (
                attention_without_caches(attentions),
                recurrence_without_state(mixers.values()),
                watching_linears(self.module, config) as ran,
            ):
                self._tried = self._trial()
        self.lora: AdaptedModel | None = None
        self.adapters: Adapters | None = None
        if config.lora_config:
            self.lora = AdaptedModel(self.module, ran, config, self._where)
            self.adapters = self.lora.adapters
        _check_ranks_for_the_pool(config, self.module)
        transformers_code.take_scales(attentions.values())
        self.layers = _engine_layers(config)
        calibrate_kv_scales(self, options, config)
        for attention in attentions.values():
            patches.bypass_lookup_by_name(attention)
        _divide_into_graphs(self.module, config, options)
        device.runtime.synchronize()

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        if not get_pp_group().is_last_rank:
            return self._received(tokens), self._between_stages(tokens)
        # As in the trial: some models project their last hidden states to another size.
        results = {
            name: torch.zeros(tokens, *tried.shape[1:], dtype=tried.dtype, device=self._where)
            for name, tried in self._tried.items()
        }
        return self._received(tokens), results

    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations:
        with set_forward_context(None, self._config):
            output = self.module(
                input_ids=None if received else ids,
                positions=positions,
                intermediate_tensors=IntermediateTensors(received) if received else None,
                inputs_embeds=None,
            )
        if isinstance(output, tuple):
            hidden_states, features = output
            return {"hidden_states": hidden_states, "features": torch.cat(features, 1)}
        return {"hidden_states": output} if isinstance(output, Tensor) else output.tensors

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.module.compute_logits(hidden_states)

    def _received(self, tokens: int) -> Activations:
        return {} if get_pp_group().is_first_rank else self._between_stages(tokens)

    def _between_stages(self, tokens: int) -> Activations:
        return self.module.make_empty_intermediate_tensors(tokens, self.dtype, self._where).tensors

    @torch.inference_mode()
    def _trial(self) -> Activations:
        """Run a few tokens through this stage, and check that its results fit what follows."""
        numbers = torch.arange(TRIAL_TOKENS).to(self._where)
        if self.images:
            no_image = torch.zeros(1, self.module.width, dtype=self.dtype).to(self._where)
            self.images.entry.value = ImageInputs.of_text(TRIAL_TOKENS, no_image)
        results = self.forward(numbers, numbers, self._received(TRIAL_TOKENS))
        if self.pooler:
            given = {"results": self.pooler.project(results["hidden_states"])}
            needed = {"results": [TRIAL_TOKENS, self.pooler.width]}
        elif get_pp_group().is_last_rank:
            given = {"logits": self.logits(results["hidden_states"])}
            needed = {"logits": [TRIAL_TOKENS, self._config.model_config.get_vocab_size()]}
        else:
            given = results
            buffers = self._between_stages(TRIAL_TOKENS)
            needed = {name: list(buffer.shape) for name, buffer in buffers.items()}
        for name, shape in needed.items():
            if (found := [*given[name].shape]) != shape:
                raise InputError(f"It gives {name} of shape {found}, where {shape} is needed.")
        return results


def _load(config: VllmConfig) -> nn.Module:
    models.forget_rotary_embeddings()
    if is_of_hybrid_family(config.model_config):
        apply(When.HYBRID_LOADS)
    with set_current_vllm_config(config):
        if not config.model_config.using_transformers_backend():
            return load_whole_model(config)
        apply(When.TRANSFORMERS_CODE_LOADS)
        model = load_whole_model(config)
    transformers_code.complete_lm_head(model)
    transformers_code.fix_rope(model)
    return model


def _give_features(text_model: Any, config: VllmConfig) -> bool:
    """Have the model also give what an EAGLE-3 head reads. It says whether there is such a head."""
    layers = feature_layers(config, config.model_config.get_total_num_hidden_layers())
    if layers:
        body = getattr(text_model, "model", None)
        if not hasattr(body, "aux_hidden_state_layers"):
            raise InputError("vLLM's code for it does not give the layers that EAGLE-3 reads.")
        replace(body, "aux_hidden_state_layers", layers)
    return bool(layers)


def _images_of(model: nn.Module, config: VllmConfig, options: Options) -> Images | None:
    if not isinstance(model, ImageModel):
        return None
    tower = tower_of(model.towers, config, options) if model.towers else None
    return Images(tower, multimodal.encoder_cache_tokens(config), model.entry)


def _divide_into_graphs(model: nn.Module, config: VllmConfig, options: Options) -> None:
    """Tell the device where one layer ends, so that like layers can share what is compiled."""
    graphs = options.device.graphs
    regions = _regions(model)
    if config.parallel_config.tensor_parallel_size == 1:  # Otherwise its all-reduces launch it.
        graphs.launch_after(region for region in regions if _keeps_something(region))
    if not (options.graphs and graphs.compile_regions):
        return
    if regions and options.settings.compile_by_layer:
        if isinstance(model, ImageModel):
            regions += model.merge.children()
        graphs.compile_regions(regions)
    else:
        copy_summed_embeddings(model)


def _checked_attentions(config: VllmConfig) -> dict[str, Any]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    for name, layer in layers.items():
        if type(layer) is EncoderOnlyAttention:
            continue
        if chunk_size := chunk_size_of(layer):
            layer.impl.layer.chunk_size = chunk_size
        elif type(layer) is not Attention:
            raise InputError(f"hpu_attn does not support the {type(layer).__name__} in {name}.")
        if layer.head_size_v != (layer.impl.layer.kv_lora_rank or layer.head_size):
            raise InputError(
                f"hpu_attn does not support keys and values of two sizes, as in {name}."
            )
    return layers


def _engine_layers(config: VllmConfig) -> Layers:
    """Give the engine's layer within each module that keeps something, in the model's order."""
    modules = get_layers_from_vllm_config(config, Attention | RecurrentMixer)
    return {
        name: module.layer if isinstance(module, RecurrentMixer) else module.impl.layer
        for name, module in modules.items()
    }


def _check_ranks_for_the_pool(config: VllmConfig, model: nn.Module) -> None:
    """The pool takes tensor ranks beyond the configuration's KV heads for copies of the others."""
    named = config.model_config.get_total_num_kv_heads()
    if config.kv_transfer_config and config.parallel_config.tensor_parallel_size > named:
        most = max(getattr(module, "total_num_kv_heads", 0) for module in model.modules())
        if most > named:
            raise InputError(
                f"{config.model_config.architectures[0]} has up to {most} KV heads in a layer, but "
                f"its configuration names {named}, so the KV pool would mix up the ranks. Use "
                f"--tensor-parallel-size {named}, or no pool."
            )


def _keeps_something(module: nn.Module) -> bool:
    return any(isinstance(inner, Attention | RecurrentMixer) for inner in module.modules())


def _regions(model: nn.Module) -> list[nn.Module]:
    """Each layer of the stack, and the modules beside it, such as the embedding and the last norm.

    Layers share their graphs, so a bucket traces one or two of them and not the whole stack.
    Before vLLM 0.30 a model of transformers' has none: its Attention layers are outside the stack.
    """

    def is_stack(module: nn.Module) -> bool:
        return isinstance(module, nn.ModuleList) and _keeps_something(module)

    bodies = [module for module in model.modules() if any(map(is_stack, module.children()))]
    embeddings = [module for module in model.modules() if isinstance(module, EncoderEmbeddings)]
    return embeddings + [
        region
        for body in bodies
        for child in body.children()
        for region in (child.children() if is_stack(child) else [child])
        if list(region.parameters())  # Those of other pipeline stages have none.
    ]
