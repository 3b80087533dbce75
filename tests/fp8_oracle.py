"""FP8 checkpoints of tiny models, and transformers with their weights and their rounding."""

import heapq
import json
import random
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.models import reference_model, save_tiny_model

FP8, BLOCK, TOP = torch.float8_e4m3fn, (16, 24), 5
CT = "compressed-tensors"
QWEN3_MOE = {"kind": "qwen3_moe", "head_dim": 16, "moe_intermediate_size": 32}
QWEN3_MOE |= {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
_QUANTIZED = re.compile(r"(.*\.(?:\w+_proj\w*|w[123]))\.weight")
_STACKED = re.compile(r"(.*_moe\.(?:input|output)_linear)\.weight")  # Granite's experts
_CUT_BY_COLUMN = ("o_proj", "out_proj", "down_proj", "w2")  # under tensor parallelism
_JOINED = r"(q|k|v|q_a|kv_a)_proj(_with_mqa)?$|(gate|up)_proj$"
_JOINED_IN_GATED_DELTA = (r"in_proj_(qkv|z)$", r"in_proj_[ab]$")
_NEAR = 1e-5  # Of a row's peak. Float32 sums in another order differ by less.


@dataclass(frozen=True)
class Format:
    method: str  # fp8 or compressed-tensors, or None for a checkpoint that is converted at load
    weights: str = "channel"  # tensor, channel or block
    inputs: str = "dynamic"  # static, dynamic or None
    kv: bool = False
    ignore: tuple = ()
    block: tuple = BLOCK

    def described(self):
        """The quantization_config."""
        ignore = ["lm_head", *self.ignore, *(f"model.layers.{n}.mlp.gate" for n in range(4))]
        if self.method == "fp8":
            block = {"weight_block_size": self.block} if self.weights == "block" else {}
            others = {"activation_scheme": self.inputs, "ignored_layers": ignore}
            return {"quant_method": "fp8"} | others | block
        static = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor"}
        block = self.block if self.weights == "block" else None
        inputs = {"static": static, "dynamic": static | {"strategy": "token", "dynamic": True}}
        group = {
            "targets": ["Linear"],
            "weights": static | {"strategy": self.weights, "block_structure": block},
            "input_activations": inputs.get(self.inputs),
        }
        return {
            "quant_method": CT,
            "format": "float-quantized",
            "config_groups": {"group_0": group},
            "ignore": ignore,
            "kv_cache_scheme": static if self.kv else None,
        }


def _rounded_in_blocks(weight, height, width, maximum=448):
    """The FP8 numbers, a scale for each block, and each number's scale."""
    blocks = [[x.abs().max() for x in rows.split(width, 1)] for rows in weight.split(height)]
    scales = torch.tensor(blocks) / maximum
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    return (weight / each).clamp(-maximum, maximum).to(FP8), scales, each


def _rounded_by_row(weight, maximum):
    scales = weight.abs().amax(1, keepdim=True) / maximum
    return (weight / scales).clamp(-maximum, maximum).to(FP8).float() * scales


class Checkpoint:
    """Saves a checkpoint in `folder`, and knows what a device of this `maximum` makes of it.

    It quantizes the model in the folder `plain`, or else a tiny one of this `kind`.
    """

    def __init__(
        self,
        home,
        form,
        kind="llama",
        *,
        maximum=448,
        ranks=1,
        keeps_blocks=False,
        plain=None,
        load=reference_model,
        **changes,
    ):
        self.form, self._maximum, self._ranks = form, maximum, ranks
        self.expert_ranks = changes.pop("expert_ranks", ranks)
        self._widened = not form.inputs or (form.weights == "block" and keeps_blocks)
        self._shrinks, self._generator = 1 + (maximum < 448), random.Random(0)
        self._input_scales, self.kv_scales, self._rounded = {}, [], set()
        plain = Path(plain or save_tiny_model(home / "plain", kind, uneven=True, **changes))
        config = json.loads((plain / "config.json").read_text())
        served = load_file(plain / "model.safetensors")
        stored = dict(served)
        for key, weight in served.items():
            if (match := _QUANTIZED.fullmatch(key)) and match[1] not in form.ignore:
                served[key] = self._quantize(match[1], weight, stored)
            elif match := _STACKED.fullmatch(key):
                served[key] = self._quantize_stack(match[1], weight, stored)
        for layer in range(config["num_hidden_layers"] if form.kv else 0):
            self.kv_scales.append([self._some_scale(5), self._some_scale(4)])
            for name, scale in zip("kv", self.kv_scales[-1], strict=True):
                stored[f"model.layers.{layer}.self_attn.{name}_scale"] = scale
        described = {"quantization_config": form.described()} if form.method else {}
        for name, tensors, more in (("stored", stored, described), ("served", served, {})):
            (home / name).mkdir()
            (home / name / "config.json").write_text(json.dumps(config | more))
            save_file(tensors, home / name / "model.safetensors", {"format": "pt"})
        self.folder, self.served = str(home / "stored"), served
        self.arguments = {} if form.method else {"quantization": "fp8"}
        if form.kv and form.method == "fp8":  # The other format asks for the cache itself.
            self.arguments["kv_cache_dtype"] = "fp8"
        self._model = load(str(home / "served"))
        for name, module in self._model.named_modules() if not self._widened else ():
            if name in self._rounded and "kv_b" not in name:  # MLA absorbs that one's weight.
                module.register_forward_pre_hook(partial(self._before_linear, name))
            elif name.endswith(".experts"):
                module.forward = partial(self._experts, name, module)

    def _some_scale(self, peak):
        """Each is different, and the largest numbers saturate."""
        return torch.tensor(peak * self._generator.uniform(0.6, 1.4) / 448)

    def _quantize(self, name, weight, stored):
        """Stores the layer, and returns the weight as it is served."""
        form, columns = self.form, weight.shape[1]
        self._rounded.add(name)
        if form.method:
            size = {"tensor": weight.shape, "channel": (1, columns), "block": form.block}
            values, scales, each = _rounded_in_blocks(weight, *size[form.weights])
            suffix = "_inv" if (form.method, form.weights) == ("fp8", "block") else ""
            scales = scales.view(()) if form.weights == "tensor" else scales
            stored |= {f"{name}.weight": values, f"{name}.weight_scale{suffix}": scales}
            weight = (values.float() / self._shrinks).to(FP8).float() * (each * self._shrinks)
        if form.inputs == "static":
            scale = self._some_scale(8 if name.endswith(_CUT_BY_COLUMN) else 2.5)
            if ".experts." in name and not name.endswith(_CUT_BY_COLUMN):
                scale = self._input_scales.get(name.rpartition(".")[0], scale)  # as its twin's
                self._input_scales[name.rpartition(".")[0]] = scale
            stored[f"{name}.input_scale"], self._input_scales[name] = scale.clone(), scale
        if not form.method or (form.weights == "block" and not self._widened):
            shares = weight.chunk(self._cuts(name), 1)
            weight = torch.cat([_rounded_by_row(share, self._maximum) for share in shares], 1)
        return weight

    def _quantize_stack(self, name, stack, stored):
        experts = [{} for _ in stack]
        served = [self._quantize(name, *pair) for pair in zip(stack, experts, strict=True)]
        stored |= {key: torch.stack([expert[key] for expert in experts]) for key in experts[0]}
        return torch.stack(served)

    def _cuts(self, name):
        ranks = self.expert_ranks if ".experts." in name else self._ranks
        return ranks if name.endswith(_CUT_BY_COLUMN) else 1

    def _before_linear(self, name, module, inputs):
        joined = re.search(_JOINED, name)
        stem = name[: joined.start()] if joined else None
        pattern = re.escape(stem) + f"({_JOINED})" if joined else re.escape(name)
        for pair in _JOINED_IN_GATED_DELTA:
            if found := re.search(pair, name):
                pattern = re.escape(name[: found.start()]) + pair
        rounded = self._round_input(inputs[0].flatten(0, -2), pattern, self._cuts(name))
        return rounded.view(inputs[0].shape)

    def _experts(self, name, module, x, chosen, weights):
        result = torch.zeros_like(x)
        stem = re.escape(name.partition(".mlp.")[0]) + r"\.\w+\.experts"
        x = self._round_input(x, stem + r"\.\d+", 1)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            gate, up = functional.linear(x[rows], module.gate_up_proj[expert]).chunk(2, -1)
            pattern = rf"{stem}\.{expert}\.(down_proj|w2)"
            inner = self._round_input(module.act_fn(gate) * up, pattern, self.expert_ranks, rows)
            down = functional.linear(inner, module.down_proj[expert])
            result.index_add_(0, rows, (down * weights[rows, slots, None]).to(x.dtype))
        return result

    def _round_input(self, x, pattern, cuts, positions=None):
        """Layers that vLLM joins, whose names match `pattern`, take the largest static scale."""
        static = [s for name, s in self._input_scales.items() if re.fullmatch(pattern, name)]
        assert bool(static) == (self.form.inputs == "static")
        shares = []
        for share in x.chunk(cuts, -1):
            peak = share.abs().amax(-1, keepdim=True).clamp(min=1e-30)  # The pad token is zeros.
            scale = max(static) * self._shrinks if static else peak / self._maximum
            shares.append(self._round(share, scale, positions))
        return torch.cat(shares, -1)

    def _round(self, x, scale, positions=None):
        """[tokens, channels] to three bits of mantissa. Notes the numbers that lie near a tie."""
        scaled = (x.double() / scale).clamp(-self._maximum, self._maximum)
        step = (scaled.abs().log2().floor().clamp(min=-6) - 3).exp2()
        steps = scaled / step
        distance = (steps - steps.floor() - 0.5).abs() * step / scaled.abs().amax(-1, True)
        rounded = steps.round()
        for row, column in (distance < _NEAR).nonzero().tolist():
            number = scaled[row, column].item()
            position = row if positions is None else positions[row].item()
            self._ties.setdefault(number, (position, distance[row, column].item()))
            if number in self._flipped:
                rounded[row, column] += (steps - rounded)[row, column].sign()
        return (rounded * step * scale).to(x.dtype)

    def logprobs(self, tokens, flipped=frozenset(), **pictures):
        """[tokens, vocabulary]. The numbers in `flipped` are rounded to their other neighbour."""
        from transformers import DynamicCache

        self._flipped, self._ties = flipped, {}
        cache = DynamicCache() if self.form.kv else None

        def rounded(keys, values, layer, *_, **others):  # [1, heads, tokens, head_size]
            return [
                self._round(x[0].transpose(0, 1).flatten(1), scale * 448 / self._maximum)
                .view(len(tokens), x.shape[1], -1)
                .transpose(0, 1)[None]
                for x, scale in zip((keys, values), self.kv_scales[layer], strict=True)
            ]

        if self.form.kv:
            cache.update = rounded
        with torch.inference_mode():
            logits = self._model(torch.tensor([tokens]), past_key_values=cache, **pictures).logits
        return logits[0].float().log_softmax(-1)

    def check(self, engine, prompts, count=8):
        """Each greedy token, and the likeliest logprobs beside it, are those of transformers."""
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=TOP)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.llm.generate(inputs, params, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            [output] = result.outputs
            assert len(output.token_ids) == count
            self.check_output(prompt, list(output.token_ids), output.logprobs)

    def check_output(self, prompt, output, rows, **pictures):
        """A number within float32's error of a tie may round either way, which changes all that
        follows. So the nearest ties are tried both ways, until each token has been matched.
        """
        ids = torch.tensor([list(row)[:TOP] for row in rows])
        given = torch.tensor([[x.logprob for x in row.values()][:TOP] for row in rows])
        errors = torch.full([len(output)], torch.inf)
        queue, queued = [(0.0, ())], {()}
        for _ in range(400):
            if not queue:
                break
            cost, flipped = heapq.heappop(queue)
            expected = self.logprobs(prompt + output[:-1], flipped, **pictures)[len(prompt) - 1 :]
            error = (expected.gather(1, ids) - given).abs().amax(1)
            error[expected.argmax(1) != torch.tensor(output)] = torch.inf
            if ((error < 2e-3) & (errors >= 2e-3)).any():
                cost = 0.0  # These flips are right, so the next one is looked for after them.
            errors = torch.minimum(errors, error)
            if (errors < 2e-3).all():
                return
            last = len(prompt) - 1 + (errors >= 2e-3).nonzero()[0].item()
            for number, (position, distance) in self._ties.items():
                more = tuple(sorted({*flipped, number}))
                if position <= last and more not in queued:
                    queued.add(more)
                    heapq.heappush(queue, (cost + distance, more))
        raise AssertionError(f"The logprobs after {len(prompt)} tokens differ by {errors}.")
