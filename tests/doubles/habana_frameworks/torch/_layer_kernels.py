"""The runtime's fused RMSNorm and rotary embedding, for the inputs that it is known to take."""

import torch

from habana_frameworks import machine

_library = torch.library.Library("hpu", "FRAGMENT")
_library.define("rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)")
_library.define(
    "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset,"
    " int mode) -> Tensor"
)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _rms_norm(data_in, gamma, epsilon):
    if not 3 <= data_in.dim() <= 5 or gamma.shape != data_in.shape[-1:]:
        raise RuntimeError("rms_norm takes 3 to 5 axes, and one weight for each channel.")
    if data_in.dtype not in _FLOATS or gamma.dtype not in _FLOATS:
        raise RuntimeError(f"rms_norm has no kernel for {data_in.dtype} and {gamma.dtype}.")
    dtype = data_in.dtype if data_in.dtype == gamma.dtype else torch.float32
    inverse = (data_in.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (data_in * inverse * gamma).to(dtype).contiguous(), inverse.to(dtype)


def _rotary_pos_embedding(input, sin, cos, position_ids, offset, mode):
    """Mode 0 pairs the two halves of a head, and mode 1 pairs neighbours."""
    if position_ids is not None or offset:
        raise NotImplementedError("The double has no position ids and no offset.")
    if mode not in (0, 1) or input.shape[-1] % 2:
        raise RuntimeError("rotary_pos_embedding takes mode 0 or 1, and pairs of channels.")
    if not input.dtype == sin.dtype == cos.dtype or input.dtype not in _FLOATS:
        raise RuntimeError("rotary_pos_embedding takes three tensors of one floating dtype.")
    if input.dim() != 3 or not sin.shape == cos.shape == (len(input), 1, input.shape[-1]):
        raise RuntimeError("The input is [tokens, heads, size], and sin and cos [tokens, 1, size].")
    axis = -1 if mode else -2
    first, second = input.float().unflatten(-1, (-1, 2) if mode else (2, -1)).unbind(axis)
    turned = torch.stack((-second, first), axis).flatten(-2)
    return (input.float() * cos + turned * sin).to(input.dtype).contiguous()


def _register(name, kernel):
    def counted(*arguments):
        machine.calls[name] += 1
        return kernel(*arguments)

    _library.impl(name, counted, "CPU")
    _library.impl(name, kernel, "Meta")


_register("rms_norm", _rms_norm)
_register("rotary_pos_embedding", _rotary_pos_embedding)
