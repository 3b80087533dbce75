"""The layers around attention on the CPU, each as one call of the library.

On a decode's few rows torch spends most of its time entering and leaving operators. These cannot be
traced. They take float32 or bfloat16, compute in float32, and round once.
"""

import torch
from torch import Tensor

from hpu_attn import native
from hpu_attn.native.pages import zeros_on_huge_pages

DTYPES = (torch.float32, torch.bfloat16)

# As in csrc/linear.h.
_PANEL_COLUMNS = 32
_DEPTH_STEP = 32


class PackedLinear:
    """torch.nn.functional.linear for one weight, of which it keeps a copy in the order of its use.

    A float32 weight whose numbers all fit bfloat16, as those of most checkpoints do, is kept in
    bfloat16. That changes no result, and halves what a decode reads.
    """

    def __init__(self, weight: Tensor, build: str) -> None:
        if not weight.numel():
            raise ValueError(f"A weight of shape {weight.shape} cannot be packed.")
        narrow = weight.bfloat16()
        if weight.dtype != narrow.dtype and torch.equal(narrow.to(weight.dtype), weight):
            weight = narrow
        self._columns, self._depth = weight.shape
        self._build = build
        self._packed = _in_panels(weight)
        self._is_narrow = weight.dtype == torch.bfloat16

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = _as_rows(x, self._depth)
        output = x.new_empty((*x.shape[:-1], self._columns))
        if bias is not None:
            bias = _as_rows(bias, self._columns)
        _call(
            "linear",
            self._build,
            *_fields(output, self._columns),
            *_fields(rows),
            *_fields(bias),
            self._packed.data_ptr(),
            self._is_narrow,
            rows.shape[0],
            self._columns,
            self._depth,
            torch.get_num_threads(),
        )
        return output


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, build: str
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalise the last axis. With a residual, normalise the sum, and return that sum too."""
    size = weight.numel()
    rows = _as_rows(x, size)
    output = x.new_empty(x.shape)
    added = None
    if residual is not None:
        if residual.shape != x.shape:
            raise ValueError(f"The residual has shape {residual.shape}, not {x.shape}.")
        residual = _as_rows(residual, size)
        added = x.new_empty(x.shape)
    _call(
        "rms_norm",
        build,
        *_fields(output, size),
        *_fields(added, size),
        *_fields(rows),
        *_fields(residual),
        *_fields(weight),
        eps,
        rows.shape[0],
        size,
        torch.get_num_threads(),
    )
    return output if added is None else (output, added)


def rotate(
    x: Tensor, positions: Tensor, table: Tensor, head_size: int, neox_style: bool, build: str
) -> Tensor:
    """Rotate the first channels of each head of [tokens, ...] by its token's row of the table.

    A row has the cosine of each pair of channels, and then the sine of each. NeoX pairs channels
    that lie half the row's length apart, and GPT-J pairs neighbours.
    """
    output = x.new_empty(x.shape)
    tokens = positions.numel()
    if not tokens:
        return output
    size = x.numel() // tokens
    rows = _as_rows(x if x.shape == (tokens, size) else x.reshape(tokens, size), size)
    positions = positions.long().contiguous()
    length, rotary_size = table.shape
    sizes = (tokens, size, head_size, rotary_size, length, torch.get_num_threads())
    tensors = (*_fields(output, size), *_fields(rows), *_fields(table), positions.data_ptr())
    if not native.call("rotate", *tensors, *sizes, neox_style, build=build):
        wrong = positions[(positions < 0) | (positions >= length)]
        raise IndexError(f"Position {wrong[0]} is outside the rotary table's {length} rows.")
    return output


def silu_and_multiply(x: Tensor, build: str) -> Tensor:
    """Multiply the SiLU of the last axis's first half by its second half."""
    size = x.shape[-1] // 2
    rows = _as_rows(x, 2 * size)
    output = x.new_empty((*x.shape[:-1], size))
    sizes = (rows.shape[0], size, torch.get_num_threads())
    _call("silu_and_multiply", build, *_fields(output, size), *_fields(rows), *sizes)
    return output


def _in_panels(weight: Tensor) -> Tensor:
    """Give [panels, words, columns of a panel]. A word has one float32 or two bfloat16."""
    columns, depth = weight.shape
    padding = (0, -depth % _DEPTH_STEP, 0, -columns % _PANEL_COLUMNS)
    if any(padding):
        weight = torch.nn.functional.pad(weight, padding)
    by_word = weight.detach().contiguous().view(torch.int32)
    by_panel = by_word.unflatten(0, (-1, _PANEL_COLUMNS)).transpose(1, 2)
    return zeros_on_huge_pages(by_panel.shape, torch.int32).copy_(by_panel)


def _as_rows(x: Tensor, size: int) -> Tensor:
    """Give [rows, size], in which each row is contiguous."""
    shape = x.shape
    if shape[-1] != size or x.dtype not in DTYPES:
        raise ValueError(f"The layer takes [..., {size}] of {DTYPES}, not {shape} of {x.dtype}.")
    if len(shape) != 2:
        x = x.reshape(shape[:-1].numel(), size)
    return x if x.stride(1) == 1 else x.contiguous()


def _fields(rows: Tensor | None, pitch: int | None = None) -> tuple[int, int, bool]:
    """Give the fields of `Rows` in csrc/rows.h."""
    if rows is None:
        return 0, 0, False
    return rows.data_ptr(), pitch or rows.stride(0), rows.dtype == torch.bfloat16


def _call(function: str, build: str, *arguments: float) -> None:
    if not native.call(function, *arguments, build=build):
        raise MemoryError(f"The CPU's {function} could not allocate its workspace.")
