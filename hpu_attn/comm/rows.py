"""Passes the first rows of a static buffer from one rank to another.

They travel as a tensor of their own. In lazy mode a slice is a view, which a collective cannot use
in place, and a write to it may move the buffer from under the graphs that read it.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hpu_attn.device.registry import device_for


def send_rows(buffer: Tensor, count: int, rank: int, group: ProcessGroup) -> None:
    rows = buffer.index_select(0, torch.arange(count, device=buffer.device))
    device_for(buffer.device).runtime.launch()
    dist.send(rows, rank, group)


def receive_rows(buffer: Tensor, count: int, rank: int, group: ProcessGroup) -> None:
    device = device_for(buffer.device)
    rows = buffer.new_zeros(count, *buffer.shape[1:])
    device.runtime.launch()
    dist.recv(rows, rank, group)
    device.graphs.write_rows(buffer, rows)
    device.runtime.launch()  # A graph that is replayed next must find the rows there.
