"""What tensor and pipeline ranks exchange, over vLLM's process groups."""

from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hpu_attn.comm.all_reduce import all_reduce_norm, summed
from hpu_attn.device.registry import device_for

# Layers that are known to pass each projection straight to the next norm, with the residual.
_PRE_NORM_LAYERS = (
    "LlamaDecoderLayer",
    "MistralDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen3DecoderLayer",
)


class Communicator(DeviceCommunicatorBase):
    def all_reduce(self, input_: Tensor) -> Tensor:
        return summed(input_, self.device_group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        device_for(input_.device).runtime.launch()  # as before an all-reduce
        return super().all_gather(input_, dim)


class AllReduceNorm(nn.Module):
    """Stands in for an RMSNorm whose input has not been summed over the ranks yet."""

    def __init__(self, norm: nn.Module, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight: Tensor = norm.weight  # type: ignore[assignment]
        self._eps: float = norm.variance_epsilon  # type: ignore[assignment]
        self._group = group

    def forward(self, partial: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed, added = torch.empty_like(partial), torch.empty_like(residual)
        all_reduce_norm(
            partial,
            residual,
            self.weight,
            self._eps,
            self._group,
            residual_out=added,
            norm_out=normed,
        )
        return normed, added


def open_collectives(device: torch.device) -> None:
    """Run one all-reduce in each group of ranks, and check its sum.

    A group sets up its connections and buffers at its first collective. That must happen before
    free memory is measured, and outside any graph.
    """
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            count = summed(torch.ones(1, device=device), group.device_group).item()
            if count != group.world_size:
                raise RuntimeError(
                    f"An all-reduce of ones over ranks {group.ranks} gave {count}, not "
                    f"{group.world_size}. Check the links between their devices."
                )


def fuse_all_reduces(model: nn.Module, across_layers: bool) -> int:
    """Move each all-reduce that a residual and RMSNorm follow into that norm. Returns how many.

    Without `across_layers`, a layer's last all-reduce stays in that layer. hpu_backend crashes on
    a graph that begins with an all-reduce, as that of the next layer would.
    """
    body = getattr(model, "model", None)
    layers = [x for x in getattr(body, "layers", ()) if type(x).__name__ in _PRE_NORM_LAYERS]
    if get_tp_group().world_size == 1 or not layers:
        return 0
    sites = [(layer.self_attn.o_proj, layer, "post_attention_layernorm") for layer in layers]
    if across_layers:
        sites += [(one.mlp.down_proj, after, "input_layernorm") for one, after in pairwise(layers)]
        if get_pp_group().is_last_rank:
            sites.append((layers[-1].mlp.down_proj, body, "norm"))
    for projection, owner, name in sites:
        projection.reduce_results = False  # vLLM adds a bias on one rank only, so the sum is right.
        setattr(owner, name, AllReduceNorm(getattr(owner, name), get_tp_group().device_group))
    return len(sites)


def copy_summed_embeddings(model: nn.Module) -> None:
    """Let nothing but a copy read the embedding's all-reduce, for a step compiled as one graph.

    hpu_backend waits for an all-reduce just before the last recipe that reads it, and crashes if an
    earlier one does too. The embedding is read by the first norm, and again as the residual.
    """
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and module.tp_size > 1:
            module.register_forward_hook(lambda module, inputs, output: output.clone())


def largest_across_ranks(number: int) -> int:
    """Among the ranks that share this stage's collectives."""
    numbers = torch.tensor([number])
    dist.all_reduce(numbers, dist.ReduceOp.MAX, get_tp_group().cpu_group)
    return int(numbers)


def send_to_next_stage(buffers: dict[str, Tensor], rows: int) -> None:
    for buffer in buffers.values():
        dist.send(buffer[:rows], get_pp_group().next_rank, get_pp_group().device_group)


def receive_from_previous_stage(buffers: dict[str, Tensor], rows: int) -> None:
    for buffer in buffers.values():
        dist.recv(buffer[:rows], get_pp_group().prev_rank, get_pp_group().device_group)
