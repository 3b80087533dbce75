"""The checks that doctor runs on one device, and the two that are about its runtime."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Precision
from hpu_attn.device.base import Device
from hpu_attn.device.graphs.static_inputs import StaticInputs
from hpu_attn.ops.recurrent.rules import GatedDeltaNet, Mamba2
from hpu_attn.tools.doctor import expert_checks, layer_checks
from hpu_attn.tools.doctor.attention_checks import PATHS, SPECIAL_CASES, AttentionChecks
from hpu_attn.tools.doctor.recurrent_checks import check_recurrence
from hpu_attn.tools.doctor.sampler_check import check_sampler
from hpu_attn.tools.doctor.trials import CheckFailure, Mode

Check = tuple[str, Callable[[], str]]  # a name, and a function that says what it saw or else raises

_STEPS_IN_FLIGHT = 4
_COPIED_NUMBERS = 2**21  # A copy of so many should outlast the launch of the next step.


def self_checks(
    device: Device, profile: Profile, kernel: str, asked: Precision, graphs: bool
) -> Iterator[Check]:
    mode = Mode(device, graphs)
    attention = AttentionChecks(mode, profile, kernel, asked)
    for path, scene in PATHS.items():
        yield path, partial(attention.directly, scene)
        yield f"{path}, beside NaN", partial(attention.directly, scene, spoil_last=True)
        if profile.fp8_max is not None:
            yield f"{path}, FP8 cache", partial(attention.directly, scene, stored=FP8)
        yield f"{path}, graph replay", partial(attention.from_a_graph, scene)
    for name, scene in SPECIAL_CASES.items():
        yield name, partial(attention.as_served, scene)
    yield "sampler", partial(check_sampler, mode)
    if device.ops.hpu is not None:
        yield "VLLM_FP32_SOFTMAX", attention.float32_logits
        yield from _checks_of_a_card(mode, profile)
    yield "host fallbacks", partial(_check_no_fallbacks, device)


def _checks_of_a_card(mode: Mode, profile: Profile) -> Iterator[Check]:
    yield "late copies", partial(_check_late_copies, mode)
    yield "norms", partial(layer_checks.check_norms, mode)
    yield "rotary", partial(layer_checks.check_rotary, mode)
    yield "Gated DeltaNet", partial(check_recurrence, mode, GatedDeltaNet)
    yield "Mamba-2", partial(check_recurrence, mode, Mamba2)
    if profile.fp8_max is None:  # The first Gaudi has neither FP8 nor an operator for experts.
        return
    yield "FP8 products", partial(layer_checks.check_fp8_products, mode, profile.fp8_max)
    yield "experts with biases", partial(expert_checks.check_biased_experts, mode)
    yield "experts", partial(expert_checks.check_experts, mode)
    yield "FP8 experts", partial(expert_checks.check_fp8_experts, mode, profile.fp8_max)
    yield "int4 products", partial(layer_checks.check_int4_products, mode)
    yield "int4 experts", partial(expert_checks.check_int4_experts, mode)
    yield "MXFP4 experts", partial(expert_checks.check_mxfp4_experts, mode, None)
    yield "MXFP4 experts in FP8", partial(expert_checks.check_mxfp4_experts, mode, profile.fp8_max)


def _check_late_copies(mode: Mode) -> str:
    """As in serving, each step overwrites its buffer while the last one's copy is in flight."""
    ramp = np.arange(_COPIED_NUMBERS, dtype=np.int32)
    on_device = mode.upload(torch.from_numpy(ramp))
    buffer = torch.zeros_like(on_device)
    offset = StaticInputs(np.zeros(1, np.int32), mode.device.torch_device)

    def program() -> None:
        buffer.copy_(on_device + offset.tensors)

    run = mode.prepare(program)
    downloads = {}
    for step in range(1, _STEPS_IN_FLIGHT + 1):
        offset.load(np.full(1, step, np.int32))
        run()
        downloads[step] = mode.device.runtime.download([buffer])
    for step, wait in downloads.items():
        [arrived] = wait()
        if wrong := np.count_nonzero(arrived != ramp + step):
            raise CheckFailure(
                f"{wrong:,} of the {len(ramp):,} numbers that reached the host from step {step} "
                "were not that step's"
            )
    return f"{_STEPS_IN_FLIGHT} steps in flight each gave their own results"


def _check_no_fallbacks(device: Device) -> str:
    if fallen := device.runtime.host_fallbacks():
        listed = ", ".join(f"{name} ({count} times)" for name, count in sorted(fallen.items()))
        raise CheckFailure(f"these ran on the host: {listed}")
    return "none"
