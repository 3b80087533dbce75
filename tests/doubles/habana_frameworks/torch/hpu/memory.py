"""Only captured graphs count as memory in use. A peak is that of the CPU's tensors."""

from itertools import accumulate

from torch.autograd.profiler import profile

from habana_frameworks import machine
from habana_frameworks.torch import hpu

_watches = []


def memory_allocated(device=None):
    hpu.init()
    return machine.bytes_in_use


def mem_get_info(device=None):
    return machine.memory - memory_allocated(), machine.memory


def reset_peak_memory_stats(device=None):
    _watches.append((memory_allocated(), profile(profile_memory=True).__enter__()))


def max_memory_allocated(device=None):
    before, watch = _watches.pop()  # Without a reset, the peak would be that of loading.
    watch.__exit__(None, None, None)
    changes = [event for event in watch.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return before + max(accumulate((event.nbytes() for event in changes), initial=0))
