"""The text model of a multimodal checkpoint, built in place of vLLM's class for the whole.

vLLM's classes import image code, and with it torchvision, even when they skip the vision tower.
"""

from collections.abc import Iterable, Iterator
from copy import copy, deepcopy
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix

from hpu_attn.vllm_plugin.translation.families import TEXT_ARCHITECTURES

Weights = Iterable[tuple[str, Tensor]]

_TOWERS = (
    *("vision_tower", "vision_model", "visual", "multi_modal_projector", "connector"),
    *("audio_tower", "embed_audio", "embed_vision"),
    *("vision_encoder", "vision_language_adapter", "patch_merger", "pre_mm_projector_norm"),
)
# Those after the first are of Mistral's own format.
_TEXT_PARTS = ("lm_head", "layers", "norm", "output", "tok_embeddings")
_EMBEDDING = "language_model.model.embed_tokens.weight"
_LM_HEAD = "language_model.lm_head.weight"


class TextModel(nn.Module, SupportsLoRA, SupportsPP):
    """Its modules have the names that vLLM gives them, which adapters and quantizations go by."""

    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    # The rules apply in this order, and None leaves a weight out.
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={f"{top}{tower}.": None for top in ("", "model.") for tower in _TOWERS}
        | {f"model.{name}.": "language_model.model." for name in ("language_model", "text_model")}
        | {"model.": "language_model.model."}
        | {f"{part}.": f"language_model.{part}." for part in _TEXT_PARTS}
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        whole = vllm_config.model_config.hf_config
        self.config = text = _text_config(vllm_config.model_config)
        # The outer setting counts, but transformers does not tie an LM head that the checkpoint
        # holds. Where the two settings differ, the weights therefore decide.
        inner_ties = getattr(text, "tie_word_embeddings", False)
        self._may_tie = getattr(whole, "tie_word_embeddings", inner_ties)
        text.tie_word_embeddings = self._may_tie and inner_ties
        config = copy(vllm_config)
        config.model_config = copy(vllm_config.model_config)
        config.model_config.hf_config = config.model_config.hf_text_config = text
        self.language_model = initialize_model(
            config, prefix=maybe_prefix(prefix, "language_model")
        )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors

    @property
    def model(self) -> Any:
        """The stack of layers, under the name that it has in a text model."""
        return self.language_model.model

    @staticmethod
    def is_in_a_tower(name: str) -> bool:
        """Whether a checkpoint's or an adapter's tensor acts only on images, video or audio."""
        return name.removeprefix("model.").partition(".")[0] in _TOWERS

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.language_model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        return self.language_model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        weights = self.hf_to_vllm_mapper.apply(weights)
        if self._may_tie and not self.config.tie_word_embeddings:
            weights = self._tied_unless_there_is_an_lm_head(weights)
        return AutoWeightsLoader(self).load_weights(weights)

    def _tied_unless_there_is_an_lm_head(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        found = {}
        for name, weight in weights:
            if name in (_EMBEDDING, _LM_HEAD):
                found[name] = weight
            yield name, weight
        if list(found) == [_EMBEDDING]:
            # A pipeline's last stage has no embedding to share, and loads a copy.
            if {_EMBEDDING, _LM_HEAD} <= dict(self.named_parameters()).keys():
                self.language_model.lm_head.weight = self.model.embed_tokens.weight
            yield _LM_HEAD, found[_EMBEDDING]


class HybridTextModel(TextModel):
    """That of Qwen3.5. vLLM asks the class whether a model has recurrent layers."""

    is_hybrid: ClassVar = True
    packed_modules_mapping: ClassVar = TextModel.packed_modules_mapping | {
        "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
        "in_proj_ba": ["in_proj_b", "in_proj_a"],
    }
    # The head that predicts further tokens is loaded apart, and only for speculation.
    hf_to_vllm_mapper = TextModel.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_prefix={"mtp.": None}
    )


def _text_config(model: Any) -> Any:
    text = deepcopy(model.hf_text_config)
    text.architectures = [TEXT_ARCHITECTURES[model.architecture]]
    # Qwen's M-RoPE divides the channels among time, height and width. A text token has the same
    # position on all three, so this is plain RoPE, for which a Gaudi has an operator.
    (getattr(text, "rope_parameters", None) or {}).pop("mrope_section", None)
    if text.model_type == "qwen3_vl_moe_text":  # transformers always does so, and saves no field.
        text.norm_topk_prob = True
    return text
