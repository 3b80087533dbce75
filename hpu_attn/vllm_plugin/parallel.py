"""What tensor and pipeline ranks exchange, over vLLM's process groups."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from hpu_attn.comm.all_reduce import gathered, summed
from hpu_attn.comm.rows import receive_rows, send_rows
from hpu_attn.engine.model import Activations, Ranks
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides()
class Communicator(DeviceCommunicatorBase):
    def all_reduce(self, input_: Tensor) -> Tensor:
        return summed(input_, self.device_group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return gathered(input_, self.device_group, self.world_size, dim)


class VllmRanks(Ranks):
    def __init__(self, rank: int) -> None:
        self.is_first = rank == 0
        self.is_last_stage = get_pp_group().is_last_rank

    def agree(self, number: int) -> int:
        return int(self.agree_each(torch.tensor([number])))

    def agree_each(self, numbers: Tensor) -> Tensor:
        largest = numbers.clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, get_tp_group().cpu_group)
        return largest

    def agree_across_stages(self, number: int) -> int:
        largest = torch.tensor([self.agree(int(number))])
        dist.all_reduce(largest, dist.ReduceOp.MAX, get_pp_group().cpu_group)
        return int(largest)

    def receive(self, buffers: Activations, tokens: int) -> None:
        stages = get_pp_group()
        for buffer in buffers.values():
            receive_rows(buffer, tokens, stages.prev_rank, stages.device_group)

    def send(self, buffers: Activations, tokens: int) -> None:
        if self.is_last_stage:
            return
        stages = get_pp_group()
        for buffer in buffers.values():
            send_rows(buffer, tokens, stages.next_rank, stages.device_group)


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


def of_all_stages(own: list[Any]) -> list[Any]:
    """The lists that the pipeline's stages give, end to end."""
    stages = get_pp_group()
    lists: list[list[Any]] = [own] * stages.world_size
    if stages.world_size > 1:
        torch.distributed.all_gather_object(lists, own, stages.cpu_group)
    return [item for items in lists for item in items]
