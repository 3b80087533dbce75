"""Four-bit checkpoints of tiny models as each tool writes them, and their dequantized twins."""

import json
import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests import fp8_oracle
from tests.mixtures import save_mixture
from tests.models import reference_model

CT = "compressed-tensors"
WEIGHTS = "model.safetensors"
# Every matrix of these has whole groups of 32 on each of two ranks.
DENSE = {"intermediate_size": 192, "uneven": True}
EXPERTS = {"moe_intermediate_size": 64, "num_experts": 6}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_IN_A_LAYER = re.compile(r".*\.\d+\..*\.weight")
_ROUTERS = r"(gate|router(\.\w+)?|conv1d)\.weight$"
_STACKED = re.compile(r"(?P<layer>.*\.experts)\.(?P<projection>gate_up|down)_proj")
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Twins(NamedTuple):
    """Two folders with the same model."""

    stored: str
    dequantized: str


@dataclass(frozen=True)
class Int4:
    method: str  # awq, gptq, gptq_v2 or compressed-tensors
    group_size: int = 32  # or -1 for whole rows
    symmetric: bool = False

    def described(self):
        """The quantization_config. It lists no exceptions, so only the tensors tell of those."""
        sizes = {"bits": 4, "group_size": self.group_size}
        if self.method == "awq":
            others = {"version": "gemm", "zero_point": True, "modules_to_not_convert": None}
            return {"quant_method": "awq"} | sizes | others
        if self.method != CT:
            others = {"sym": self.symmetric, "desc_act": False, "checkpoint_format": self.method}
            return {"quant_method": "gptq"} | sizes | others
        weights = {"num_bits": 4, "type": "int", "symmetric": self.symmetric, "strategy": "channel"}
        if self.group_size > 0:
            weights |= {"strategy": "group", "group_size": self.group_size, "actorder": "static"}
        return {
            "quant_method": CT,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }

    def quantize(self, weight):
        """Give the tool's tensors for a matrix by their names, and what they stand for."""
        columns = weight.shape[1]
        size = columns if self.group_size == -1 else self.group_size
        groups = weight.float().split(size, 1)
        low = torch.stack([group.amin(1) for group in groups], 1)
        high = torch.stack([group.amax(1) for group in groups], 1)
        if self.symmetric:
            high = torch.maximum(high, -low)
            low = -high
        scales = ((high - low) / 15).clamp(min=1e-4).half()
        zeros = (-low / scales).round().clamp(1, 15)
        if self.symmetric:
            zeros.fill_(8)
        group_of = torch.arange(columns) // size
        values = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 15)
        dequantized = (values - zeros[:, group_of]) * scales[:, group_of].float()
        return self._tensors(values, scales, zeros, group_of), dequantized

    def _tensors(self, values, scales, zeros, group_of):
        if self.method == "awq":
            return {
                "qweight": _words(values.T, _AWQ_ORDER),
                "qzeros": _words(zeros.T, _AWQ_ORDER),
                "scales": scales.T,
            }
        if self.method != CT:
            return {
                "qweight": _words(values).T,
                "qzeros": _words(zeros.T - (1 if self.method == "gptq" else 0)),
                "scales": scales.T,
                "g_idx": group_of.int(),
            }
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        tensors = {
            "weight_packed": pack_to_int32((values - 8).to(torch.int8), 4),
            "weight_scale": scales,
            "weight_shape": torch.tensor(values.shape),
        }
        if not self.symmetric:
            tensors["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, 0)
        return tensors


def _words(numbers, order=range(8)):
    """Each int32 takes eight neighbours of a row, in this order from its lowest bits."""
    numbers = numbers.numpy().astype(np.uint32)
    words = sum(numbers[:, column::8] << (4 * position) for position, column in enumerate(order))
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int32))


