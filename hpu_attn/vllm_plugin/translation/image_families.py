"""The multimodal checkpoints whose images are served, and what sets each apart."""

from typing import NamedTuple


class MRope(NamedTuple):
    """How a family divides its rotated channels among time, height and width."""

    default_sections: list[int]  # as in transformers, for a configuration that has none
    is_interleaved: bool


class ImageFamily(NamedTuple):
    module: str  # that of vLLM's class, within `vllm.model_executor.models`
    mrope: MRope | None = None
    packages: tuple[str, ...] = ("torchvision",)  # which the `images` extra installs


_GLM = MRope([8, 12, 12], is_interleaved=False)
_QWEN2 = MRope([16, 24, 24], is_interleaved=False)
_QWEN3 = MRope([24, 20, 20], is_interleaved=True)
_QWEN3_5 = MRope([11, 11, 10], is_interleaved=True)

IMAGE_FAMILIES = {
    "Gemma3ForConditionalGeneration": ImageFamily("gemma3_mm"),
    "Gemma4ForConditionalGeneration": ImageFamily("gemma4_mm"),
    "Glm4vMoeForConditionalGeneration": ImageFamily("glm4_1v", _GLM),
    "Idefics3ForConditionalGeneration": ImageFamily("idefics3"),  # The first SmolVLMs name it.
    "Llama4ForConditionalGeneration": ImageFamily("mllama4"),
    "Mistral3ForConditionalGeneration": ImageFamily("mistral3"),
    "PixtralForConditionalGeneration": ImageFamily("pixtral"),  # Mistral 3 in Mistral's own format
    "Qwen2_5_VLForConditionalGeneration": ImageFamily("qwen2_5_vl", _QWEN2),
    "Qwen3VLForConditionalGeneration": ImageFamily("qwen3_vl", _QWEN3),
    "Qwen3VLMoeForConditionalGeneration": ImageFamily("qwen3_vl_moe", _QWEN3),
    "Qwen3_5ForConditionalGeneration": ImageFamily("qwen3_5", _QWEN3_5),
    "Qwen3_5MoeForConditionalGeneration": ImageFamily("qwen3_5", _QWEN3_5),
    "SmolVLMForConditionalGeneration": ImageFamily(
        "smolvlm", packages=("torchvision", "num2words")
    ),
}
