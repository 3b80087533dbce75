"""Measures the most memory that the CPU takes while it loads a four-bit checkpoint.

python -m scripts.loading_peak CASE

The checkpoint has random numbers in a few layers of a published model's sizes. Its vocabulary is
small, so that nearly all of it is packed. The figure is the growth of the process's anonymous
memory, which leaves out the checkpoint's pages in Linux's file cache. The status is 1 above 1.2
times the checkpoint and one more layer.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from hpu_attn.vllm_plugin.launch import offline_engine, opt_in_quietly
from tests.four_bit import CT, MXFP4, Int4

LAYERS = 4
_SMALL = {"num_hidden_layers": LAYERS, "vocab_size": 1024, "dtype": "bfloat16"}
_LLAMA_3_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN3_30B = {"model_type": "qwen3_moe", "head_dim": 128}  # The rest are transformers' defaults.
_GPT_OSS_20B = {"model_type": "gpt_oss", "num_local_experts": 32}
CASES = {
    "llama-awq": (_LLAMA_3_8B, Int4("awq", 128)),
    "llama-gptq": (_LLAMA_3_8B, Int4("gptq", 128)),
    "qwen3-moe-compressed-tensors": (_QWEN3_30B, Int4(CT, 32, symmetric=True)),
    "gpt-oss": (_GPT_OSS_20B, None),
}


def save_checkpoint(folder, fields, form):
    """Each tensor of the model has a file. `form` is None for MXFP4."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**fields, **_SMALL)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        tensors = _in_int4(name, tensor.shape, form) if form else _in_mxfp4(name, tensor.shape)
        save_file(tensors, folder / f"{name}.safetensors")
    described = form.described() if form else MXFP4
    more = {"architectures": [type(model).__name__], "quantization_config": described}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | more))


def _unquantized(shape):
    return (torch.randn(shape) / 50).bfloat16()


def _in_int4(name, shape, form):
    if name.endswith("_proj.weight"):
        modules = [name.removesuffix(".weight")]
    elif name.endswith("_proj"):  # transformers stacks the experts, and joins gate and up.
        layer, _, projection = name.rpartition(".")
        parts = projection.split("_")[:-1]
        modules = [f"{layer}.{number}.{part}_proj" for number in range(shape[0]) for part in parts]
        shape = shape[1] // len(parts), shape[2]
    else:
        return {name: _unquantized(shape)}
    tensors, _ = form.quantize(_unquantized(shape))
    return {
        f"{module}.{part}": tensor.contiguous().clone()
        for module in modules
        for part, tensor in tensors.items()
    }


def _in_mxfp4(name, shape):
    if not name.endswith("_proj"):
        return {name: _unquantized(shape)}
    experts, columns, rows = shape
    by_block = experts, rows, columns // 32
    return {
        f"{name}_blocks": torch.randint(256, (*by_block, 16), dtype=torch.uint8),
        f"{name}_scales": torch.full(by_block, 120, dtype=torch.uint8),
    }


def _anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def _sampling(growths):
    """Every millisecond, note by how much the memory has grown."""
    before = _anonymous_bytes()
    is_done = threading.Event()

    def sample():
        while not is_done.wait(0.001):
            growths.append(_anonymous_bytes() - before)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def peak_of_loading(folder):
    from hpu_attn.vllm_plugin.layers import model

    growths = []
    load = _sampling(growths)(model.load_whole_model)
    small = {"max_model_len": 128, "max_num_seqs": 1, "kv_cache_memory_bytes": 2**24}
    with (
        patch.object(model, "load_whole_model", load),
        offline_engine(str(folder), "cpu", skip_tokenizer_init=True, **small),
    ):
        return max(growths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    case = parser.parse_args().case
    opt_in_quietly("cpu")
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home)
        # Another process writes it, since loading could use again what the writing has freed.
        writer = multiprocessing.get_context("fork").Process(
            target=save_checkpoint, args=(folder, *CASES[case])
        )
        writer.start()
        writer.join()
        stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        layer = sum(file.stat().st_size for file in folder.glob("model.layers.0.*"))
        peak = peak_of_loading(folder)
    bound = 1.2 * stored + layer
    print(f"{case}: checkpoint {stored / 2**20:,.0f} MiB, peak {peak / 2**20:,.0f} MiB", end=", ")
    print(f"bound {bound / 2**20:,.0f} MiB")
    return int(peak > bound)


if __name__ == "__main__":
    sys.exit(main())
