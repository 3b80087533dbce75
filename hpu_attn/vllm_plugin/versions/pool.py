"""The part of our scheduler that deals with the KV pool's transfers, which outlast a step."""

from vllm.v1.core.sched.scheduler import Scheduler


class PoolScheduler(Scheduler):
    """It stands first among our scheduler's bases."""
