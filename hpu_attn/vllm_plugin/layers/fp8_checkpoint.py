"""Brings the tensors of an FP8 checkpoint into one layout, whichever tool wrote them.

In that layout each matrix is a module of its own, with `weight`, `weight_scale` and perhaps
`input_scale`. Its `weight_scale` is [rows, blocks of columns], also where the checkpoint has one
scale for many rows. So the scales stay with their rows when vLLM joins, cuts or reorders those.

The weights are also brought within the device's range here, while they are on the host. A Gaudi 2
reads 256 and above as Inf or NaN.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts

from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.device.registry import device_for
from hpu_attn.ops.fp8 import Fp8Weight, halved, needs_halving
from hpu_attn.vllm_plugin.layers.text_model import TextModel
from hpu_attn.vllm_plugin.translation.config import options_of
from hpu_attn.vllm_plugin.translation.quantization import fp8_blocks, has_static_inputs
from hpu_attn.vllm_plugin.versions.expert_names import expert_names

Weights = Iterable[tuple[str, Tensor]]

# The publishers' names for the tensors of a matrix. A scale always multiplies, "inv" or not.
_ROLES = {
    "weight": "weight",
    "weight_scale": "weight_scale",
    "weight_scale_inv": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale",
    "qscale_weight": "weight_scale",
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "act_scale": "input_scale",
    "qscale_act": "input_scale",
}
# One tensor for all of a layer's experts. The last two names are Granite's.
_STACKED = re.compile(
    r"(?P<module>(?P<layer>.*)\.(?:experts\.(?:gate_up|down)_proj|(?<=_moe\.)(?:in|out)put_linear))"
    r"(?:[._](?P<end>\w+))?"
)
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_GATE_AND_UP = ("experts.gate_up_proj", "input_linear")
# These and the vision towers are served unquantized, also where a checkpoint has them quantized.
_WIDENED = re.compile(
    r"(^|\.)(lm_head|embed_tokens|router|router\.layer|gate|gate\.wg|shared_expert_gate)$"
)
# In Mistral's own format vLLM reorders the rows of Q and K, and their scales only by this name.
_MISTRALS_ROTATED = re.compile(r"layers\.\d+\.attention\.w[qk]")


class _Experts(NamedTuple):
    """What the model's own loader calls an expert's matrices, and the size of their input."""

    gate: str
    up: str
    down: str
    hidden_size: int
    take_fp8: bool  # vLLM builds those of a few families, such as FlexOlmo, without quantization.


class _Matrix(NamedTuple):
    """What its scales need to know of a weight that has been passed on."""

    dtype: torch.dtype
    shape: torch.Size  # as the checkpoint has it


def fp8_reader(model: nn.Module, config: VllmConfig) -> Callable[[Weights], Weights]:
    """Give what turns the checkpoint's tensors into those that the model's loader takes."""
    experts = _experts_of(model, config.model_config.hf_text_config.model_type)
    profile = options_of(config, device_for(config.device_config.device)).profile
    return _Reader(config.model_config, experts, halves=needs_halving(fp8_max(profile))).read


def is_widened(module: str, experts_are_quantized: bool = True) -> bool:
    """Whether the module of this name is served unquantized, however a checkpoint stores it."""
    if not experts_are_quantized and _OF_ONE_EXPERT.search(module):
        return True
    return bool(_WIDENED.search(module)) or TextModel.is_in_a_tower(module)


def _experts_of(model: nn.Module, model_type: str) -> _Experts | None:
    for layer in model.modules():
        if isinstance(layer, RoutedExperts):
            gate, up, down = expert_names(layer, model_type)
            take_fp8 = layer.quant_config is not None
            return _Experts(gate, up, down, layer.moe_config.hidden_dim, take_fp8)
    return None


class _Reader:
    """A scale may lie in an earlier file than its weight, and then waits for it."""

    def __init__(self, model: Any, experts: _Experts | None, halves: bool) -> None:
        self._halves = halves
        self._blocks = fp8_blocks(model)
        self._experts = experts
        self._needed = ["weight_scale"]
        if has_static_inputs(model):
            self._needed.append("input_scale")
        # Llama 4 stacks [inputs, outputs]. Elsewhere the shape tells, as it does in transformers.
        self._stacks_transposed = model.hf_text_config.model_type == "llama4_text"
        self._matrices: dict[str, _Matrix] = {}  # Each of these goes by the module's name.
        self._waiting: dict[str, list[tuple[str, Tensor]]] = {}
        self._to_widen: dict[str, Tensor] = {}
        self._found: set[tuple[str, str]] = set()  # modules and roles
        self._spellings: dict[str, str] = {}  # the checkpoint's name for each role

    def read(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            module, end = _split(name)
            role = _ROLES.get(end)
            if role is None or module.endswith("_fake_quantizer"):  # Those are Mistral's KV scales.
                yield name, tensor
                continue
            self._found.add((module, role))
            if role == "weight":
                yield from self._weight(module, name, tensor)
            else:
                self._spellings[role] = name.removeprefix(module)
                self._waiting.setdefault(module, []).append((name, tensor))
            if module in self._matrices:
                for scale_name, scale in self._waiting.pop(module, ()):
                    yield from self._scale(module, scale_name, scale)
        self._refuse_missing_scales()

    def _weight(self, module: str, name: str, weight: Tensor) -> Weights:
        self._matrices[module] = _Matrix(weight.dtype, weight.shape)
        if weight.dtype != FP8:
            yield name, weight
            return
        if self._is_widened(module):
            self._to_widen[module] = weight
            return
        if self._halves:
            weight = halved(weight)
        if _STACKED.fullmatch(module):
            yield from self._unstacked(module, "weight", self._upright(module, weight))
        else:
            yield name, weight

    def _is_widened(self, module: str) -> bool:
        return is_widened(module, self._experts is None or self._experts.take_fp8)

    def _scale(self, module: str, name: str, scale: Tensor) -> Weights:
        matrix = self._matrices[module]
        if matrix.dtype != FP8:
            raise InputError(
                f"Its checkpoint has {name}, but the weight that it scales is {matrix.dtype} and "
                f"not {FP8}."
            )
        if not (scale.is_floating_point() and scale.float().isfinite().all()):
            raise InputError(f"Its checkpoint's {name} does not consist of finite floats.")
        if _ROLES[_split(name)[1]] == "input_scale":
            yield from self._input_scale(module, name, scale.float())
        else:
            yield from self._weight_scale(module, name, scale.float())

    def _input_scale(self, module: str, name: str, scale: Tensor) -> Weights:
        matrices = self._matrices[module].shape[:-2].numel()
        if scale.numel() not in (1, matrices):
            raise InputError(f"Its checkpoint's {name} has the shape {[*scale.shape]}.")
        if _STACKED.fullmatch(module):
            yield from self._unstacked(module, "input_scale", scale.flatten().expand(matrices))
        elif not self._is_widened(module):
            yield f"{module}.input_scale", scale.reshape(())

    def _weight_scale(self, module: str, name: str, scale: Tensor) -> Weights:
        shape = self._matrices[module].shape
        if self._halves and not self._is_widened(module):
            scale = scale * 2
        if _STACKED.fullmatch(module):
            by_row = self._stacked_scales(module, name, scale)
            yield from self._unstacked(module, "weight_scale", by_row)
            return
        by_row, block_width = self._by_row(name, scale, shape)
        if module in self._to_widen:
            factors = by_row if block_width else by_row.squeeze(-1)
            weight = Fp8Weight(self._to_widen.pop(module), factors, block_width)
            yield f"{module}.weight", weight.dense(torch.float32)
        elif _MISTRALS_ROTATED.fullmatch(module):
            yield f"{module}.qscale_weight", by_row
        else:
            yield f"{module}.weight_scale", by_row

    def _by_row(self, name: str, scale: Tensor, shape: torch.Size) -> tuple[Tensor, int | None]:
        """One matrix's scales as [rows, blocks of columns], and the width of such a block."""
        rows, columns = shape
        for height, width in self._blocks:
            if scale.shape == (ceil_div(rows, height), ceil_div(columns, width)):
                return scale.repeat_interleave(height, 0)[:rows], width
        if scale.numel() == 1:
            return scale.reshape(1, 1).repeat(rows, 1), None
        if scale.shape in ((rows,), (rows, 1)):
            return scale.reshape(rows, 1), None
        raise InputError(
            f"Its checkpoint's {name} has the shape {[*scale.shape]} for a matrix of {[*shape]}, "
            "which is not one scale for the matrix, for each row, or for each of the blocks that "
            "its quantization_config names."
        )

    def _stacked_scales(self, module: str, name: str, scale: Tensor) -> Tensor:
        """[experts, rows, blocks of columns]."""
        stored = torch.empty(self._matrices[module].shape, device="meta")
        experts, rows, columns = self._upright(module, stored).shape
        if scale.numel() == 1:
            scale = scale.flatten().expand(experts)
        if len(scale) != experts:
            raise InputError(f"Its checkpoint's {name} is for {len(scale)} of {experts} experts.")
        is_by_row = scale.shape[1:] == (rows, 1)  # Some tools do not transpose those.
        if scale.dim() == 3 and not is_by_row:
            scale = self._upright(module, scale)
        if module.endswith(_GATE_AND_UP):
            if scale[0].numel() == 2 and not self._blocks:  # The gate's, and the up projection's.
                scale = scale.reshape(experts, 2).repeat_interleave(rows // 2, 1)
            elif any(rows // 2 % height for height, _ in self._blocks):
                raise InputError(f"The FP8 blocks of {module} straddle its two matrices.")
        shape = torch.Size((rows, columns))
        return torch.stack([self._by_row(name, one, shape)[0] for one in scale])

    def _upright(self, module: str, stack: Tensor) -> Tensor:
        """The experts' weights, or their scales, with the outputs before the inputs."""
        if self._experts is None:
            return stack
        _, rows, columns = self._matrices[module].shape
        hidden_size = columns if module.endswith(_GATE_AND_UP) else rows
        if self._stacks_transposed or hidden_size != self._experts.hidden_size:
            return stack.mT
        return stack

    def _unstacked(self, module: str, role: str, stack: Tensor) -> Weights:
        if self._experts is None:  # They belong to another stage of the pipeline.
            return
        layer = _STACKED.sub(r"\g<layer>", module)
        for number, tensor in enumerate(stack):
            expert = f"{layer}.experts.{number}"
            if module.endswith(_GATE_AND_UP):
                gate, up = (tensor, tensor) if role == "input_scale" else tensor.chunk(2)
                yield f"{expert}.{self._experts.gate}.{role}", gate
                yield f"{expert}.{self._experts.up}.{role}", up
            else:
                yield f"{expert}.{self._experts.down}.{role}", tensor

    def _refuse_missing_scales(self) -> None:
        missing = [
            module + self._spellings.get(role, f".{role}")
            for module, matrix in self._matrices.items()
            for role in self._needed
            if matrix.dtype == FP8 and (module, role) not in self._found
        ]
        if missing:
            others = f" and {len(missing) - 1} more scales" if len(missing) > 1 else ""
            raise InputError(f"Its checkpoint lacks {missing[0]}{others}.")


def _split(name: str) -> tuple[str, str]:
    """The module's name, and the tensor's within it."""
    if stacked := _STACKED.fullmatch(name):
        return stacked["module"], stacked["end"] or "weight"
    module, _, end = name.rpartition(".")
    # Elsewhere a plain "scale" is a parameter of a norm or a router.
    return module, "" if end == "scale" else end
