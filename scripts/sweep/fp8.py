"""Holds FP8 checkpoints of each family against transformers with the dequantized weights.

python -m scripts.sweep.fp8 [--model-impl transformers] [MODEL_TYPE ...]

Activations are not rounded in these layouts, so the bound is that of an unquantized model.
"""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hpu_attn.vllm_plugin.launch import offline_engine
from scripts.sweep import trial
from scripts.sweep.table import print_sweep
from scripts.sweep.trial import Outcome

WEIGHTS = "model.safetensors"
_BLOCK = (8, 24)
_IN_A_LAYER = re.compile(r".*\.\d+\..*\.weight|.*\.experts\.(gate_up|down)_proj")
_UNQUANTIZED = re.compile(r"(gate|router(\.\w+)?|conv1d)\.weight$")


@dataclass(frozen=True)
class Layout:
    """Its list of exceptions is empty, so the tensors alone tell which layers are in FP8."""

    described: dict  # the quantization_config
    scale_suffix: str
    block: tuple[int, int] | None  # or else each row has a scale


_CHANNELS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
BY_BLOCK = Layout(
    described={"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": _BLOCK},
    scale_suffix="_scale_inv",
    block=_BLOCK,
)
BY_CHANNEL = Layout(
    described={
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _CHANNELS}},
    },
    scale_suffix="_scale",
    block=None,
)


def quantize(plain, home, layout, also=()):
    """Writes the checkpoint in FP8 and dequantized, and gives those two folders.

    The matrices in the stack's layers are quantized, and those whose names end with one of `also`.
    """
    config = json.loads(Path(plain, "config.json").read_text())
    dequantized = load_file(Path(plain, WEIGHTS))
    stored = dict(dequantized)
    for name, weight in dequantized.items():
        is_linear = _IN_A_LAYER.fullmatch(name) and not _UNQUANTIZED.search(name)
        if weight.dim() not in (2, 3) or not (is_linear or name.endswith(also)):
            continue
        if config["model_type"] == "gpt2":  # It has Conv1D layers, which no tool quantizes.
            continue
        is_llama4_stack = weight.dim() == 3 and config["model_type"].startswith("llama4")
        is_qwen_stack = weight.dim() == 3 and config["model_type"] == "qwen3_vl_moe"
        values, scales, product = _rounded(weight.mT if is_llama4_stack else weight, layout.block)
        dequantized[name] = product.mT if is_llama4_stack else product
        if is_llama4_stack or is_qwen_stack:  # These are published as [experts, inputs, outputs].
            values, scales = values.mT, scales.mT
        stored[name] = values
        stored[name + layout.scale_suffix] = scales
    described = {"quantization_config": layout.described}
    return (
        _save(Path(home, "stored"), stored, config | described),
        _save(Path(home, "dequantized"), dequantized, config),
    )


def _rounded(weight, block):
    """The FP8 numbers, a scale for each block, and what the two stand for."""
    rows, columns = weight.shape[-2:]
    height, width = block or (1, columns)
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = peaks / 448
    each = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    values = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


def _save(folder, tensors, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / WEIGHTS)
    return str(folder)


def sweep_family(family, home, **arguments):
    """The outcome of each layout. `arguments` go to vLLM."""
    plain = family.save(home / "plain")
    if family.is_multimodal:
        arguments["language_model_only"] = True
    outcomes = {}
    for name, layout in {"by block": BY_BLOCK, "by channel": BY_CHANNEL}.items():
        stored, dequantized = quantize(plain, home / name, layout)
        outcomes[name] = trial.hold(stored, family.load(dequantized), **arguments)
    return outcomes | {"--quantization fp8": _converted(plain, arguments)}


def _converted(folder, arguments):
    """Its activations are rounded, so this shows only that it starts and runs."""
    try:
        with offline_engine(
            folder, "cpu", **trial.ENGINE | arguments, quantization="fp8"
        ) as engine:
            engine.generate([{"prompt_token_ids": trial.random_tokens(9)}], max_tokens=2)
    except Exception as error:
        return trial.outcome_of(error)
    finally:
        trial.leave_no_process_group()
    return Outcome("runs", "")


if __name__ == "__main__":
    sys.exit(print_sweep(sweep_family, __doc__))
