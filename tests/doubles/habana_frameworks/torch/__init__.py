from pathlib import Path

import torch

from habana_frameworks import machine
from habana_frameworks.torch import (
    _expert_kernels,
    _kernels,
    _layer_kernels,
    _module_hooks,
    _signals,
    _softmax_kernels,
    _trigonometry_kernels,
    activity_profiler,
    core,
    hpu,
    utils,
)
from habana_frameworks.torch.distributed import hccl
from habana_frameworks.torch.internal import bridge_config
from habana_frameworks.torch.utils import experimental
from habana_frameworks.torch.utils.internal import is_lazy

__all__ = [
    "_expert_kernels",
    "_kernels",
    "_layer_kernels",
    "_module_hooks",
    "_signals",
    "_softmax_kernels",
    "_trigonometry_kernels",
    "activity_profiler",
    "bridge_config",
    "core",
    "experimental",
    "hccl",
    "hpu",
    "is_lazy",
    "utils",
]

_required = Path(__file__).with_name("required_version.txt")
if _required.exists():
    _built_for = _required.read_text().strip()
    assert _built_for.split(".")[:2] == torch.__version__.split(".")[:2], (
        f"Built for torch {_built_for}, not {torch.__version__}."
    )

torch._register_device_module("hpu", hpu)
if not machine.lazy:
    from habana_frameworks.torch import _backend  # noqa: F401