def save_int4(plain, home, form, unquantized=_ROUTERS, also=()):
    """Quantize the layers' matrices whose names lack this pattern, and those named in `also`."""
    dequantized = load_file(Path(plain, WEIGHTS))
    stored = dict(dequantized)

    def quantize(module, weight):
        tensors, result = form.quantize(weight)
        stored.update({f"{module}.{part}": tensor for part, tensor in tensors.items()})
        if form.method == "gptq":  # AutoGPTQ gives every layer a bias.
            stored.setdefault(f"{module}.bias", torch.zeros(len(weight)))
        return result

    def quantize_stack(layer, projection, stack):
        """The tools store each expert on its own. Llama 4 stacks [inputs, outputs]."""
        is_transposed = "feed_forward" in layer
        results = []
        for number, matrix in enumerate(stack.mT if is_transposed else stack):
            names = projection.split("_")
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                results.append(quantize(f"{layer}.{number}.{name}_proj", part))
        result = torch.cat(results).unflatten(0, (len(stack), -1))
        return result.mT if is_transposed else result

    for name, weight in dequantized.items():
        if (stacked := _STACKED.fullmatch(name)) and not re.search(unquantized, name):
            dequantized[name] = quantize_stack(*stacked.groups(), stored.pop(name))
        is_linear = _IN_A_LAYER.fullmatch(name) and not re.search(unquantized, name)
        if weight.dim() != 2 or not (is_linear or name in also):
            continue
        if len(weight) % 8 and form.method != CT:  # The other tools cannot pack it.
            continue
        dequantized[name] = quantize(name.removesuffix(".weight"), stored.pop(name))
    return _save_twins(plain, home, stored, dequantized, form.described())


def random_mxfp4(*shape, seed=0):
    """The blocks and scales of matrices [..., rows, columns], and transformers' reading of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(seed)
    by_block = (*shape[:-1], shape[-1] // 32)
    blocks = torch.randint(256, (*by_block, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(121, 125, by_block, generator=generator, dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def save_mxfp4(home, plain=None, **changes):
    """gpt-oss as it is published. Its experts are random in MXFP4."""
    plain = plain or save_mixture(Path(home, "plain"), "gpt-oss", **changes)
    dequantized = load_file(Path(plain, WEIGHTS))
    stored = dict(dequantized)
    for seed, name in enumerate(dequantized):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks, scales, dense = random_mxfp4(*stored.pop(name).mT.shape, seed=seed)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            dequantized[name] = dense.mT
    return _save_twins(plain, home, stored, dequantized, MXFP4)


def _save_twins(plain, home, stored, dequantized, described):
    config = json.loads(Path(plain, "config.json").read_text())
    twins = Twins(str(Path(home, "stored")), str(Path(home, "dequantized")))
    configs = config | {"quantization_config": described}, config
    for folder, tensors, fields in zip(twins, (stored, dequantized), configs, strict=True):
        shutil.copytree(plain, folder)  # There may be a processor.
        Path(folder, "config.json").write_text(json.dumps(fields))
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, Path(folder, WEIGHTS), {"format": "pt"})
    return twins


class GptOssInFp8(fp8_oracle.Checkpoint):
    """transformers on exact weights, with the inputs of the experts' products rounded to FP8."""

    def __init__(self, dequantized, maximum):
        self.form = fp8_oracle.Format(None)
        self._maximum = maximum
        self._model = reference_model.__wrapped__(dequantized)
        for layer in self._model.model.layers:
            layer.mlp.experts.forward = partial(self._biased_experts, layer.mlp.experts)

    def _biased_experts(self, module, hidden, chosen, weights):
        result = torch.zeros_like(hidden)
        hidden = self._round(hidden, hidden.abs().amax(-1, keepdim=True) / self._maximum)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            both = hidden[rows] @ module.gate_up_proj[expert] + module.gate_up_proj_bias[expert]
            inner = self._round(module._apply_gate(both), 7 * 8 / self._maximum, rows)
            down = functional.linear(inner, module.down_proj[expert].T)
            weighted = (down + module.down_proj_bias[expert]) * weights[rows, slots, None]
            result.index_add_(0, rows, weighted)
        return result


def check_bfloat16(engine, dequantized, prompt, allowed_ratio=2):
    """The prompt's logprobs stray from float32 at most so many times as far as transformers' do.

    These are medians, since rounding may flip an expert.
    """
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    [result] = engine.llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    [output] = result.outputs
    tokens = [*prompt, *output.token_ids]
    rows = zip(tokens[1:], [*result.prompt_logprobs[1:], *output.logprobs], strict=True)
    ours = torch.tensor([row[token].logprob for token, row in rows])

    @torch.inference_mode()
    def theirs(dtype):
        logits = reference_model.__wrapped__(dequantized).to(dtype)(torch.tensor([tokens])).logits
        return logits[0].float().log_softmax(-1)[range(len(ours)), tokens[1:]]

    exact = theirs(torch.float32)
    allowed = allowed_ratio * (theirs(torch.bfloat16) - exact).abs().median()
    for errors in (ours - exact).abs().split([len(prompt) - 1, len(output.token_ids)]):
        limit = allowed if len(errors) > 10 else 3 * allowed  # A few have a noisy median.
        assert errors.median() <= limit, f"Logprobs are off by {errors.median()}, not {limit}."
