"""The text model of Qwen3.5 and its successors, on the layers that vLLM has for Qwen3-Next.

vLLM's own module for Qwen3.5 imports its image code, and with it torchvision. The two families
differ only in how they store the projections of Gated DeltaNet, and in which layers have experts.
"""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP
from vllm.model_executor.models.qwen3_next import Qwen3NextModel
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    WeightsMapper,
    maybe_prefix,
)

from hpu_attn.vllm_plugin.layers.text_model import HybridTextModel
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides()
class _Layers(Qwen3NextModel):
    hf_to_vllm_mapper = Qwen3NextModel.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_stacked={
            ".in_proj_qkv": (".in_proj_qkvz", (0, 1, 2)),
            ".in_proj_z": (".in_proj_qkvz", 3),
            ".in_proj_b": (".in_proj_ba", 0),
            ".in_proj_a": (".in_proj_ba", 1),
        }
    )


class Qwen3_5(nn.Module, SupportsLoRA, SupportsPP):
    """It serves both the dense models and those with experts."""

    is_hybrid: ClassVar = True
    packed_modules_mapping: ClassVar = HybridTextModel.packed_modules_mapping
    # Some text checkpoints keep the names that they had beside the vision tower.
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={"model.language_model.": "model.", "mtp.": None}
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_text_config
        self.model = _Layers(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        self.lm_head: Any = PPMissingLayer()
        if get_pp_group().is_last_rank:
            name = maybe_prefix(prefix, "lm_head")
            self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix=name)
            if config.tie_word_embeddings:
                if isinstance(self.model.embed_tokens, PPMissingLayer):  # as in later releases
                    sizes = (config.vocab_size, config.hidden_size)
                    self.model.embed_tokens = VocabParallelEmbedding(*sizes)
                self.lm_head = self.model.embed_tokens
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self.make_empty_intermediate_tensors = self.model.make_empty_intermediate_tensors

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        if self.config.tie_word_embeddings:  # `check_tied_head` has compared a stored one.
            weights = ((name, weight) for name, weight in weights if name != "lm_head.weight")
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)
