"""Chooses how vLLM schedules, and says where steps cannot overlap."""

import logging
from typing import TYPE_CHECKING

from vllm.utils.import_utils import resolve_obj_by_qualname

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_HOME = "hpu_attn.vllm_plugin.versions.scheduler"
_SYNCHRONOUS, _ASYNCHRONOUS = f"{_HOME}.Scheduler", f"{_HOME}.AsyncScheduler"

logger = logging.getLogger(__name__)


def choose_scheduling(config: "VllmConfig") -> None:
    """Use our scheduler where vLLM's has faults. Elsewhere it would only earn vLLM's warning."""
    scheduling = config.scheduler_config
    if scheduling.async_scheduling and config.parallel_config.pipeline_parallel_size > 1:
        scheduling.async_scheduling = False
        logger.warning(
            "Asynchronous scheduling is turned off: with pipeline parallelism, tokens return to "
            "the first stage by way of the scheduler. The stages still overlap."
        )
    if scheduling.policy != "priority" and not config.kv_transfer_config:
        return
    if scheduling.scheduler_cls in (None, _SYNCHRONOUS, _ASYNCHRONOUS):
        scheduling.scheduler_cls = _ASYNCHRONOUS if scheduling.async_scheduling else _SYNCHRONOUS
    elif not issubclass(scheduling.get_scheduler_cls(), resolve_obj_by_qualname(_SYNCHRONOUS)):
        logger.warning(
            "With --scheduler-cls %s, priority scheduling can give wrong tokens and the KV pool "
            "can deadlock. Derive that class from %s.",
            scheduling.scheduler_cls,
            _SYNCHRONOUS,
        )


def overlap_notices(config: "VllmConfig") -> list[str]:
    """For the log of an engine that starts. vLLM itself reports on speculation."""
    if config.scheduler_config.async_scheduling and config.kv_transfer_config:
        return ["A step that saves to the KV pool waits for the device, and so overlaps no other."]
    return []
