"""Images for Mistral 3 in Mistral's own format, which vLLM prefers where a folder has both."""

import json
import re
from base64 import b64encode
from io import BytesIO
from pathlib import Path

import torch

from tests.images import _processor, greedy_params, picture, save_image_model
from tests.models import reference_model
from tests.multimodal import in_mistrals_format, rewrite_config

SPECIAL_TOKENS = 20  # as many as Mistral's tokenizer has by default
VOCABULARY = SPECIAL_TOKENS + 256
IMAGE_TOKEN = 10
TOWER_NAMES = {
    r"attention\.(.)_proj": r"attention.w\1",
    "feed_forward.gate_proj": "feed_forward.w1",
    "feed_forward.down_proj": "feed_forward.w2",
    "feed_forward.up_proj": "feed_forward.w3",
    "linear_1": "w_in",
    "linear_2": "w_out",
}


def save_in_both_formats(folder):
    def as_mistral_has_it(config):
        config["vision_config"]["hidden_act"] = "silu"
        return config | {"image_token_index": IMAGE_TOKEN}

    model = save_image_model(folder, "Mistral 3", vocab_size=VOCABULARY, rms_norm_eps=1e-5)
    rewrite_config(model, as_mistral_has_it)
    reference = reference_model(model)
    vision = reference.config.vision_config
    tensors = {}
    for name, weight in reference.state_dict().items():
        for pattern, replacement in TOWER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if re.search(r"attention\.w[qk]", name):  # This format rotates neighbouring channels.
            by_half = weight.unflatten(0, (-1, 2, vision.head_dim // 2))
            weight = by_half.transpose(1, 2).flatten(0, 2)
        tensors[name] = weight
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 2, "num_channels": 3, "image_size": 40, "patch_size": 4}
    tower |= {"rope_theta": vision.rope_parameters["rope_theta"], "image_token_id": IMAGE_TOKEN}
    tower |= {"adapter_bias": False, "add_pre_mm_projector_layer_norm": True}
    tower |= {"mm_projector_id": "patch_merge", "spatial_merge_size": 2}
    in_mistrals_format(model, tensors, reference.config.text_config, vision_encoder=tower)
    save_tokenizer_of_bytes(model)
    return model


def save_tokenizer_of_bytes(model):
    vocab = [
        {"rank": byte, "token_bytes": b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    config = {"version": "v7", "pattern": r"\S+|\s+", "num_vocab_tokens": 256}
    config |= {"default_vocab_size": VOCABULARY, "default_num_special_tokens": SPECIAL_TOKENS}
    image = {"image_patch_size": 4, "max_image_size": 40, "spatial_merge_size": 2}
    tokenizer = {"config": config, "vocab": vocab, "image": image}
    Path(model, "tekken.json").write_text(json.dumps(tokenizer))


def as_part(image):
    file = BytesIO()
    image.save(file, "png")
    url = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def check_chat(llm, model):
    """Neither processor resizes these pictures, which they would do in different ways."""
    pictures = [picture(40, 24, seed=1), picture(16, 32, seed=2)]
    content = [*map(as_part, pictures), {"type": "text", "text": "Compare them."}]
    params = greedy_params(1, prompt_logprobs=0)
    [result] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    tokens = result.prompt_token_ids
    assert tokens.count(IMAGE_TOKEN) == 5 * 3 + 2 * 4

    pixels = _processor(model).image_processor(pictures, patch_size=8, return_tensors="pt")
    with torch.inference_mode():
        logits = reference_model(model)(torch.tensor([tokens]), **pixels).logits[0]
    expected = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    rows = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
    ours = torch.tensor([row[token].logprob for token, row in rows])
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)


def test_a_chat_with_two_images_has_transformers_logprobs(engine, tmp_path):
    model = save_in_both_formats(tmp_path)
    with engine(model, skip_tokenizer_init=False, max_model_len=256) as running:
        config = running.llm.llm_engine.model_config
        assert config.architecture == "PixtralForConditionalGeneration"
        check_chat(running.llm, model)
