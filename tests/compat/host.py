"""The attention class and cache module of a stand-in for vllm-gaudi."""

BACKEND = "vllm_gaudi.attention.backends.hpu_attn"
_CACHE = """
_fetch_by_id = False
class VLLMKVCache:
    def forward(self, input, cache, slot_mapping):
        cache[slot_mapping] = input
"""
# Like the hosts', it writes K and V by a call each, and then attends.
_ATTENTION = """
from vllm_gaudi.extension import ops, utils
class HPUAttentionImpl:
    def __init__(self, head_size):
        self.head_size = head_size
        self.k_cache, self.v_cache = utils.VLLMKVCache(), utils.VLLMKVCache()

    def forward(self, layer, query, key, value, kv_cache, slots, call=None):
        by_head = (len(key), -1, self.head_size)
        self.k_cache.forward(key.view(by_head), kv_cache[0], slots)
        self.v_cache.forward(value.view(by_head), kv_cache[1], slots)
        return call and ops.flat_pa(**call)
"""


def write_attention(folder):
    """Add both to the vllm_gaudi in this folder."""
    (folder / "vllm_gaudi/extension/utils.py").write_text(_CACHE)
    backend = folder.joinpath(*BACKEND.split(".")).with_suffix(".py")
    backend.parent.mkdir(parents=True)
    backend.write_text(_ATTENTION)
