"""Embed texts of mixed lengths on the CPU, with our offline engine and with transformers.

transformers gets the texts sorted by length, in padded batches of each of several sizes. Both sides
tokenize, run in float32 with the same threads, and take turns. The exit status is 1 if the
embeddings differ, or if we are slower than transformers at its best batch size.
Run it from the root of a checkout: .venv/bin/python -m scripts.bench_embeddings
"""

import argparse
import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hpu_attn.tools.bench.serving import text_tokens
from hpu_attn.vllm_plugin.launch import Engine, offline_engine
from tests.pooling import MINILM

NUM_TEXTS = 256
SHORTEST = 8
LONGEST = 248  # The model takes 256 tokens, and a text may gain a few when it is read again.
BATCH_SIZES = (4, 8, 16, 32, 64)  # Sentence Transformers takes 32 by default.
MOST_DIFFERENCE = 1e-5
OURS = "hpu_attn"
Embed = Callable[[list[str]], Tensor]


def mixed_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Cut passages out of Python's manual. Their lengths are even on a logarithmic scale."""
    tokens = text_tokens(MINILM, 10_000)[1:]
    generator = random.Random(0)
    texts = []
    for _ in range(NUM_TEXTS):
        length = round(math.exp(generator.uniform(math.log(SHORTEST), math.log(LONGEST))))
        start = generator.randrange(len(tokens) - length)
        texts.append(tokenizer.decode(tokens[start : start + length]))
    return texts


def by_our_engine(engine: Engine, texts: list[str]) -> Tensor:
    outputs = engine.llm.embed(texts, use_tqdm=False)
    return torch.tensor([output.outputs.embedding for output in outputs])


@torch.inference_mode()
def by_transformers(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int, texts: list[str]
) -> Tensor:
    inputs = tokenizer(texts).input_ids
    order = sorted(range(len(texts)), key=lambda i: len(inputs[i]))
    embeddings = torch.empty(len(texts), model.config.hidden_size)
    for start in range(0, len(texts), batch_size):
        chosen = order[start : start + batch_size]
        batch = tokenizer.pad({"input_ids": [inputs[i] for i in chosen]}, return_tensors="pt")
        states = model(**batch).last_hidden_state
        sums = (states * batch.attention_mask[:, :, None]).sum(1)
        embeddings[chosen] = torch.nn.functional.normalize(sums)
    return embeddings


def median_seconds(sides: dict[str, Embed], texts: list[str], rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, embed in sides.items():
            started = time.perf_counter()
            embed(texts)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds {args.rounds} must be at least 1.")

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = AutoModel.from_pretrained(MINILM, dtype=torch.float32, add_pooling_layer=False)
    texts = mixed_texts(tokenizer)
    with offline_engine(MINILM, "cpu") as engine:
        sides: dict[str, Embed] = {OURS: partial(by_our_engine, engine)}
        for size in BATCH_SIZES:
            name = f"transformers, batches of {size}"
            sides[name] = partial(by_transformers, model, tokenizer, size)
        # These runs also warm both sides up.
        expected = by_transformers(model, tokenizer, BATCH_SIZES[0], texts)
        difference = (by_our_engine(engine, texts) - expected).abs().max().item()
        seconds = median_seconds(sides, texts, args.rounds)

    ours = seconds[OURS]
    num_tokens = sum(map(len, tokenizer(texts).input_ids))
    print(f"{len(texts)} texts, {num_tokens:,} tokens, {torch.get_num_threads()} threads")
    rows = [(name, taken, len(texts) / taken, taken / ours) for name, taken in seconds.items()]
    columns = ["", "seconds", "texts/s", "time over ours"]
    print(tabulate(rows, columns, tablefmt="github", floatfmt=("", ".2f", ".0f", ".2f")))
    print(f"The embeddings differ by at most {difference:.1e}.")
    is_right = difference <= MOST_DIFFERENCE
    return 0 if is_right and ours == min(seconds.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
