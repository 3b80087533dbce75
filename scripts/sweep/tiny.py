"""A tiny model of any family that transformers knows, with uneven weights."""

import dataclasses
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from scripts.sweep.sizes import FAMILY_SETTINGS, MULTIMODAL, SIZES
from tests.corrections import corrected

_CONSTANTS = (".eps", ".beta")  # Apertus saves these of its activation.


@dataclasses.dataclass(frozen=True)
class Family:
    """It goes by transformers' own classes, since vLLM registers others under the same names."""

    model_type: str

    @property
    def is_multimodal(self):
        return self.model_type in MULTIMODAL

    @property
    def architecture(self):
        if self.is_multimodal:
            return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[self.model_type]
        return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self.model_type]

    @property
    def model_class(self):
        return getattr(transformers, self.architecture)

    @property
    def config_class(self):
        return getattr(transformers, CONFIG_MAPPING_NAMES[self.model_type])

    def settings(self):
        """The arguments of the tiny model's configuration."""
        if not self.is_multimodal:
            return _small_settings(self.model_type)
        text_type, tower = MULTIMODAL[self.model_type]
        text = _small_settings(text_type) | {"model_type": text_type}
        return {"text_config": text, "vision_config": deepcopy(tower)}

    def build(self, settings):
        """transformers starts norms at one and biases at zero, where a lost one would not show."""
        config = self.config_class(**deepcopy(settings), attn_implementation=self._attention)
        model = self.model_class(config)
        generator = torch.Generator().manual_seed(0)
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point() or name.endswith(_CONSTANTS):
                continue
            noise = torch.randn(tensor.shape, generator=generator) / 4
            is_about_one = tensor.dim() <= 1 and bool((tensor == 1).all())
            tensor.copy_(noise + 1 if is_about_one else noise)
            if name.endswith(".A_log"):  # Otherwise a recurrent state fades within a few tokens.
                tensor.copy_(noise - 5)
        return corrected(model).eval()

    def save(self, folder, settings=None):
        self.build(settings or self.settings()).save_pretrained(folder)
        return str(folder)

    def save_config(self, folder):
        """A family whose class rejects the tiny sizes gets its default ones."""
        named = {"architectures": [self.architecture]}
        try:
            self.config_class(**self.settings(), **named).save_pretrained(folder)
        except StrictDataclassError:
            self.config_class(**named).save_pretrained(folder)

    def load(self, folder, dtype=torch.float32):
        """The oracle: transformers' model from these files."""
        config = self.config_class.from_json_file(Path(folder, "config.json"))
        model = self.model_class.from_pretrained(
            folder, config=config, dtype=dtype, attn_implementation=self._attention
        )
        return corrected(model).eval()

    @property
    def _attention(self):
        """SDPA has no softcap, and Falcon's eager attention adds its ALiBi twice."""
        return "sdpa" if self.model_type == "falcon" else "eager"


def all_families():
    """Each family that vLLM has code for, or can run by transformers' code."""
    families = {}
    for model_type in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL):
        family = Family(model_type)
        if family.is_multimodal or (_is_text_decoder(family) and _runs_in_vllm(family)):
            families[family.architecture] = family
    return sorted(families.values(), key=lambda family: family.model_type)


def _runs_in_vllm(family):
    from vllm.model_executor.models.registry import _VLLM_MODELS

    has_code = family.architecture in _VLLM_MODELS
    return has_code or family.model_class.is_backend_compatible()


def _is_text_decoder(family):
    """An encoder that can be made to decode has `is_decoder` and cross-attention."""
    config = family.config_class
    fields = field_names(config)
    is_encoder = {"is_decoder", "add_cross_attention"} <= fields or "encoder_layers" in fields
    is_multimodal = {"text_config", "vision_config"} & config.sub_configs.keys()
    is_own_class = family.model_class.config_class is config
    return is_own_class and not is_encoder and not is_multimodal


def field_names(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


def _small_settings(model_type):
    fields = field_names(getattr(transformers, CONFIG_MAPPING_NAMES[model_type]))
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    return deepcopy(sizes | FAMILY_SETTINGS.get(model_type, {}))
