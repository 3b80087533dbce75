"""Programs with a known fault, which show that the check can fail."""

import torch
import torch.distributed as dist

from hpu_attn.comm.all_reduce import summed
from scripts.bridge_cases.findings import run_compiled


def unsupported_operator() -> None:
    run_compiled(lambda x: torch.special.i0e(x + 1) * 2, torch.ones(4))


def leading_all_reduce() -> None:
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run_compiled(lambda x: summed(x, dist.group.WORLD) + 1, torch.ones(4))
    finally:
        dist.destroy_process_group()


def read_before_write() -> None:
    def program(stored: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return stored.index_copy_(0, rows, stored[:1] + 1).sum()

    run_compiled(program, torch.ones(4), torch.tensor([2]))


def second_write() -> None:
    def program(stored: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        stored.index_copy_(0, rows, values)
        stored.index_copy_(0, rows + 1, values + stored.sum())

    stored = torch.zeros(2)
    run_compiled(program, stored, torch.tensor([0]), torch.ones(1))
    assert stored.tolist() == [1, 2], "The second write is lost."


# Each planted fault, and words that the findings about it must hold.
PLANTED = {
    unsupported_operator: ("special_i0e.default falls back", "split into 2"),
    leading_all_reduce: ("pass_reorder_allreduce",),
    read_before_write: ("copies a whole input",),
    second_write: ("written twice",),
}
