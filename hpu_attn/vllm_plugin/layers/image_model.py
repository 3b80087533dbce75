"""A multimodal checkpoint with its images: our text model, and the towers of vLLM's class."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from copy import copy
from functools import cache, partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models.utils import maybe_prefix

from hpu_attn.config.errors import InputError
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.images import ImageInputs
from hpu_attn.vllm_plugin.layers.image_merge import ImageMerge, MergedImages
from hpu_attn.vllm_plugin.layers.mrope import use_mrope
from hpu_attn.vllm_plugin.layers.text_model import HybridTextModel, TextModel, Weights
from hpu_attn.vllm_plugin.towers.limits import check_ranks
from hpu_attn.vllm_plugin.translation.families import HYBRIDS, TEXT_ARCHITECTURES
from hpu_attn.vllm_plugin.translation.image_families import IMAGE_FAMILIES, ImageFamily
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.wrapping import apply, replace, replaced

# What the classes of these modules of vLLM call to build their text model.
_TEXT_BUILDERS = {
    "idefics3": ["LlamaModel"],
    "mllama4": ["initialize_model"],
    "qwen3_5": ["Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"],
    "qwen3_vl": ["Qwen3LLMForCausalLM"],
    "qwen3_vl_moe": ["Qwen3MoeLLMForCausalLM"],
}
# What vLLM's classes keep for their own forward pass, which does not run. Some of it is large.
_OF_THE_TEXT_MODEL = (
    *("language_model", "text_model", "lm_head", "logits_processor", "moe_layers"),
    *("deepstack_input_embeds", "per_layer_embeddings"),
)


class ImageModel(TextModel):
    """Each architecture has a subclass, which gives vLLM's front end the processor for it."""

    supports_multimodal: ClassVar = True
    supports_encoder_tp_data: ClassVar[bool]
    family: ClassVar[ImageFamily]
    vllm_class: ClassVar[Any]

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.entry: ContextEntry[ImageInputs] = ContextEntry()
        self._merged: ContextEntry[MergedImages] = ContextEntry()
        vision = vllm_config.model_config.hf_config.vision_config
        deepstack_levels = len(getattr(vision, "deepstack_visual_indexes", ()))
        self.width = self.config.hidden_size * (1 + deepstack_levels)
        self.towers: Any = None
        if get_pp_group().is_first_rank:
            self.towers = self._build_towers(vllm_config, maybe_prefix(prefix, "towers"))
            self._add_deepstack(deepstack_levels)
        mrope = None
        if self.family.mrope:
            rope = vllm_config.model_config.hf_text_config.rope_parameters
            mrope = use_mrope(self.model, self.family.mrope, rope, self._merged)
        self.merge = ImageMerge(self.config, self.model, mrope)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        merged = self.merge(input_ids, positions, self.entry.read())
        self._merged.value = merged
        per_layer = {}
        if merged.per_layer_inputs is not None:
            per_layer["per_layer_inputs"] = merged.per_layer_inputs
        output = self.language_model(
            None, positions, intermediate_tensors, merged.embeddings, **per_layer
        )
        self._merged.value = None  # A graph would have to return what stays there.
        return output

    def get_language_model(self) -> nn.Module:
        """For an embedding model, vLLM takes the pooler from this."""
        return self.language_model

    def load_weights(self, weights: Weights) -> set[str]:
        of_towers = []

        def of_text_model() -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights:
                if not self.is_in_a_tower(name):
                    yield name, weight
                elif self.towers:
                    # A loader may use the tensor's memory again.
                    of_towers.append((self._name_in_vllm(name), weight.clone()))

        loaded = super().load_weights(of_text_model())
        if self.towers:
            loaded |= {f"towers.{name}" for name in self.towers.load_weights(of_towers) or ()}
        return loaded

    def _name_in_vllm(self, name: str) -> str:
        """transformers 5 saves Gemma 3's tower without a level that vLLM's modules still have."""
        if self.family.module != "gemma3_mm":
            return name
        return re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)

    def _build_towers(self, vllm_config: VllmConfig, prefix: str) -> nn.Module:
        """vLLM's class takes our text model for its own while it is built, and then loses it."""
        if self.supports_encoder_tp_data:
            check_ranks(vllm_config)
        config = copy(vllm_config)
        config.quant_config = None
        replace(config, "with_hf_config", lambda *_, **__: config)
        module = "idefics3" if self.family.module == "smolvlm" else self.family.module
        text_model = self.model if module == "idefics3" else self.language_model
        # It is a class, since SmolVLM's constructor also gives the builder to `isinstance`.
        stand_in = type("TextModel", (), {"__new__": lambda *_, **__: text_model})
        kind = type(self.vllm_class.__name__, (self.vllm_class,), {"set_moe_parameters": _no_op})
        with ExitStack() as patches:
            for builder in _TEXT_BUILDERS.get(module, ["init_vllm_registered_model"]):
                patches.enter_context(replaced(_vllm_module(module), builder, stand_in))
            towers = kind(vllm_config=config, prefix=prefix)
        for owner in (towers, *towers.children()):
            for name in _OF_THE_TEXT_MODEL:
                if owner is not text_model and hasattr(owner, name):
                    delattr(owner, name)
        if module == "pixtral":  # It loads its tower as the text model reads through the weights.
            towers.language_model = SimpleNamespace(load_weights=list)
        return towers

    def _add_deepstack(self, levels: int) -> None:
        """Qwen3-VL adds more of an image's embeddings after each of its first layers."""
        if levels > self.model.end_layer:
            raise InputError(
                f"It adds images to its first {levels} layers, but the pipeline's first stage has "
                f"{self.model.end_layer}. Use fewer stages."
            )
        for level in range(levels):
            self.model.layers[level].register_forward_hook(partial(self._add_level, level))

    def _add_level(
        self, level: int, layer: nn.Module, inputs: object, output: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        # The hidden states may still be one rank's share of a sum, and the residual never is.
        hidden_states, residual = output
        return hidden_states, residual + self._merged.read().deepstack[level]


def _vllm_module(name: str) -> ModuleType:
    return import_module(f"vllm.model_executor.models.{name}")


def _no_op(model: nn.Module) -> None:
    """vLLM would describe the text model's experts, for a balancer that we do not have."""


@cache
def __getattr__(architecture: str) -> type[ImageModel]:
    """Give the class for an architecture, by whose name vLLM's registry asks this module for it."""
    if architecture not in IMAGE_FAMILIES:
        raise AttributeError(architecture)
    family = IMAGE_FAMILIES[architecture]
    vllm_class = getattr(_vllm_module(family.module), architecture)
    if family.module == "mistral3":
        apply(When.MISTRALS_IMAGE_CODE_LOADS)
    is_hybrid = TEXT_ARCHITECTURES[architecture] in HYBRIDS
    members = {
        "__module__": __name__,
        "family": family,
        "vllm_class": vllm_class,
        "supports_encoder_tp_data": vllm_class.supports_encoder_tp_data,
        "_processor_factory": vllm_class._processor_factory,
        "get_placeholder_str": vllm_class.get_placeholder_str,
    }
    return type(
        architecture, (ImageModel, HybridTextModel) if is_hybrid else (ImageModel,), members
    )
