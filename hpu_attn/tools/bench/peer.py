"""The `flat_pa` of vllm-gaudi or of its extension, as a rival, where one is installed."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_attn import compat
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.compat import default_path, hosts
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.harness import flags
from hpu_attn.tools.bench.workload import Workload


@cache
def installed_flat_pa() -> Callable[..., Tensor] | None:
    for host in map(hosts.examine, hosts.present()):
        if host.ops and not host.refusal:
            return host.ops.flat_pa
        logging.getLogger(__name__).warning("%s is left out: %s.", host.name, host.refusal)
    return None


def installed_flat_pa_mla() -> Callable[..., Tensor] | None:
    theirs = installed_flat_pa()
    return getattr(sys.modules[theirs.__module__], "flat_pa_mla", None) if theirs else None


def has_fused_softmax(workload: Workload) -> bool:
    """Whether the peers use `block_softmax_adjustment` here: on a Gaudi 3, from release 1.22."""
    device = workload.cache.device
    has_operator = hasattr(device.ops.hpu, "block_softmax_adjustment")
    is_gaudi3 = has_operator and device.runtime.profile_name() == "gaudi3"
    return is_gaudi3 and workload.query.dtype == torch.bfloat16


@contextmanager
def peer_rivals(workload: Workload) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """Give the peer's decode and the drop-in's, to be run within this context. There may be none.

    The fused softmax is on wherever the card has it, whatever this shell's variables say.
    """
    case = workload.case
    theirs = installed_flat_pa()
    # A peer's FP8 needs its calibration tool, and its MLA is another function.
    if theirs is None or case.dtype == "fp8" or case.layer.kv_lora_rank:
        yield {}
        return
    fp32_softmax = Settings.from_env().fp32_softmax or False
    with configured(_is_sliced(case), fp32_softmax, has_fused_softmax(workload)):
        yield {
            "peer": host_decode(theirs, workload),
            "drop-in": host_decode(compat.flat_pa, workload),
        }


def _is_sliced(case: Case) -> bool:
    return case.span == case.distinct_blocks and not case.shared_blocks


def host_decode(flat_pa: Callable[..., Tensor], workload: Workload) -> Callable[[], Tensor]:
    """On its contiguous path where the cache is compact and unshared, and else by gather."""
    case = workload.case
    query = workload.query
    blocks = workload.tables.ravel()
    owners = np.arange(case.batch).repeat(workload.tables.shape[1])
    unused = np.zeros_like(workload.tables)
    unused[:, -1] = -case.context % case.block_size
    sliced = _is_sliced(case)
    order = blocks.argsort() if sliced else np.arange(len(blocks))
    arguments = flat_pa_arguments(
        query, workload.cache, blocks[order], owners[order], sliced, unused.ravel()[order]
    )
    return lambda: flat_pa(**arguments)


@contextmanager
def configured(
    contiguous: bool, fp32_softmax: bool = False, fused_softmax: bool = False
) -> Iterator[None]:
    """Sets the options that an engine would tell a peer."""
    words = {
        "VLLM_CONTIGUOUS_PA": str(contiguous),
        "VLLM_FP32_SOFTMAX": str(fp32_softmax),
        "VLLM_FUSED_BLOCK_SOFTMAX_ADJUSTMENT": str(fused_softmax),
    }
    with flags(VLLM_MODEL_TYPE="llama", **words):
        for home in hosts.HOMES.values():
            default_path.forget_reading(home)
        yield


def flat_pa_arguments(
    query: Tensor, cache: KVCache, blocks: Ints, owners: Ints, sliced: bool, unused: Any = None
) -> dict[str, Any]:
    """A host's call in which `owners` read `blocks`, whose last `unused` slots are masked."""

    def fetch(stored: Tensor, blocks: Tensor, **_: object) -> Tensor:
        return stored[: len(blocks)] if sliced else stored.index_select(0, blocks)

    size = cache.layout.block_size
    unused = np.zeros(len(blocks)) if unused is None else unused
    bias = np.where(np.arange(size) < size - unused[:, None], 0, -np.inf)
    one_hot = torch.from_numpy(owners[:, None] == np.arange(len(query)))
    products = ("matmul_qk_op", "matmul_av_op", "batch2block_matmul_op", "block2batch_matmul_op")
    return {
        "query": query.flatten(1)[:, None],
        "key_cache": cache.key,
        "value_cache": cache.value,
        "block_list": torch.from_numpy(blocks).to(query.device),
        "block_mapping": one_hot.to(query.device, query.dtype),
        "block_bias": torch.from_numpy(bias).to(query.device, query.dtype),
        "block_groups": torch.from_numpy(owners).to(query.device),
        "block_size": size,
        "scale": query.shape[-1] ** -0.5,
        "keys_fetch_func": fetch,
        "values_fetch_func": fetch,
        **dict.fromkeys(products, torch.matmul),
        **dict.fromkeys(("position_bias", "sinks", "k_scales", "v_scales")),
    }


def latent_arguments(
    query: Tensor, cache: KVCache, blocks: Ints, owners: Ints, sliced: bool
) -> dict[str, Any]:
    """The same for `flat_pa_mla`, over a latent cache."""
    arguments = flat_pa_arguments(query, cache, blocks, owners, sliced)
    for name in ("position_bias", "sinks", "k_scales", "v_scales"):
        del arguments[name]
    return arguments | {
        "query": query,
        "value_cache": None,
        "kv_lora_rank": cache.layout.kv_lora_rank,
    }
