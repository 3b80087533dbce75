"""Tiny checkpoints with real processors, prompts with pictures, and transformers' logprobs."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from tests.families import FAMILIES
from tests.hybrids import HYBRIDS
from tests.models import TINY, VOCABULARY, reference_model

# The tokenizer has a token for each of these, in this order, and then the words w0, w1 and so on.
_SPECIAL = [
    *("<pad>", "<s>", "</s>", "<unk>", "\n", "\n\n", "\n\n\n", "\n\n\n\n"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<image|>"),
    *("<|image|>", "<|video|>", "<|audio|>", "<|audio>", "<audio|>"),
    *("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"),
    *("<|image_start|>", "<|image_end|>", "<|patch|>"),
    *("<|tile_x_separator|>", "<|tile_y_separator|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *("<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
_ID = {token: id for id, token in enumerate(_SPECIAL)}
_WORDS = [f"w{i}" for i in range(VOCABULARY - len(_SPECIAL))]
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }} "
    "{% else %}{% for part in message['content'] %}{% if part['type'] == 'text' %}"
    "{{ part['text'] }} {% else %}PLACEHOLDER{% endif %}{% endfor %}{% endif %}{% endfor %}"
)

_TEXT = TINY["llama"] | {"vocab_size": VOCABULARY, "initializer_range": 0.25, "head_dim": 16}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.15}
_TOWER = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_QWEN_TOWER = _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN_IDS = {
    "image_token_id": _ID["<|image_pad|>"],
    "video_token_id": _ID["<|video_pad|>"],
    "vision_start_token_id": _ID["<|vision_start|>"],
    "vision_end_token_id": _ID["<|vision_end|>"],
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_INTERLEAVED = _ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
_HALF_ROTATED = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
# An image has from 1 to 24 tokens, each of 8 by 8 pixels.
_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 24 * 64}}


class Family(NamedTuple):
    model_type: str
    text: dict
    tower: dict
    outer: dict
    placeholder: str  # what stands for an image in a prompt
    processor: Callable  # It takes transformers, and a function that makes the tokenizer.


def _qwen2_5_processor(hf, tokenizer):
    images = hf.Qwen2VLImageProcessor(**_PIXELS)
    return hf.Qwen2_5_VLProcessor(images, tokenizer(), hf.Qwen2VLVideoProcessor(**_PIXELS))


def _qwen3_processor(hf, tokenizer):
    images = hf.Qwen2VLImageProcessor(**_PIXELS)
    return hf.Qwen3VLProcessor(images, tokenizer(), hf.Qwen3VLVideoProcessor(**_PIXELS))


def _glm_processor(hf, tokenizer):
    sizes = {"patch_size": 4, "size": {"shortest_edge": 128, "longest_edge": 24 * 128}}
    images = hf.Glm4vImageProcessor(**sizes)
    return hf.Glm4vProcessor(images, tokenizer(), hf.Glm4vVideoProcessor(**sizes))


def _gemma3_processor(hf, tokenizer):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    named = tokenizer(image_token="<image_soft_token>", **names)
    return hf.Gemma3Processor(images, named, image_seq_length=16)


def _gemma4_processor(hf, tokenizer):
    names = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    names |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(**sizes),
        tokenizer(**names),
        hf.Gemma4VideoProcessor(**sizes),
        image_seq_length=70,
    )


def _llama4_processor(hf, tokenizer):
    images = hf.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=4)
    return hf.Llama4Processor(images, tokenizer(), patch_size=4)


def _mistral_processor(hf, tokenizer):
    images = hf.PixtralImageProcessor(size={"longest_edge": 40}, patch_size=4)
    return hf.PixtralProcessor(images, tokenizer(), patch_size=4, spatial_merge_size=2)


def _smolvlm_processor(hf, tokenizer):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = hf.SmolVLMImageProcessor(**sizes)
    return hf.SmolVLMProcessor(images, tokenizer(), hf.SmolVLMVideoProcessor(), image_seq_len=4)


def _qwen3(model_type, text, tower=_QWEN3_TOWER):
    return Family(model_type, text, tower, _QWEN_IDS, _QWEN_PLACEHOLDER, _qwen3_processor)


def _qwen3_5(model_type, family):
    text = HYBRIDS[family][1] | {"rope_parameters": _INTERLEAVED | _HALF_ROTATED}
    text |= {"partial_rotary_factor": 0.5, "initializer_range": 0.2}
    return _qwen3(model_type, text, _QWEN3_TOWER | {"deepstack_visual_indexes": []})


def _gemma4(**text):
    tower = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tower |= {"head_dim": 16, "pooling_kernel_size": 2, "default_output_length": 70}
    ids = {"image_token_id": _ID["<|image|>"], "video_token_id": _ID["<|video|>"]}
    ids |= {"boi_token_id": _ID["<|image>"], "eoi_token_id": _ID["<image|>"]}
    tower |= {"position_embedding_size": 160}
    text = FAMILIES["Gemma 4"][1] | text
    return Family("gemma4", text, tower, ids, "<|image|>", _gemma4_processor)


IMAGE_MODELS = {
    "Gemma 3": Family(
        "gemma3",
        FAMILIES["Gemma 3"][1],
        _TOWER | {"image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16, "image_token_index": _ID["<image_soft_token>"]}
        | {"boi_token_index": _ID["<start_of_image>"], "eoi_token_index": _ID["<end_of_image>"]},
        "<start_of_image>",
        _gemma3_processor,
    ),
    "Gemma 4": _gemma4(use_bidirectional_attention="vision"),
    "Gemma 4 E2B": _gemma4(hidden_size_per_layer_input=8, vocab_size_per_layer_input=VOCABULARY),
    "GLM-4.5V": Family(
        "glm4v_moe",
        _EXPERTS
        | {"n_routed_experts": 4, "rope_parameters": _ROPE | _HALF_ROTATED}
        | {"first_k_dense_replace": 1},
        _QWEN_TOWER | {"image_size": 16},
        {"image_token_id": _ID["<|image|>"], "video_token_id": _ID["<|video|>"]}
        | {"image_start_token_id": _ID["<|begin_of_image|>"]}
        | {"image_end_token_id": _ID["<|end_of_image|>"]}
        | {"video_start_token_id": _ID["<|begin_of_video|>"]}
        | {"video_end_token_id": _ID["<|end_of_video|>"]},
        "<|begin_of_image|><|image|><|end_of_image|>",
        _glm_processor,
    ),
    "Llama 4": Family(
        "llama4",
        {"num_local_experts": 4, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 16, "floor_scale": 8},
        _TOWER
        | {"intermediate_size": 128, "vision_output_dim": 32}
        | {"projector_input_dim": 32, "projector_output_dim": 32},
        {"image_token_index": _ID["<|patch|>"]},
        "<|image|>",
        _llama4_processor,
    ),
    "Mistral 3": Family(
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        _TOWER | {"image_size": 40, "head_dim": 16},
        {"image_token_index": _ID["[IMG]"]},
        "[IMG]",
        _mistral_processor,
    ),
    "Qwen2.5-VL": Family(
        "qwen2_5_vl",
        {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}},
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        _QWEN_IDS,
        _QWEN_PLACEHOLDER,
        _qwen2_5_processor,
    ),
    "Qwen3-VL": _qwen3("qwen3_vl", {"rope_parameters": _INTERLEAVED, "num_hidden_layers": 4}),
    "Qwen3-VL-MoE": _qwen3(
        "qwen3_vl_moe", _EXPERTS | {"rope_parameters": _INTERLEAVED, "num_experts": 4}
    ),
    "Qwen3.5": _qwen3_5("qwen3_5", "Qwen3.5"),
    "Qwen3.5-MoE": _qwen3_5("qwen3_5_moe", "Qwen3.5-MoE"),
    "SmolVLM": Family(
        "smolvlm",
        {"model_type": "llama"},
        _TOWER,
        {"image_token_id": _ID["<image>"], "scale_factor": 2, "pad_token_id": 0},
        "<image>",
        _smolvlm_processor,
    ),
}


def _tokenizer(**named_tokens):
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: id for id, token in enumerate([*_SPECIAL, *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in _SPECIAL])
    tokenizer.add_tokens(_WORDS)  # transformers may load only the tokens, into Qwen3.5's own class.
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens=named_tokens, **usual
    )


def save_processor(folder, family):
    """Saves the family's processor, with a tokenizer and a chat template."""
    import transformers

    processor = IMAGE_MODELS[family].processor(transformers, _tokenizer)
    template = _CHAT_TEMPLATE.replace("PLACEHOLDER", IMAGE_MODELS[family].placeholder)
    processor.chat_template = processor.tokenizer.chat_template = template
    processor.save_pretrained(folder)


