"""Which images a tower takes. The front end asks, since an error in a step would end the engine."""

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from hpu_attn.config.errors import InputError
from hpu_attn.engine.towers.tower import ImageFields
from hpu_attn.vllm_plugin.towers.families import family_of


class ImageLimits:
    """The limit is the largest image that the processor gives under the server's settings.

    Tiles run a few at a time, so only the encoder cache limits their number.
    """

    def __init__(self, config: VllmConfig) -> None:
        model = config.model_config
        self.layout = family_of(model.architecture).layout(model.hf_config, model.dtype)
        budget = MultiModalBudget(config, MULTIMODAL_REGISTRY)
        of_tower = self.layout.most_tokens(budget.mm_max_toks_per_item["image"])
        self.most_tokens: int = min(budget.encoder_cache_size, model.max_model_len)
        if of_tower is not None:
            self.most_tokens = min(self.most_tokens, of_tower)

    def check(self, num_tokens: int, image: ImageFields | None) -> None:
        """The prompt has `num_tokens` for the image, whose tensors a cache may have kept back."""
        if num_tokens > self.most_tokens:
            raise InputError(
                f"The image takes {num_tokens} tokens, but this server takes images of up to "
                f"{self.most_tokens}. Send a smaller one, or start the server with "
                "--mm-processor-kwargs and a --max-model-len that allow it."
            )
        if image is not None and (given := self.layout.count_tokens(image)) != num_tokens:
            raise InputError(
                f"The prompt has {num_tokens} tokens for an image of which the vision tower makes "
                f"{given}. Leave out the mm_processor_kwargs that change its patches."
            )


def check_ranks(config: VllmConfig) -> None:
    """Refuse to divide a tower among ranks that cannot all get as many of its heads."""
    model = config.model_config
    vision = model.hf_config.vision_config
    heads = getattr(vision, "num_heads", None) or vision.num_attention_heads
    ranks = config.parallel_config.tensor_parallel_size
    if heads % ranks and model.multimodal_config.mm_encoder_tp_mode != "data":
        raise InputError(
            f"Its vision tower has {heads} heads, which {ranks} ranks cannot divide. Give "
            "--mm-encoder-tp-mode data, so that each rank holds the whole tower."
        )
