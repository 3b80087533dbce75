"""A `Scene` as the keywords of a `flat_pa` call, laid out the way the hosts lay them out."""

import math

import torch

GENERATIONS = ["late 2024", "extension", "vllm-gaudi"]


class Matmul(torch.nn.Module):
    """Like the extension's, it takes no `out`. It keeps what it was given."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x, y):
        self.seen.append((x, y))
        return x @ y


def gather(cache, blocks):
    return cache.index_select(0, blocks)


def first_blocks(cache, blocks):
    return cache[: len(blocks)]


def caches(scene, stale=(0.0, 0.0)):
    """K and V as [slots, kv_heads, head_size], with one more block, to which padding points."""
    shape = ((scene.num_blocks + 1) * scene.block_size, scene.kv_heads, scene.head_size)
    key, value = (torch.full(shape, x, dtype=scene.dtype) for x in stale)
    for i in range(len(scene.seq_lens)):
        key[scene.slots(i)], value[scene.slots(i)] = scene.keys[i], scene.values[i]
    return key, value


def metadata(scene, path, batch, bucket=None):
    """The four block tensors, and each slot's distance: the query's position less its own."""
    size, window = scene.block_size, scene.options.get("sliding_window", math.inf)
    owned = [
        (block, row, length - 1 - position * size)
        for row, (table, length) in enumerate(zip(scene.tables, scene.seq_lens, strict=True))
        for position, block in enumerate(table)
    ]
    places = [block for block, _, _ in owned] if path == "contiguous" else range(len(owned))
    entries = [(scene.num_blocks, -1, 0)] * (bucket or max(places) + 2)
    for place, entry in zip(places, owned, strict=True):
        entries[place] = entry
    blocks, groups, offsets = torch.tensor(entries).T.contiguous()
    distance = offsets[:, None] - torch.arange(size)
    hidden = (distance < 0) | (distance >= window)
    return {
        "block_list": blocks,
        "block_groups": groups,
        "block_mapping": (groups[:, None] == torch.arange(batch)).to(scene.dtype),
        "block_bias": torch.where(hidden, -math.inf, 0).to(scene.dtype),
    }, distance


def call(scene, path="gather", generation="vllm-gaudi", padded_rows=0, bucket=None, stale=(0, 0)):
    query = torch.cat(scene.queries)
    query = torch.cat([query, query.new_full((padded_rows, *query.shape[1:]), stale[0])])
    key, value = caches(scene, stale)
    blocks, distance = metadata(scene, path, len(query), bucket)
    fetch = first_blocks if path == "contiguous" else gather
    common = blocks | {
        "scale": scene.options.get("scale", scene.head_size**-0.5),
        "matmul_qk_op": Matmul(),
        "matmul_av_op": Matmul(),
        "keys_fetch_func": fetch,
        "values_fetch_func": fetch,
    }
    if generation == "late 2024":
        mapping = blocks["block_mapping"]
        return common | {
            "query": query,
            "key_cache": key.unflatten(0, (-1, scene.block_size)),
            "value_cache": value.unflatten(0, (-1, scene.block_size)),
            "block_scales": mapping @ (1 / mapping.sum(0).clamp(min=1)),
        }
    slopes = scene.options.get("alibi_slopes")
    common |= {
        "query": query.flatten(1)[:, None],
        "key_cache": key,
        "value_cache": value,
        "block_size": scene.block_size,
        "position_bias": None if slopes is None else -slopes[:, None] * distance[:, None],
        "batch2block_matmul_op": Matmul(),
        "block2batch_matmul_op": Matmul(),
        "fsdpa_op": None,
        "softmax_op": torch.nn.Softmax(-1),
    }
    if generation == "extension":
        return common
    return common | {"sinks": scene.options.get("sinks"), "k_scales": None, "v_scales": None}
