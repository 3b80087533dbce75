"""One of vLLM's EAGLE or MTP modules, as the engine sees a draft head."""

from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from hpu_attn.config.errors import InputError
from hpu_attn.engine.drafting.models import Drafter, DraftHead, features_of
from hpu_attn.engine.model import Activations
from hpu_attn.engine.options import Options
from hpu_attn.vllm_plugin.layers.cpu_layers import use_cpu_layers
from hpu_attn.vllm_plugin.layers.head_loading import load_head
from hpu_attn.vllm_plugin.layers.head_writer import writer_of
from hpu_attn.vllm_plugin.layers.kv_scales import use_kv_scales
from hpu_attn.vllm_plugin.layers.latent import absorb_latents
from hpu_attn.vllm_plugin.layers.model import VllmModel
from hpu_attn.vllm_plugin.layers.model_size import measure
from hpu_attn.vllm_plugin.layers.rotary_tables import building_tables_on_host
from hpu_attn.vllm_plugin.layers.trial import (
    TRIAL_TOKENS,
    attention_without_caches,
    check_position_tables,
    refusing_by_name,
)
from hpu_attn.vllm_plugin.translation.speculation import has_drafter, has_head
from hpu_attn.vllm_plugin.versions import models, patches
from hpu_attn.vllm_plugin.versions.drafters import config_of_drafter
from hpu_attn.vllm_plugin.versions.target_checks import require


def load_drafter(config: VllmConfig, model: VllmModel, options: Options) -> Drafter | None:
    if not has_drafter(config):
        return None
    own_config = config_of_drafter(config)
    if not has_head(config):
        return VllmModel(own_config, options)
    method = config.speculative_config.method
    kind = {"mtp": _Mtp, "eagle": VllmHead, "eagle3": _Eagle3}[method]
    with refusing_by_name(f"The {method} head of {own_config.model_config.model}"):
        return kind(own_config, model, options)


class VllmHead(DraftHead):
    """This base class serves EAGLE, whose results go into the model's own LM head."""

    def __init__(self, config: VllmConfig, model: VllmModel, options: Options) -> None:
        device = options.device
        self._config = config
        self._model = model
        self._where = device.torch_device
        self._last_position = model.max_model_len - 1
        self.dtype = model.dtype
        models.forget_rotary_embeddings()
        with building_tables_on_host(self._where), set_current_vllm_config(config):
            self.module = load_head(config, model.text_model)
        check_position_tables(self.module, model.max_model_len)
        attentions = get_layers_from_vllm_config(config, Attention)
        [(name, attention)] = attentions.items()
        self.layers = {name: attention.impl.layer}
        patches.make_parameters_plain(self.module)
        absorb_latents(self.module)
        use_kv_scales([attention])
        self._adapt()

        self._writer = writer_of(self.module, attention)
        self.size = measure(self.module, config)
        use_cpu_layers(self.module, config, options)
        with attention_without_caches(attentions):
            self._trial()
        patches.bypass_lookup_by_name(attention)
        device.runtime.synchronize()

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        def buffer() -> Tensor:
            width = self.module.config.hidden_size
            return torch.zeros(tokens, width, dtype=self.dtype, device=self._where)

        return {"states": buffer()}, {"hidden_states": buffer(), "states": buffer()}

    def write(self, ids: Tensor, positions: Tensor, features: Tensor) -> Tensor:
        states = self._states_of(features)
        self._run(self._writer, ids, positions, states)
        return states

    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations:
        return self._results(self._run(self.module, ids, positions, received["states"]))

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._model.logits(hidden_states)

    def _adapt(self) -> None:
        """Prepare what a subclass needs of the loaded module."""

    def _states_of(self, features: Tensor) -> Tensor:
        return features

    def _results(self, output: Any) -> Activations:
        hidden_states, states = output
        return {"hidden_states": hidden_states, "states": states}

    def _run(self, module: Any, ids: Tensor, positions: Tensor, states: Tensor) -> Any:
        # A token has its own position here. At 0, vLLM's MTP modules would blank its embedding.
        positions = (positions + 1).clamp(max=self._last_position)
        with set_forward_context(None, self._config):
            return module(ids, positions, states)

    @torch.inference_mode()
    def _trial(self) -> None:
        numbers = torch.arange(TRIAL_TOKENS).to(self._where)
        _, results = self._model.buffers(TRIAL_TOKENS)
        [layer] = self.layers.values()
        with patch.object(layer, "store") as store:
            states = self.write(numbers, numbers, features_of(results))
        require(store.called, f"{type(self.module).__name__} does not call its copied Attention")
        logits = self.logits(self.forward(numbers, numbers, {"states": states})["hidden_states"])
        needed = self._config.model_config.get_vocab_size()
        if logits.shape[1] != needed:
            raise InputError(f"It gives {logits.shape[1]} logits, where {needed} are needed.")


class _Mtp(VllmHead):
    """Its next state is the normed one, as the model's own is and as transformers has it."""

    def _adapt(self) -> None:
        # Qwen's module ends with its norm, and so does one that gives two results.
        modules = self.module.named_modules()
        self._norms = [module for name, module in modules if name.endswith("shared_head.norm")]

    def _results(self, output: Any) -> Activations:
        if isinstance(output, tuple):
            _, output = output
        elif self._norms:
            output = self._norms[0](output)
        return {"hidden_states": output, "states": output}


class _Eagle3(VllmHead):
    """It reads several of the model's layers, and its LM head may know only the common tokens."""

    def logits(self, hidden_states: Tensor) -> Tensor:
        if self.module.lm_head is None:
            return super().logits(hidden_states)
        logits = self.module.logits_processor(self.module.lm_head, hidden_states)
        if self._draft_ids is None:
            return logits
        unknown = logits.new_full((len(logits), 1), -torch.inf)
        return torch.cat([logits, unknown], 1).index_select(1, self._draft_ids)

    def _adapt(self) -> None:
        """Find each token's place among the head's logits. One that it lacks comes after them."""
        self._draft_ids = None
        offsets = self.module.draft_id_to_target_id
        vocab_size = self.module.config.vocab_size
        if offsets is None or len(offsets) == vocab_size:
            return
        if self.module.lm_head is None:
            raise InputError("Its checkpoint lacks lm_head.weight.")
        draft_ids = torch.arange(len(offsets))
        token_ids = draft_ids + torch.tensor(offsets.tolist())
        if token_ids.min() < 0 or token_ids.max() >= vocab_size:
            raise InputError(f"Its d2t names tokens outside the vocabulary of {vocab_size}.")
        by_token = torch.full((vocab_size,), len(offsets)).index_copy_(0, token_ids, draft_ids)
        self._draft_ids = by_token.to(self._where)

    def _states_of(self, features: Tensor) -> Tensor:
        return self.module.combine_hidden_states(features)
