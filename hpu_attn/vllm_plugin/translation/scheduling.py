"""Chooses how vLLM schedules, and says where steps cannot overlap."""

import logging
from typing import TYPE_CHECKING

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.speculation import method_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(__name__)


def choose_scheduling(config: "VllmConfig") -> None:
    _check_step_size(config)
    scheduling = config.scheduler_config
    if scheduling.async_scheduling and config.parallel_config.pipeline_parallel_size > 1:
        scheduling.async_scheduling = False
        logger.warning(
            "Asynchronous scheduling is turned off: with pipeline parallelism, tokens return to "
            "the first stage by way of the scheduler. The stages still overlap."
        )
    if scheduling.async_scheduling and method_of(config) == "ngram":
        scheduling.async_scheduling = False
        logger.warning("Asynchronous scheduling is turned off: drafts are looked up on the host.")


def _check_step_size(config: "VllmConfig") -> None:
    """Refuse the limits under which a step outgrows the buffers, or a request is never served."""
    scheduling = config.scheduler_config
    drafts = config.num_speculative_tokens
    scheduled = scheduling.max_num_scheduled_tokens
    most = scheduling.max_num_batched_tokens
    least = 1 if scheduling.enable_chunked_prefill else config.model_config.max_model_len
    if scheduled is not None and not least <= scheduled <= most:
        raise InputError(
            f"max_num_scheduled_tokens={scheduled} must be at most max_num_batched_tokens={most}, "
            f"and at least {least} (1, or max_model_len without chunked prefill)."
        )
    if 0 < scheduling.long_prefill_token_threshold <= drafts:
        raise InputError(
            f"long_prefill_token_threshold={scheduling.long_prefill_token_threshold} must leave "
            f"room for a token and its {drafts} drafts."
        )
