"""The `flat_pa` of vllm-gaudi or of its extension, as a rival, where one is installed."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hpu_attn.bench.harness import flags
from hpu_attn.bench.workload import BLOCK_SIZE, Workload
from hpu_attn.compat import hosts


@cache
def _peer_flat_pa() -> Callable[..., Tensor] | None:
    for host in map(hosts.examine, hosts.present()):
        if host.ops and not host.refusal:
            return host.ops.flat_pa
        logging.getLogger(__name__).warning("%s is left out: %s.", host.name, host.refusal)
    return None


def peer_decode(workload: Workload) -> Callable[[], Tensor] | None:
    """On its contiguous path where the cache is compact and unshared, and else by gather."""
    flat_pa, case, query = _peer_flat_pa(), workload.case, workload.query
    if flat_pa is None:
        return None
    blocks, owners = workload.tables.ravel(), np.arange(case.batch).repeat(workload.tables.shape[1])
    sliced = case.fragmentation == 1 and not case.shared
    if sliced:
        blocks, owners = np.sort(blocks), owners[blocks.argsort()]

    def fetch(stored: Tensor, blocks: Tensor, **_: object) -> Tensor:
        return stored[: len(blocks)] if sliced else stored.index_select(0, blocks)

    groups = torch.from_numpy(owners)
    products = ("matmul_qk_op", "matmul_av_op", "batch2block_matmul_op", "block2batch_matmul_op")
    arguments = {
        "query": query.flatten(1)[:, None],
        "key_cache": workload.cache.key,
        "value_cache": workload.cache.value,
        "block_list": torch.from_numpy(blocks).to(query.device),
        "block_mapping": one_hot(groups, case.batch).to(query.device, query.dtype),
        "block_bias": query.new_zeros(len(blocks), BLOCK_SIZE),
        "block_groups": groups.to(query.device),
        "block_size": BLOCK_SIZE,
        "scale": query.shape[-1] ** -0.5,
        "keys_fetch_func": fetch,
        "values_fetch_func": fetch,
        **dict.fromkeys(products, torch.matmul),
        **dict.fromkeys(("position_bias", "sinks", "k_scales", "v_scales")),
    }
    # It settles its options on the first call, and has no engine here to tell it these.
    with flags(VLLM_MODEL_TYPE="llama", VLLM_CONTIGUOUS_PA=str(sliced).lower()):
        flat_pa(**arguments)
    return lambda: flat_pa(**arguments)
