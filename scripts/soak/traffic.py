"""The soak's requests. Each is drawn from its number, and holds its answer against transformers."""

import random
from dataclasses import dataclass, field

import openai
import torch

from tests.image_hosts import data_url, saved
from tests.images import picture, prompt_with, reference_with_images
from tests.models import random_prompts, reference_logprobs
from tests.pooling import POSITIONS, reference_embedding

MODEL_NAME = "soaked"
IMAGE_FAMILY = "Qwen3-VL"
TOP_K = 3
# Some requests allow only these tokens, so that a random head's drafts are often right.
FEW_TOKENS = [20, 57, 122, 200]


@dataclass
class Completion:
    prompt: list[int]
    length: int
    sampled: bool = False
    stream: bool = False
    cancel_after: int | None = None
    allowed: list[int] | None = None
    output: list[int] = field(default_factory=list)

    @classmethod
    def numbered(cls, number: int) -> "Completion":
        dice = random.Random(number)
        [prefix] = random_prompts([dice.choice([0, 24, 64])], seed=number % 5)
        [rest] = random_prompts([dice.randint(1, 100)], seed=1000 + number)
        length = dice.randint(1, 80)
        stream = dice.random() < 0.5
        cancel_after = dice.randint(1, length) if stream and dice.random() < 0.3 else None
        sampled = dice.random() < 0.3
        allowed = FEW_TOKENS if dice.random() < 0.3 else None
        return cls(prefix + rest, length, sampled, stream, cancel_after, allowed)

    async def send(self, client: openai.AsyncOpenAI) -> None:
        extras = {"ignore_eos": True, "return_token_ids": True, "top_k": TOP_K}
        reply = await self.create(
            client,
            model=MODEL_NAME,
            max_tokens=self.length,
            temperature=float(self.sampled),
            seed=self.length if self.length % 2 else None,
            stream=self.stream,
            extra_body=extras | {"allowed_token_ids": self.allowed},
        )
        if not self.stream:
            self.output = reply.choices[0].token_ids
            return
        async with reply:
            async for chunk in reply:
                # A chat's first chunk has only the role.
                self.output += getattr(chunk.choices[0], "token_ids", None) or []
                if self.cancel_after and len(self.output) >= self.cancel_after:
                    return

    async def create(self, client: openai.AsyncOpenAI, **fields):
        return await client.completions.create(prompt=self.prompt, **fields)

    def logprobs(self, reference: str) -> torch.Tensor:
        """Give transformers' after each token of the prompt and of the output but its last."""
        return reference_logprobs(reference, self.prompt + self.output[:-1])

    def is_right(self, reference: str) -> bool:
        count = len(self.output)
        if not (self.cancel_after or self.length) <= count <= self.length:
            return False
        logprobs = self.logprobs(reference)[-count:]
        choices = logprobs
        if self.allowed:
            if not set(self.output) <= set(self.allowed):
                return False
            choices = logprobs[:, self.allowed]
        least = choices.topk(TOP_K if self.sampled else 1).values[:, -1]
        # Among so many tokens, a few tie to within float32's rounding.
        return bool((logprobs[range(count), self.output] >= least - 1e-3).all())


class ChatWithPictures(Completion):
    """Its prompt chooses up to two pictures, and some words. Half of the pictures recur."""

    def pictures(self) -> list:
        dice = random.Random(str(self.prompt))
        seeds = [dice.randrange(dice.choice([8, 10**6])) for _ in range(dice.randint(0, 2))]
        return [picture(16 + 8 * (seed % 5), 16 + 8 * (seed % 3), seed) for seed in seeds]

    def words(self) -> str:
        return prompt_with(IMAGE_FAMILY, len(self.prompt) // 2 + 1, seed=self.prompt[0])["prompt"]

    async def create(self, client: openai.AsyncOpenAI, **fields):
        urls = [data_url(saved(image)) for image in self.pictures()]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        parts.append({"type": "text", "text": self.words()})
        messages = [{"role": "user", "content": parts}]
        return await client.chat.completions.create(messages=messages, **fields)

    def logprobs(self, reference: str) -> torch.Tensor:
        prompt = prompt_with(IMAGE_FAMILY, *self.pictures())
        prompt["prompt"] += self.words()
        _, logprobs = reference_with_images(reference, prompt, self.output[:-1])
        return logprobs


@dataclass
class Embeddings:
    prompts: list[list[int]]
    vectors: list[list[float]] = field(default_factory=list)
    cancel_after = None

    @classmethod
    def numbered(cls, number: int) -> "Embeddings":
        dice = random.Random(number)
        lengths = [dice.randint(1, POSITIONS) for _ in range(dice.randint(1, 4))]
        return cls(random_prompts(lengths, seed=number))

    async def send(self, client: openai.AsyncOpenAI) -> None:
        reply = await client.embeddings.create(model=MODEL_NAME, input=self.prompts)
        self.vectors = [item.embedding for item in reply.data]

    def is_right(self, reference: str) -> bool:
        if len(self.vectors) != len(self.prompts):
            return False
        states = torch.stack([reference_embedding(reference, x, "CLS") for x in self.prompts])
        expected = torch.nn.functional.normalize(states, dim=1)
        return torch.allclose(torch.tensor(self.vectors), expected, atol=2e-4, rtol=0)
