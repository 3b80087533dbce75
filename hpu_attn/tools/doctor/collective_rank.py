"""One rank that checks and times collectives. It leaves the cause of a failure in a file."""

import os
import sys
import time
from pathlib import Path
from statistics import median

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from hpu_attn.comm.all_reduce import gathered, summed
from hpu_attn.config.errors import InputError
from hpu_attn.device import recipe_cache
from hpu_attn.device.registry import device_for
from hpu_attn.tools.doctor.collective import NO_CARD, TIMES, Job, take_card
from hpu_attn.tools.doctor.trials import CheckFailure, Mode

_HIDDEN = 4096
_TIMED_TOKENS = (1, 1024)
_QUEUED = 8  # all-reduces in one timing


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


def _time_all_reduces(mode: Mode, job: Job) -> dict[int, float]:
    """Return the median seconds of an all-reduce outside any graph, by its bytes."""
    group = dist.group.WORLD
    assert group is not None
    runtime = mode.device.runtime
    medians = {}
    for tokens in _TIMED_TOKENS:
        ones = torch.ones(tokens, _HIDDEN, dtype=torch.bfloat16)
        seconds = []
        for _ in range(1 + job.repeats):
            states = summed(mode.upload(ones), group)  # The ranks leave it together.
            runtime.synchronize()
            started = time.perf_counter()
            for _ in range(_QUEUED):
                states = summed(states, group)
            runtime.synchronize()
            seconds.append((time.perf_counter() - started) / _QUEUED)
            if not torch.equal(states.cpu(), ones * job.ranks ** (1 + _QUEUED)):
                raise CheckFailure(f"all-reduces of {ones.nbytes:,} bytes gave a wrong sum")
        medians[ones.nbytes] = median(seconds[1:])
    return medians


def main(rank: int, job: Job) -> int:
    folder = Path(job.folder)
    ranks = job.ranks
    failure = folder / f"{rank}.failure"
    recipe_cache.use_folder(rank=rank)
    device = device_for(job.device)
    try:
        take_card(device, rank, is_patient="HABANA_VISIBLE_MODULES" in os.environ)
    except InputError as error:
        failure.write_text(str(error))
        return NO_CARD
    try:
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group(
            device.runtime.dist_backend, store=store, rank=rank, world_size=ranks
        )
        mode = Mode(device, job.graphs)
        _check(mode, rank, ranks)
        if job.repeats:
            times = _time_all_reduces(mode, job)
            if rank == 0:
                (folder / TIMES).write_bytes(msgspec.json.encode(times))
    except Exception as error:  # Whatever a runtime raises is a finding.
        kind = "" if isinstance(error, CheckFailure) else f"{type(error).__name__}: "
        failure.write_text(f"{kind}{error}")
        return 1
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Job)))
