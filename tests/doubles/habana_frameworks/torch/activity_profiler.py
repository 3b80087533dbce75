"""Habana's torch can trace a card. The double accepts that activity, and notes each such trace."""

from torch.autograd import profiler

from habana_frameworks import machine

_HPU = profiler.ProfilerActivity.HPU
_supported, _enable = profiler._supported_activities, profiler._enable_profiler


def _enable_profiler(config, activities, *args):
    if _HPU in activities:
        machine.calls["trace"] += 1
    _enable(config, activities, *args)


profiler._supported_activities = lambda: {*_supported(), _HPU}
profiler._enable_profiler = _enable_profiler
