"""The `flat_pa` of vllm-gaudi or of its extension, as a rival, where one is installed."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from hpu_attn.bench.workload import BLOCK_SIZE, Workload

_HOMES = {"vllm_gaudi": "vllm_gaudi.extension.ops", "vllm_hpu_extension": "vllm_hpu_extension.ops"}


def peer_decode(workload: Workload) -> Callable[[], Tensor] | None:
    """On its contiguous path where the cache is compact and unshared, and else by gather."""
    home = next((module for package, module in _HOMES.items() if find_spec(package)), None)
    if home is None:
        return None
    flat_pa, case, query = import_module(home).flat_pa, workload.case, workload.query
    blocks, owners = workload.tables.ravel(), np.arange(case.batch).repeat(workload.tables.shape[1])
    sliced = case.fragmentation == 1 and not case.shared
    if sliced:
        blocks, owners = np.sort(blocks), owners[blocks.argsort()]

    def fetch(cache: Tensor, blocks: Tensor, **_: object) -> Tensor:
        return cache[: len(blocks)] if sliced else cache.index_select(0, blocks)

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
    return lambda: flat_pa(**arguments)
