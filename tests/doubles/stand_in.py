"""Importing this puts `HpuDevice` in charge of the CPU's tensors, which stand for a Gaudi's."""

from hpu_attn.device import habana

habana.configure()

import torch  # noqa: E402

from hpu_attn import native  # noqa: E402
from hpu_attn.device import registry  # noqa: E402
from hpu_attn.device.hpu import HpuDevice  # noqa: E402

DEVICE = HpuDevice(torch.device("cpu"))
registry._open = lambda kind, index: DEVICE
native.library = lambda: None  # A card runs none of the C++ loops.