def save_image_model(folder, family, **text_changes):
    """Whatever transformers starts at zero or one is random too, so that its loss would show."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind = deepcopy(IMAGE_MODELS[family])
    parts = {"text_config": _TEXT | kind.text | text_changes, "vision_config": kind.tower}
    parts |= {"initializer_range": 0.25, "tie_word_embeddings": "Gemma" in family}
    config = AutoConfig.for_model(kind.model_type, **parts, **kind.outer)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(".A_log"):  # transformers' states fade within a token.
            weight.data.uniform_(-6, -4)
        elif weight.dim() == 1 or weight.min() == weight.max():
            weight.data += torch.randn_like(weight) / 4
    avoid_image_tokens(model)
    model.save_pretrained(folder)
    save_processor(folder, family)
    return str(folder)


def avoid_image_tokens(model):
    """Gives them logits of 0, since transformers could not take such a token as an output."""
    for name in ("image_token_id", "video_token_id"):
        if (token := getattr(model.config, name, None)) is not None:
            model.get_output_embeddings().weight.data[token] = 0


def picture(width, height, seed=0):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def prompt_with(family, *parts, seed=0):
    """A prompt for vLLM. Each part is a picture, or a number of random words."""
    generator = np.random.default_rng(seed)
    pictures = [part for part in parts if not isinstance(part, int)]
    pieces = [
        " ".join(generator.choice(_WORDS, part))
        if isinstance(part, int)
        else IMAGE_MODELS[family].placeholder
        for part in parts
    ]
    return {"prompt": "".join(pieces)} | (
        {"multi_modal_data": {"image": pictures}} if pictures else {}
    )


@cache
def _processor(model):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model)


def reference_inputs(model, prompt, output=()):
    """The arguments of transformers' model for the prompt and `output`."""
    pictures = prompt.get("multi_modal_data", {}).get("image")
    inputs = _processor(model)(
        text=[prompt["prompt"]],
        images=[pictures] if pictures else None,
        return_tensors="pt",
        **prompt.get("mm_processor_kwargs", {}),
    )
    inputs.pop("attention_mask")
    inputs = inputs.to(torch.float32)  # Llama 4's pixels are in bfloat16.
    more = torch.tensor([output], dtype=torch.long)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], 0 * more], 1)
    return inputs


