"""Data parallelism: whole engines on one host that exchange nothing, each on its own cards."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpu_attn.config.errors import InputError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CARDS_VARIABLE = "HABANA_VISIBLE_MODULES"
_COUNT_KEY = "hpu_attn_replicas"


def missing_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:
        return
    are_all_local = parallel.data_parallel_size_local == parallel.data_parallel_size
    yield (
        "replicas on several nodes (run one server on each, with one KV pool)",
        parallel.nnodes > 1 or parallel.data_parallel_rank > 0 or not are_all_local,
    )
    yield (
        "--data-parallel-rank or --data-parallel-external-lb (run separate servers)",
        parallel.data_parallel_external_lb,
    )
    yield "replicas under Ray", parallel.use_ray or parallel.data_parallel_backend == "ray"
    is_launched = parallel.distributed_executor_backend == "external_launcher"
    yield (
        "offline replicas by VLLM_DP_SIZE or an external launcher (run separate engines)",
        is_launched or parallel.data_parallel_rank_local is not None,
    )
    yield "--enable-elastic-ep", parallel.enable_elastic_ep


def note_count(config: "VllmConfig") -> None:
    """Keep the number of replicas, since vLLM tells each one that it is alone."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:
        return
    config.additional_config[_COUNT_KEY] = parallel.data_parallel_size
    needed = parallel.world_size * parallel.data_parallel_size
    if (cards := _listed_cards()) and len(cards) < needed:
        raise InputError(
            f"{CARDS_VARIABLE}={os.environ[CARDS_VARIABLE]!r} names too few cards: "
            f"--data-parallel-size {parallel.data_parallel_size} needs {needed}, since each "
            f"replica has {parallel.world_size}."
        )


def replica_count(config: "VllmConfig") -> int:
    return config.additional_config.get(_COUNT_KEY, 1)


def rank_among_replicas(config: "VllmConfig", rank: int) -> int:
    """Number the ranks of all replicas, those of the first replica first."""
    parallel = config.parallel_config
    return parallel.data_parallel_index * parallel.world_size + rank


def card_index(config: "VllmConfig", local_rank: int) -> int:
    """Give the place in HABANA_VISIBLE_MODULES of this rank's card.

    vLLM assigns each replica its part of that list, or of what --device-ids picks from it.
    """
    parallel = config.parallel_config
    assigned = parallel.assigned_physical_gpu_ids
    cards = _listed_cards()
    if not cards or not assigned or parallel.use_ray:
        return local_rank
    if local_rank >= len(assigned):
        raise InputError(f"--device-ids names no card for rank {local_rank}. List one for each.")
    return [int(card) for card in cards].index(assigned[local_rank])


def _listed_cards() -> list[str]:
    listed = os.environ.get(CARDS_VARIABLE)
    return listed.split(",") if listed else []
