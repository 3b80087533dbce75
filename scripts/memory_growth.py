"""Show that a CPU engine's memory stays flat while its steps take ever new numbers of tokens.

oneDNN builds a kernel for each shape of a product and keeps it. The model is random, with one layer
of SmolLM2-135M's sizes: further layers would share its kernels. Run it from the root of a checkout:
.venv/bin/python -m scripts.memory_growth
"""

import argparse
import random
import sys
import tempfile
import time

from hpu_attn.device.registry import device_for
from hpu_attn.vllm_plugin.launch import Engine, offline_engine
from tests.engines import greedy
from tests.models import random_prompts, save_tiny_model

SMOLLM2_LAYER = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
}
MOST_GROWTH_MIB = 100
LONGEST_PROMPT, MOST_AT_ONCE = 256, 8


def send(engine: Engine, requests: int) -> None:
    dice = random.Random(0)
    while requests:
        count = min(requests, dice.randint(1, MOST_AT_ONCE))
        lengths = [dice.randint(1, LONGEST_PROMPT) for _ in range(count)]
        greedy(engine, random_prompts(lengths, seed=requests), 4)
        requests -= count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    memory = device_for("cpu").memory
    options = {"dtype": args.dtype, "skip_tokenizer_init": True, "num_gpu_blocks_override": 256}
    with (
        tempfile.TemporaryDirectory() as folder,
        offline_engine(save_tiny_model(folder, **SMOLLM2_LAYER), "cpu", **options) as engine,
    ):
        # The largest step comes first, so that its temporaries do not count as growth.
        greedy(engine, random_prompts([LONGEST_PROMPT] * MOST_AT_ONCE), 4)
        before, started = memory.in_use(), time.process_time()
        send(engine, args.requests)
        growth, seconds = (memory.in_use() - before) / 2**20, time.process_time() - started
    print(f"{args.requests} requests in {args.dtype}: {growth:+.0f} MiB, {seconds:.1f} s of CPU")
    if growth > MOST_GROWTH_MIB:
        print(f"FAILED: memory grew by over {MOST_GROWTH_MIB} MiB")
    return int(growth > MOST_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
