import os

from habana_frameworks import machine
from habana_frameworks.torch.hpu import _copies, metrics  # noqa: F401
from habana_frameworks.torch.hpu.memory import (  # noqa: F401
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    reset_peak_memory_stats,
)

if machine.lazy:
    from habana_frameworks.torch.hpu.graphs import HPUGraph, wrap_in_hpu_graph_func  # noqa: F401


class Stream:
    """Dynamo looks up this name."""


class Event:
    def record(self, stream=None):
        machine.calls["event_record"] += 1
        self._mark = _copies.mark()

    def synchronize(self):
        machine.calls["event_wait"] += 1
        _copies.finish_before(self._mark)


def _visible_modules():
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    return list(range(machine.cards)) if listed is None else [int(x) for x in listed.split(",")]


def init():
    """Take the card that HLS_MODULE_ID names, or else any free one."""
    if machine.module_id is None:
        pinned = os.environ.get("HLS_MODULE_ID")
        wanted = [int(pinned)] if pinned else _visible_modules()
        free = [id for id in wanted if id < machine.cards and id not in machine.busy]
        if not free:
            raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")
        machine.module_id = free[0]


def is_initialized():
    return machine.module_id is not None


def is_available():
    return machine.cards > 0


def device_count():
    return machine.cards


def current_device():
    """A process holds one card, and it is always number 0."""
    init()
    return 0


def get_device_name(device=None):
    init()
    return f"GAUDI{machine.generation}".removesuffix("1")


def set_device(device):
    if "HABANA_VISIBLE_MODULES" not in os.environ and machine.cards < 8:
        assert device == 0, "Without HABANA_VISIBLE_MODULES the only index is 0."
    else:
        os.environ.setdefault("HLS_MODULE_ID", str(_visible_modules()[device]))


def synchronize():
    init()
    machine.calls["synchronize"] += 1
    _copies.finish_before(_copies.mark())
