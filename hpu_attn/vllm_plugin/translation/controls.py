"""Refuses the calls to an engine that our workers do not serve.

It does so in the front end. Once such a call has failed in the engine, the scheduler stays paused,
or the ranks' answers are out of step.
"""

from functools import partial
from typing import Any

from hpu_attn.vllm_plugin.translation.validation import RequestError

_WEIGHT_UPDATES = (
    "reload_weights",
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    raise RequestError(f"hpu_attn does not support {name}.")


refuse_checkpoint_prepare = partial(_refuse, "checkpoint_prepare")
refuse_weight_checksums = partial(_refuse, "compute_weight_checksums")
refuse_release_of_cache = partial(_refuse, "release_kv_cache_memory")


def check_sleep(engine: Any, level: int = 1, *args: Any, **kwargs: Any) -> None:
    if level >= 1:
        raise RequestError(
            f"hpu_attn does not support sleep at level {level}: its graphs hold the addresses of "
            "the weights and the cache. Level 0 pauses the scheduler."
        )


def check_rpc(engine: Any, method: Any, *args: Any, **kwargs: Any) -> None:
    if method in _WEIGHT_UPDATES:
        raise RequestError(
            f"hpu_attn does not support {method}. To change the weights, restart the engine."
        )


def check_profiler(engine: Any, *args: Any, **kwargs: Any) -> None:
    if engine.vllm_config.profiler_config.profiler is None:
        raise RequestError(
            "There is no profiler. Start with --profiler-config.profiler=torch and "
            "--profiler-config.torch_profiler_dir=FOLDER."
        )
