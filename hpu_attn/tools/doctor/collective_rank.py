"""One rank of doctor's check of collectives. It leaves the cause of a failure in a file."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from hpu_attn.comm.all_reduce import gathered, summed
from hpu_attn.config.errors import InputError
from hpu_attn.device import recipe_cache
from hpu_attn.device.registry import device_for
from hpu_attn.tools.doctor.collective import NO_CARD
from hpu_attn.tools.doctor.trials import CheckFailure, Mode


def _check(mode: Mode, rank: int, ranks: int) -> None:
    group = dist.group.WORLD
    assert group is not None
    # As in serving, the first collective makes the connections, outside any graph.
    if (count := summed(mode.upload(torch.ones(1)), group).item()) != ranks:
        raise CheckFailure(f"an all-reduce of ones gave {count:g}")
    # Every rank knows all the shards. Their sums are small integers, which bfloat16 holds exactly.
    generator = torch.Generator().manual_seed(0)
    shards = torch.randint(8, (ranks, 16, 4096), generator=generator).bfloat16()
    expected = {"all-reduce": (shards + 1).sum(0), "all-gather": torch.cat([*(shards + 2)], -1)}

    def collectives(shard: Tensor) -> list[Tensor]:
        return [summed(shard + 1, group), gathered(shard + 2, group, ranks, -1)]

    results = mode.run(collectives, [shards[rank]], list(expected.values()))
    for result, (name, wanted) in zip(results, expected.items(), strict=True):
        if wrong := int((result != wanted).sum()):
            raise CheckFailure(f"{wrong:,} of the {name}'s {wanted.numel():,} numbers are wrong")


def main(folder: Path, rank: int, ranks: int, graphs: bool) -> int:
    failure = folder / f"{rank}.failure"
    recipe_cache.use_folder(rank=rank)
    device = device_for("hpu")
    try:
        device.runtime.select(rank)
    except InputError as error:
        failure.write_text(str(error))
        return NO_CARD
    try:
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group(
            device.runtime.dist_backend, store=store, rank=rank, world_size=ranks
        )
        _check(Mode(device, graphs), rank, ranks)
    except Exception as error:  # Whatever a runtime raises is a finding.
        kind = "" if isinstance(error, CheckFailure) else f"{type(error).__name__}: "
        failure.write_text(f"{kind}{error}")
        return 1
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1"))
