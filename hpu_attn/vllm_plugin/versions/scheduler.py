"""vLLM's scheduler, corrected for priority scheduling and for loads from the KV pool."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.request import Request, StreamingUpdate

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.pooling import is_pooling
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.drafts import DraftScheduler
from hpu_attn.vllm_plugin.versions.image_runs import looks_ahead, tokens_before_a_split_image
from hpu_attn.vllm_plugin.versions.pool import PoolScheduler
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace

if TYPE_CHECKING or since("0.35"):
    from hpu_attn.vllm_plugin.versions.queues_0_35 import QueueScheduler
else:
    from hpu_attn.vllm_plugin.versions.queues_0_26 import QueueScheduler


@overrides()
class Scheduler(PoolScheduler, DraftScheduler, QueueScheduler):
    """No block is cached that will not be computed, and the waiting queue always moves."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if is_pooling(self.vllm_config.model_config):
            replace(self, "num_sampled_tokens_per_step", 0)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        """Preempt a request, and take its uncomputed blocks out of the prefix cache.

        vLLM caches a block when it allocates it. With priorities it can then preempt the request
        in that same step, so the forward pass never fills the block.
        """
        cache = self.kv_cache_manager
        computed = request.num_computed_tokens // self.block_size
        for table in cache.get_block_ids(request.request_id):
            cache.evict_blocks(set(table[computed:]))
        super()._preempt_request(request, *args, **kwargs)

    def _try_schedule_encoder_inputs(
        self,
        request: Request,
        num_computed_tokens: int,
        num_new_tokens: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """No chunk ends among tokens that see each other."""
        if looks_ahead(self.vllm_config.model_config):
            num_new_tokens = tokens_before_a_split_image(
                request, num_computed_tokens, num_new_tokens
            )
        return super()._try_schedule_encoder_inputs(
            request, num_computed_tokens, num_new_tokens, *args, **kwargs
        )

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> Any:
        """The workers take the next input as a new request, which has no recurrent state yet."""
        result = super()._update_request_as_session(session, update)
        if self.vllm_config.model_config.is_hybrid and session.num_computed_tokens:
            self._release_session(session)
        return result


@overrides()
class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """The same corrections, with two steps in flight."""


def corrected(chosen: type) -> type:
    """The class that vLLM or a user has chosen, with our corrections."""
    if issubclass(chosen, Scheduler):
        return chosen
    if not issubclass(chosen, scheduler.Scheduler):
        raise InputError(
            f"--scheduler-cls {chosen.__name__} could not end a request that fails. Derive it from "
            "vllm.v1.core.sched.scheduler.Scheduler."
        )
    return type(chosen.__name__, (Scheduler, chosen), {})


def choose_corrected(choose: Callable[[Any], type], config: Any) -> type:
    return corrected(choose(config))
