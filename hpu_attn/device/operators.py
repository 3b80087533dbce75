"""The operators that a device has its own form of."""

from typing import Any

from torch import Tensor


class Operators:
    """Their portable forms."""

    hpu: Any = None  # Habana's own operators, as in torch.ops.hpu, where the device has them

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        """The matrix product of two bfloat16 tensors, in float32."""
        return left.float() @ right.float()

    def copy_rows(self, target: Tensor, rows: Tensor, source: Tensor) -> None:
        """target[rows] = source, in place."""
        target.index_copy_(0, rows, source)

    def move_rows(self, stored: Tensor, targets: Tensor, sources: Tensor) -> None:
        """stored[targets] = stored[sources], in place."""
        self.copy_rows(stored, targets, stored.index_select(0, sources))
