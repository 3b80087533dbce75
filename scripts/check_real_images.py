"""Ask SmolVLM-256M about a picture through the OpenAI client, and hold it against transformers.

In float32 the server must give transformers' prompt, answer and logprobs. It takes about two
minutes on one core: python -m scripts.check_real_images
"""

import sys

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.image_hosts import data_url, saved
from tests.servers import serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe the picture in one sentence."}
MOST_TOKENS = 24
TOLERANCE = 2e-3  # of a logprob, as for the tiny models


def shapes() -> Image.Image:
    """The processor makes four tiles and a thumbnail of it."""
    picture = Image.new("RGB", (800, 200), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((120, 20, 280, 180), "red")
    draw.rectangle((520, 20, 680, 180), "blue")
    return picture


def served_reply():
    image = {"type": "image_url", "image_url": {"url": data_url(saved(shapes()))}}
    with serving(MODEL, "--dtype", "float32", flags={"HPU_ATTN_DEVICE": "cpu"}) as server:
        client = server.client().with_options(timeout=1800)
        return client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": [image, QUESTION]}],
            temperature=0,
            max_tokens=MOST_TOKENS,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )


def reference() -> tuple[list[int], list[int], torch.Tensor]:
    """Give transformers' prompt, its greedy answer, and the logprobs of that answer."""
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image", "image": shapes()}, QUESTION]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    result = model.generate(
        **inputs, max_new_tokens=MOST_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    answer = result.sequences[0, len(prompt) :].tolist()
    return prompt, answer, torch.cat(result.logits).log_softmax(-1).amax(-1)


def main() -> int:
    reply = served_reply()
    [choice] = reply.choices
    print(f"After {reply.usage.prompt_tokens} tokens the server says {choice.message.content!r}.")
    prompt, answer, logprobs = reference()
    if reply.prompt_token_ids != prompt or choice.token_ids != answer:
        print(f"It has {reply.prompt_token_ids} and {choice.token_ids},")
        print(f"but transformers has {prompt} and {answer}.")
        return 1
    ours = torch.tensor([token.logprob for token in choice.logprobs.content])
    error = (ours - logprobs).abs().max().item()
    print(f"Those {len(answer)} tokens are transformers', with logprobs within {error:.1e}.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
