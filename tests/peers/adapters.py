"""Drives a peer's own modules, metadata builder and attention class on a `Scene`."""

import inspect
import os
from importlib import import_module
from types import SimpleNamespace

import torch

from hpu_attn.compat import default_path, drop_in, flat_pa, hosts
from tests.compat import calls


class Extension:
    """vllm-hpu-extension. Its metadata builder and attention class live in a fork of vLLM."""

    name = "vllm_hpu_extension"
    has_layer = False

    def __init__(self):
        host = hosts.examine(self.name)
        if host.refusal:
            raise ValueError(host.refusal)
        self.ops, self.generation, self.theirs = host.ops, host.generation, host.ops.flat_pa
        self.modules = import_module(f"{hosts.HOMES[self.name]}.utils")
        self.parameters = inspect.signature(self.theirs).parameters
        os.environ[drop_in.SWITCH] = "true"
        self.use("gather")
        self.their_mla = getattr(self.ops, "flat_pa_mla", None)
        drop_in.install()
        self.ours = self.ops.flat_pa
        assert self.ours is flat_pa

    def use(self, path):
        os.environ[default_path.FLAG] = str(path == "contiguous").lower()
        default_path.forget_reading(hosts.HOMES[self.name])

    def call(self, scene, path, stale=(0, 0)):
        """The keywords of `flat_pa`, with the peer's own fetch and matmul modules."""
        self.use(path)
        call = calls.call(scene, path, self.generation, stale=stale)
        # On the CPU their index_reduce takes no -1, so their builders number padding so.
        groups = call["block_groups"]
        call["block_groups"] = groups.where(groups >= 0, len(scene.seq_lens))
        for name in self.parameters:
            if "matmul" in name:
                call[name] = self.modules.Matmul()
            elif name.endswith("fetch_func"):
                call[name] = self.modules.VLLMKVCache().fetch_from_cache
        return call


class Gaudi(Extension):
    name = "vllm_gaudi"
    has_layer = True

    def __init__(self):
        super().__init__()
        self.runner = import_module("vllm_gaudi.v1.worker.hpu_model_runner")
        self.backend = import_module("vllm_gaudi.attention.backends.hpu_attn")

    def metadata(self, scene, path):
        """One decode step, as the peer's runner builds it."""
        runner, batch = self.runner, len(scene.seq_lens)
        slots = [[int(scene.slots(i)[-1])] for i in range(batch)]
        state = SimpleNamespace(
            attn_block_size=scene.block_size,
            block_size=scene.block_size,
            use_contiguous_pa=path == "contiguous",
            bucketing_manager=SimpleNamespace(find_decode_bucket=lambda b, n: (b, 1, n + 1)),
            get_dp_padding=lambda _: 0,
            _PAD_BLOCK_ID=scene.num_blocks,
            model_config=SimpleNamespace(dtype=scene.dtype),
        )
        lists = runner.HPUModelRunner.get_habana_paged_attn_buffers(
            state, scene.tables, slots, batch
        )
        build = runner.HPUAttentionMetadataV1.make_decode_metadata
        fields = dict.fromkeys(inspect.signature(build).parameters)
        fields |= zip(("block_list", "block_groups", "block_usage"), lists, strict=True)
        fields |= {"slot_mapping": torch.tensor(slots), "block_size": scene.block_size}
        trimmed = runner.trim_attn_metadata(build(**fields))
        processor = runner.HPUAttentionMetadataProcessor
        return processor._set_block_mapping(state, trimmed, batch, "cpu", scene.dtype)

    def call(self, scene, path, stale=(0, 0)):
        built = self.metadata(scene, path)
        return super().call(scene, path, stale) | {
            "block_list": built.block_list,
            "block_groups": built.block_groups,
            "block_mapping": built.block_mapping,
            "block_bias": built.attn_bias,
        }

    def layer(self, scene, path):
        """A function that runs the attention class with a given `flat_pa` in place.

        The host's own kernel gets the class as it was before the installer wrapped it.
        """
        self.use(path)
        layer = self.backend.HPUAttentionImpl(
            scene.heads, scene.head_size, scene.head_size**-0.5, scene.kv_heads, None, None, "auto"
        )
        built = self.metadata(scene, path)
        key_cache, value_cache = calls.caches(scene)
        slots = built.slot_mapping.flatten()
        key, value = key_cache[slots], value_cache[slots]
        key_cache[slots] = value_cache[slots] = 0  # The layer writes the newest token itself.
        query = torch.cat(scene.queries)

        def run(kernel):
            self.ops.flat_pa = kernel
            cache = (key_cache, value_cache, None, None)
            forward = type(layer).forward
            if kernel is self.theirs:
                forward = forward.__wrapped__
            return forward(layer, None, query.flatten(1), key, value, cache, built).view_as(query)

        return run


def for_checkout(checkout):
    """The class that drives the peer in this folder, or None."""
    return next((peer for peer in (Gaudi, Extension) if (checkout / peer.name).is_dir()), None)