def reference_with_images(model, prompt, output=()):
    """Gives transformers' tokens for the prompt and `output`, and its logprobs after each."""
    inputs = reference_inputs(model, prompt, output)
    reference = reference_model(model)
    if hasattr(getattr(reference, "model", None), "rope_deltas"):  # It keeps the last prompt's.
        reference.model.rope_deltas = None
    with torch.inference_mode():
        logits = reference(**inputs).logits[0]
    return inputs["input_ids"][0].tolist(), logits.float().log_softmax(-1)


def mixed_prompts(family):
    """Several images in a prompt, one of them in two prompts, and text requests beside them."""
    wide = picture(48, 24, seed=1)
    return [
        prompt_with(family, 5, seed=1),
        prompt_with(family, 19, wide, 3, picture(16, 40, seed=2), 4, seed=2),
        prompt_with(family, picture(32, 32, seed=3), wide, 2, seed=3),
        prompt_with(family, 13, seed=4),
    ]


def greedy_params(count, **changes):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5, **changes)


def check_images(llm, model, prompts, count=4, prompt_logprobs=True, **options):
    """The prompts run together, and have transformers' tokens and logprobs. Gives the results.

    With `prompt_logprobs` vLLM reads nothing from the prefix cache.
    """
    params = greedy_params(count, prompt_logprobs=0 if prompt_logprobs else None)
    results = llm.generate(prompts, params, use_tqdm=False, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.outputs[0].token_ids) == count, result.outputs[0].stop_reason
        assert_matches(model, prompt, result)
    return results


def assert_matches(model, prompt, result):
    [output] = result.outputs
    tokens, expected = reference_with_images(model, prompt, list(output.token_ids[:-1]))
    assert tokens == [*result.prompt_token_ids, *output.token_ids[:-1]]
    rows = [*(result.prompt_logprobs or [None])[1:], *output.logprobs]
    ours = [logprob.logprob for row in rows for logprob in row.values()]
    by_row = zip(expected[-len(rows) :], rows, strict=True)
    theirs = torch.cat([logprobs[list(row)] for logprobs, row in by_row])
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=2e-3, rtol=0)
