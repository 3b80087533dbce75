"""Passes the first rows of a static buffer from one rank to another.

Rows are read and written by index. In lazy mode a slice is a view, which a collective cannot use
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
    runtime = device_for(buffer.device).runtime
    rows = buffer.new_zeros(count, *buffer.shape[1:])
    runtime.launch()
    dist.recv(rows, rank, group)
    buffer.index_copy_(0, torch.arange(count, device=buffer.device), rows)
    runtime.launch()  # A graph that is replayed next must find the rows there.
