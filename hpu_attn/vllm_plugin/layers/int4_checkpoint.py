"""Brings the int4 matrices of AWQ, GPTQ and compressed-tensors into one layout, on the host.

Each becomes one tensor named `weight`, a joined `Int4Matrix`. It has a row for each output, as an
unquantized weight does, so vLLM's loaders can join, reorder and cut it.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from math import gcd

import torch
from torch import Tensor

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.ops.int4_matrix import (
    GROUP_SIZES,
    PER_WORD,
    Int4Matrix,
    as_words,
    paired_by_column,
    served_group_size,
    unpacked,
)
from hpu_attn.vllm_plugin.translation.four_bit import Described, Format, is_symmetric, zero_offset

Weights = Iterable[tuple[str, Tensor]]

_MIDDLE = 8
_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight outputs within their word
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_ORDERS = ("g_idx", "weight_g_idx")
_ROWS_AT_ONCE = 256  # Widening and transposing take several copies of so many.


class Int4Reader:
    """A matrix's tensors may lie in several files, so each waits for the others.

    Args:
        held_experts: the ids of this rank's experts. The others are passed over.
        is_widened: says of a module's name whether it is served unquantized.
        dtype: that in which such a module is passed on.
    """

    def __init__(
        self,
        stored: Format,
        described: Described,
        held_experts: Collection[int],
        is_widened: Callable[[str], bool],
        dtype: torch.dtype,
    ) -> None:
        self._format = stored
        self._is_symmetric = is_symmetric(described)
        self._zero_offset = zero_offset(described)
        self._held_experts = held_experts
        self._is_widened = is_widened
        self._dtype = dtype
        self._parts = ["qweight", "scales", "qzeros"]
        if stored == "compressed-tensors":
            self._parts = ["weight_packed", "weight_scale"]
            if not self._is_symmetric:
                self._parts.append("weight_zero_point")

    def read(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, dict[str, Tensor]] = {}
        for name, tensor in weights:
            module, _, part = name.rpartition(".")
            if part.endswith("proj_packed") or (part in self._parts and tensor.dim() == 3):
                raise InputError(
                    f"Its checkpoint stacks int4 experts in {name}. Each needs its own."
                )
            if part in _ORDERS:
                _check_order(name, tensor)
            elif part == "bias" and _EXPERT.search(name):
                _check_zeros(name, tensor)
            elif part == "weight_zero_point" and self._is_symmetric:
                self._check_symmetry(name, _compressed_zeros(tensor))
            elif part not in (*self._parts, "weight_shape"):
                yield name, tensor
            elif part != "weight_shape" and self._is_held(module):
                waiting.setdefault(module, {})[part] = tensor.cpu()
                if len(waiting[module]) == len(self._parts):
                    yield f"{module}.weight", self._weight(module, waiting.pop(module))
        for module, found in waiting.items():
            missing = next(part for part in self._parts if part not in found)
            raise InputError(f"Its checkpoint lacks {module}.{missing}.")

    def _is_held(self, module: str) -> bool:
        expert = _EXPERT.search(module)
        return expert is None or int(expert[1]) in self._held_experts

    def _weight(self, module: str, found: dict[str, Tensor]) -> Tensor:
        tensors = [found[part] for part in self._parts]
        matrix = self._matrix(*tensors) if _could_be_int4(*tensors) else None
        stored_size = _stored_group_size(matrix) if matrix else None
        if matrix is None or stored_size is None:
            shapes = ", ".join(f"{part} {[*found[part].shape]}" for part in self._parts)
            raise InputError(f"{module} is no int4 matrix of {self._format}: it has {shapes}.")
        if not matrix.scales.isfinite().all():
            raise InputError(f"Its checkpoint's {module}.{self._parts[1]} is not finite.")
        if self._is_symmetric:
            self._check_symmetry(module, matrix.zeros)
        if self._is_widened(module):
            equal_groups = matrix.regrouped(stored_size, gcd(stored_size, matrix.columns))
            return _widened(equal_groups, self._dtype)
        size = served_group_size(stored_size, matrix.columns)
        if size is None:
            raise InputError(
                f"{module} has {matrix.columns} columns in groups of {stored_size}, but int4 needs "
                f"multiples of {GROUP_SIZES[0]} for both."
            )
        return matrix.regrouped(stored_size, size).joined()

    def _matrix(self, values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Int4Matrix:
        scales = scales.float()
        if zeros is None:
            return Int4Matrix(values, scales, torch.full_like(scales, _MIDDLE, dtype=torch.int32))
        if self._format == "compressed-tensors":
            return Int4Matrix(values, scales, _compressed_zeros(zeros)[: len(scales)])
        if self._format == "gptq":
            return Int4Matrix(values.T, scales.T, (unpacked(zeros).T + self._zero_offset) & 15)
        return Int4Matrix(_awq_values(values), scales.T, _in_order(unpacked(zeros).T))

    def _check_symmetry(self, name: str, zeros: Tensor) -> None:
        if (zeros != _MIDDLE).any():
            raise InputError(
                f"Its quantization_config says that the weights are symmetric, but {name} has zero "
                "points off the middle. Correct that, or its checkpoint_format."
            )


def _widened(matrix: Int4Matrix, dtype: torch.dtype) -> Tensor:
    dense = matrix.scales.new_empty(len(matrix.values), matrix.columns, dtype=dtype)
    for start in range(0, len(dense), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        part = Int4Matrix(matrix.values[rows], matrix.scales[rows], matrix.zeros[rows])
        dense[rows] = part.dense()
    return dense


def _could_be_int4(values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> bool:
    are_matrices = values.dim() == scales.dim() == 2 and (zeros is None or zeros.dim() == 2)
    return are_matrices and values.dtype == torch.int32 and scales.is_floating_point()


def _stored_group_size(matrix: Int4Matrix) -> int | None:
    """It is None if the tensors do not fit each other, as when the numbers have more bits."""
    rows, groups = matrix.scales.shape
    if len(matrix.values) != rows or matrix.zeros.shape != matrix.scales.shape:
        return None
    if groups == 1:
        return matrix.columns
    sizes = (2**power for power in range(matrix.columns.bit_length()))
    return next((size for size in sizes if ceil_div(matrix.columns, size) == groups), None)


def _compressed_zeros(zeros: Tensor) -> Tensor:
    """Eight rows share a word. Older releases of compressed-tensors store them signed instead."""
    return unpacked(zeros.T).T if zeros.dtype == torch.int32 else zeros.int() + _MIDDLE


def _awq_values(stored: Tensor) -> Tensor:
    """AWQ has a row for each input, in which eight outputs share a word."""
    inputs, words = stored.shape
    values = stored.new_empty(words * PER_WORD, inputs // PER_WORD)
    parts = stored.split(_ROWS_AT_ONCE // PER_WORD, 1)
    for rows, part in zip(values.split(_ROWS_AT_ONCE), parts, strict=True):
        pairs = part.contiguous().view(torch.uint8)
        rows.copy_(_in_order(as_words(paired_by_column(pairs[0::2], pairs[1::2]))))
    return values


def _in_order(by_position: Tensor) -> Tensor:
    """Undo AWQ's order within each eight rows."""
    return by_position.unflatten(0, (-1, PER_WORD))[:, _AWQ_POSITIONS].flatten(0, 1)


def _check_zeros(name: str, bias: Tensor) -> None:
    """AutoGPTQ stores a bias of zeros for each layer that has none."""
    if bias.any():
        raise InputError(f"hpu_attn does not support int4 experts with biases, such as {name}.")


def _check_order(name: str, groups: Tensor) -> None:
    if (groups.diff() < 0).any():
        raise InputError(
            f"hpu_attn does not support int4 groups whose columns lie apart (desc_act, or actorder "
            f"by group), as in its checkpoint's {name}."
        )
