"""The cost meter. A count is not a speed: Habana's compiler fuses operators, and this fuses none.

Every operator that is not a view reads its inputs and writes its outputs. A broadcast input counts
once, and a gather reads and writes its result. Only an operator that the runtime has counts as one;
any other counts as those that torch makes it of, or is refused.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpu_attn.cost.operators import DTYPES, name_of
from hpu_attn.errors import InputError

_FREE = {"empty", "new_empty", "_unsafe_view", "lift_fresh"}
_FILLS = {"new_full", "new_zeros", "zeros_like", "ones_like"}
_GATHERS = {"index_select", "embedding", "gather"}
_ROW_WRITES = {"index_copy", "index_put"}
# Each product, and the argument whose last dimension it sums over.
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "linear": 0, "fp8_gemm_v2": 0}


@dataclass
class Cost:
    bytes_moved: int = 0
    multiplications: int = 0  # on the matrix engine
    peak_bytes: int = 0  # the most that the program's own tensors hold at once
    largest_tensor: int = 0  # in bytes, among those
    by_operator: Counter[str] = field(default_factory=Counter)

    @property
    def operators(self) -> int:
        return self.by_operator.total()


def measure(program: Callable[[], object]) -> Cost:
    """Run `program` and count its work. On the meta device, its tensors take no memory."""
    # In inference mode matmul arrives whole, as it does on a card, and not as copies and a bmm.
    with torch.inference_mode(), _Meter() as meter:
        program()
    return meter.cost


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.cost, self._live_bytes = Cost(), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name not in DTYPES and func.namespace != "prim":
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            if not (func.is_view or name in _FREE):
                raise InputError(f"The cost meter knows no operator of Habana's for {func}.")
        out = kwargs.get("out")
        # A card writes a product in the dtype of `out`, which torch's own shape rule refuses.
        result = out if name == "matmul" and out is not None else func(*args, **kwargs)
        if not (func.is_view or func.namespace == "prim"):
            inputs = _tensors((args, {key: x for key, x in kwargs.items() if key != "out"}))
            if not (func._schema.is_mutable or name == "_unsafe_view"):
                self._hold(_tensors(result))
            if name not in _FREE:
                self.cost.by_operator[name] += 1
                self.cost.bytes_moved += _bytes_moved(name, inputs, _tensors(result))
                self.cost.multiplications += _multiplications(name, args, result)
        return result

    def _hold(self, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            self._live_bytes += storage.nbytes()
            self.cost.largest_tensor = max(self.cost.largest_tensor, storage.nbytes())
            weakref.finalize(storage, self._release, storage.nbytes())
        self.cost.peak_bytes = max(self.cost.peak_bytes, self._live_bytes)

    def _release(self, size: int) -> None:
        self._live_bytes -= size


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _GATHERS:
        inputs = [*inputs[1:], *outputs]
    elif name in _ROW_WRITES:
        inputs, outputs = inputs[1:], inputs[-1:]
    elif name in _FILLS or name == "copy":
        inputs = inputs[1:]
    return sum(map(_distinct_bytes, inputs + outputs))


def _multiplications(name: str, args: tuple[Any, ...], result: Any) -> int:
    if name == "sdpa_recomp_fwd":
        query, keys, is_causal = args[0], args[1], args[6]
        return query.numel() * keys.shape[-2] * (1 if is_causal else 2)
    return result.numel() * args[_PRODUCTS[name]].shape[-1] if name in _PRODUCTS else 0


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return prod(sizes) * tensor.itemsize if tensor.numel() else 0


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
