"""Copies between the card and the host, which run on streams of their own and finish late.

Later work does not wait for a download, so here it reads its source only when the host waits for
it. An upload may read the host's memory at any time until then, so a change to that is an error.
"""

from collections import deque
from functools import partial
from itertools import count
from threading import Lock

import torch
from torch._guards import CompileContext

_in_flight = deque()  # a number and the function that finishes the copy, in order
_numbers = count()
_lock = Lock()


def mark():
    """A number above that of every copy that has been started."""
    return next(_numbers)


def finish_before(number):
    with _lock, torch.inference_mode(), torch._C.DisableTorchFunction():
        while _in_flight and _in_flight[0][0] < number:
            _, finish = _in_flight.popleft()
            finish()


def _start(finish):
    with _lock:
        _in_flight.append((mark(), finish))


def _to(to, source, *args, **kwargs):
    """Only the name "cpu" means the host, since the card's tensors have that device here too."""
    if not (kwargs.get("non_blocking") and args and args[0] == "cpu"):
        return to(*args, **kwargs)
    target = to(*args, **kwargs | {"copy": True})
    target.untyped_storage().fill_(0xFF)  # NaN, or -1
    _start(partial(target.copy_, source))
    return target


def _copy_(copy_, target, source, non_blocking=False):
    # Memory that NumPy owns cannot be resized, which tells the host's tensors from the card's.
    if non_blocking and not source.untyped_storage().resizable():
        _start(partial(_check_unchanged, source, _bytes_of(source)))
    return copy_(source, non_blocking=non_blocking)


def _bytes_of(tensor):
    with torch._C.DisableTorchFunction():
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
        return flat.view(torch.uint8)


def _check_unchanged(source, uploaded):
    if not torch.equal(_bytes_of(source), uploaded):
        raise RuntimeError(f"The host refilled {[*source.shape]} while its upload was in flight.")


class _Replacement:
    """Takes the place of a method of plain tensors. Dynamo still sees torch's own."""

    def __init__(self, method, replacement):
        self._method = method
        self._replacement = replacement

    def __get__(self, tensor, kind):
        bound = self._method.__get__(tensor, kind)
        if type(tensor) is not torch.Tensor or CompileContext.try_get():
            return bound
        return partial(self._replacement, bound, tensor)


torch.Tensor.to = _Replacement(torch.Tensor.to, _to)
torch.Tensor.copy_ = _Replacement(torch.Tensor.copy_, _copy_)
