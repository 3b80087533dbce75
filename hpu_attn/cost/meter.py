"""The cost meter. A count is not a speed: Habana's compiler fuses operators, and this fuses none.

Every operator that is not a view reads its inputs and writes its outputs. A broadcast input counts
once, and a gather reads and writes its result. Only an operator that the runtime has counts as one;
any other counts as those that torch makes it of, or is refused.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hpu_attn.config.errors import InputError
from hpu_attn.cost.operators import DTYPES, name_of

_ALIASES = {"_unsafe_view", "wait_tensor"}
_FREE = {"empty", "empty_like", "new_empty", "lift_fresh", *_ALIASES}
_FILLS = {"new_full", "new_zeros", "zeros_like", "ones_like"}
_GATHERS = {"index_select", "embedding", "gather"}
_ROW_WRITES = {"index_copy", "index_put"}
# Each product, and the argument whose last dimension it sums over.
_PRODUCTS = {
    "matmul": 0,
    "mm": 0,
    "bmm": 0,
    "addmm": 1,
    "baddbmm": 1,
    "linear": 0,
    "fp8_gemm_v2": 0,
}
_Moved = list[tuple[Tensor, int]]  # how many bytes of each tensor are read or written


@dataclass
class Cost:
    bytes_moved: int = 0
    multiplications: int = 0  # on the matrix engine
    peak_bytes: int = 0  # the most that the program's own tensors hold at once
    largest_tensor: int = 0  # in bytes, among those
    by_operator: Counter[str] = field(default_factory=Counter)
    bytes_by_kind: Counter[str] = field(default_factory=Counter)  # as a `Meter` was given them

    @property
    def operators(self) -> int:
        return self.by_operator.total()

    def add(self, other: "Cost", held: int = 0) -> None:
        """Count a program that follows this one, and runs while `held` bytes are in use."""
        self.bytes_moved += other.bytes_moved
        self.multiplications += other.multiplications
        self.peak_bytes = max(self.peak_bytes, held + other.peak_bytes)
        self.largest_tensor = max(self.largest_tensor, other.largest_tensor)
        self.by_operator += other.by_operator
        self.bytes_by_kind += other.bytes_by_kind


def measure(program: Callable[[], object]) -> Cost:
    """Run `program` and count its work. On the meta device, its tensors take no memory."""
    return Meter().measure(program)


class Meter(TorchDispatchMode):
    """Counts one program after another.

    Args:
        experts: how many a router chooses among, over all ranks; by default those of this rank.
        strict: whether to refuse an operator that is not on our list of the runtime's. A whole
            model has some, and each then counts as one.
    """

    def __init__(self, experts: int = 0, strict: bool = True) -> None:
        super().__init__()
        self._experts = experts
        self._strict = strict
        self.real_tokens = math.inf  # Any more are padding, which all chooses the same experts.
        self._cost: Cost | None = None  # of the program that is running
        self._live_bytes = 0
        self._kinds: dict[torch.UntypedStorage, str] = {}
        self._known: dict[Hashable, tuple[Cost, Any]] = {}

    def name(self, kind: str, tensors: Iterable[Tensor]) -> None:
        """From now on, count what is read from or written to these under `kind` as well."""
        self._kinds |= {tensor.untyped_storage(): kind for tensor in tensors}
        self._known.clear()

    def measure(self, program: Callable[[], object]) -> Cost:
        cost = self._cost = Cost()
        held = self._live_bytes
        try:
            # In inference mode matmul arrives whole, as on a card, and not as copies and a bmm.
            with torch.inference_mode(), self:
                program()
        finally:
            self._cost = None
        cost.peak_bytes = max(0, cost.peak_bytes - held)
        return cost

    def once(self, key: Hashable, part: Callable[[], Any]) -> Any:
        """Run a part of the program, unless one with this key has run: then count that again.

        The result is then new tensors of the same shapes, so it is for the meta device.
        """
        whole = self._cost
        if whole is None:
            return part()
        held = self._live_bytes
        if self._experts:  # Which experts are read depends on the tokens.
            key = (key, self.real_tokens)
        if key in self._known:
            cost, makers = self._known[key]
            result = tree_map_only(partial, lambda make: make(), makers)
        else:
            cost = self._cost = Cost()
            result = part()
            self._cost = whole
            cost.peak_bytes = max(0, cost.peak_bytes - held)
            self._known[key] = cost, tree_map_only(Tensor, _maker_of, result)
        whole.add(cost, held)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        if name not in DTYPES and func.namespace != "prim":
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            if self._strict and not (func.is_view or name in _FREE):
                raise InputError(f"The cost meter knows no operator of Habana's for {func}.")
        out = kwargs.get("out")
        # A card writes a product in the dtype of `out`, which torch's own shape rule refuses.
        result = out if name == "matmul" and out is not None else func(*args, **kwargs)
        if not (func.is_view or func.namespace == "prim"):
            if not (func._schema.is_mutable or name in _ALIASES):
                self._hold(_tensors(result))
            if name not in _FREE:
                inputs = {key: value for key, value in kwargs.items() if key != "out"}
                self._count(name, args, inputs, result)
        return result

    def _count(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        assert self._cost is not None
        if name == "mixture_of_experts":
            moved, multiplications = self._of_experts(args, kwargs, result)
        else:
            moved = _moved(name, _tensors((args, kwargs)), _tensors(result))
            multiplications = _multiplications(name, args, result)
        self._cost.by_operator[name] += 1
        self._cost.multiplications += multiplications
        for tensor, size in moved:
            self._cost.bytes_moved += size
            if self._kinds and (kind := self._kinds.get(tensor.untyped_storage())):
                self._cost.bytes_by_kind[kind] += size

    def _of_experts(self, args: Any, kwargs: Any, result: Tensor) -> tuple[_Moved, int]:
        """Each token chooses its experts at random, and one that no token chose is not read."""
        routing_table = args[1]
        gate_up, down = args[3:5]
        tokens, top_k = routing_table.shape
        chance = top_k / (self._experts or len(down))
        experts_read = len(down) * (1 - (1 - chance) ** min(tokens, self.real_tokens + 1))
        moved = []
        for value in (*args, *kwargs.values(), result):
            if isinstance(value, Tensor):
                moved.append((value, _distinct_bytes(value)))
            elif isinstance(value, list):  # It has a tensor for each expert.
                moved.append((value[0], round(experts_read * _distinct_bytes(value[0]))))
        weights_of_one = gate_up[0].numel() + down[0].numel()
        if down[0].dtype == torch.uint8:  # MXFP4 has two in a byte.
            weights_of_one *= 2
        return moved, round(tokens * chance * len(down) * weights_of_one)

    def _hold(self, tensors: list[Tensor]) -> None:
        assert self._cost is not None
        for storage in (tensor.untyped_storage() for tensor in tensors):
            self._live_bytes += storage.nbytes()
            self._cost.largest_tensor = max(self._cost.largest_tensor, storage.nbytes())
            weakref.finalize(storage, self._release, storage.nbytes())
        self._cost.peak_bytes = max(self._cost.peak_bytes, self._live_bytes)

    def _release(self, size: int) -> None:
        self._live_bytes -= size


def _maker_of(tensor: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty, tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> _Moved:
    if name in _GATHERS:  # Only the gathered rows are read.
        return [(inputs[0], _distinct_bytes(outputs[0])), *_whole(inputs[1:] + outputs)]
    if name in _ROW_WRITES:  # Only the given rows are written.
        return [(inputs[0], _distinct_bytes(inputs[-1])), *_whole(inputs[1:])]
    if name in _FILLS or name == "copy":  # The first argument is not read.
        return _whole(inputs[1:] + outputs)
    return _whole(inputs + outputs)


def _whole(tensors: list[Tensor]) -> _Moved:
    return [(tensor, _distinct_bytes(tensor)) for tensor in tensors]


def _multiplications(name: str, args: tuple[Any, ...], result: Any) -> int:
    if name == "sdpa_recomp_fwd":
        query, keys = args[:2]
        is_causal = args[6]
        return query.numel() * keys.shape[-2] * (1 if is_causal else 2)
    if name in _PRODUCTS:
        return result.numel() * args[_PRODUCTS[name]].shape[-1]
    return 0


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize if tensor.numel() else 0


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
