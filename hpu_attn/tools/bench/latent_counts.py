"""What an absorbed MLA decode costs on a Gaudi, by the cost meter."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.compat import flat_pa_mla
from hpu_attn.config.settings import Precision
from hpu_attn.cost.meter import measure
from hpu_attn.tools.bench import peer
from hpu_attn.tools.bench.cases import BLOCK_SIZE
from hpu_attn.tools.bench.results import Row

# These are DeepSeek's.
_RANK = 512
_SIZE = 576


def latent_decode() -> Iterator[Row]:
    """MLA, for 64 sequences of 16 blocks: bytes moved per byte of latents in use."""
    for heads in (16, 128):
        for shape in (DecodeShape(64, 1024, 0), DecodeShape(64, 0, 1024)):
            with torch.inference_mode(), peer.configured(bool(shape.sliced)):
                programs = _programs(shape, heads)
                moved = {name: measure(program).bytes_moved for name, program in programs.items()}
            in_use = shape.blocks * BLOCK_SIZE * _SIZE * 2
            figures = {name: count / in_use for name, count in moved.items()}
            yield Row({"heads": heads, "path": shape.path}, figures=figures)


def _programs(shape: DecodeShape, heads: int) -> dict[str, Callable[[], Tensor]]:
    layout = CacheLayout(shape.blocks, BLOCK_SIZE, 1, _SIZE, device="meta", kv_lora_rank=_RANK)
    cache = KVCache(layout)
    query = cache.key.new_empty((shape.rows, heads, _SIZE))
    arithmetic = arithmetic_for(cache.device, Precision.DEFAULT)
    kernel = Kernel("portable", layout, heads, Scoring(0.1), arithmetic)
    part = Part.on(query.device, shape, shape.idle_index())
    entries = np.zeros(shape.blocks, np.int64)
    kernel.masks(part, query.dtype)
    arguments = peer.latent_arguments(query, cache, entries, entries, bool(shape.sliced))
    programs: dict[str, Callable[[], Tensor]] = {
        "ours": partial(kernel.run, query, cache, [part]),
        "drop-in": partial(flat_pa_mla, **arguments),
    }
    if theirs := peer.installed_flat_pa_mla():
        programs["peer"] = partial(theirs, **arguments)
    return programs
