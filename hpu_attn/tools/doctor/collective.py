"""Tries and times collectives between cards, each in a process of its own.

A faulty card hangs at its first collective, and only a process can be stopped from there.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from hpu_attn.config.errors import InputError
from hpu_attn.device import habana
from hpu_attn.device.base import Device
from hpu_attn.tools.doctor.trials import CheckFailure

NO_CARD = 3  # the exit status of a rank that cannot take a card
TIMES = "times.json"  # in which the first rank leaves what it measured
_RELEASE_SECONDS = 30
_RANK_MODULE = "hpu_attn.tools.doctor.collective_rank"
_DEADLINE_SECONDS = 120  # for loading the runtime, connecting the cards and compiling a graph
_POLL_SECONDS = 0.05
_KILL_SECONDS = 10  # A process that waits in the driver may not end at all.


class NotTried(Exception):
    """There are no two cards to try. That is no fault."""


class Job(msgspec.Struct):
    """What all the ranks are told."""

    folder: str  # through which they find each other and answer
    device: str
    ranks: int
    graphs: bool
    repeats: int = 0  # how often they time each all-reduce, after the check


def check_collectives(graphs: bool) -> str:
    """Between all the cards in HABANA_VISIBLE_MODULES or, without that list, two free ones."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    _check_has_two_cards()
    with TemporaryDirectory() as folder:
        _run_to_the_end(Job(folder, "hpu", habana.card_count() if listed else 2, graphs))
    cards = f"cards {listed}" if listed else "two free cards"
    return f"an all-reduce and an all-gather are exact between {cards}"


def time_all_reduces(device: str, repeats: int) -> dict[int, float]:
    """Return the seconds of a small and a large one between two ranks, by their bytes."""
    if device == "hpu":
        _check_has_two_cards()
    with TemporaryDirectory() as folder:
        _run_to_the_end(Job(folder, device, ranks=2, graphs=False, repeats=repeats))
        return msgspec.json.decode(Path(folder, TIMES).read_bytes(), type=dict[int, float])


def take_card(device: Device, local_rank: int, is_patient: bool) -> None:
    """A card that another process has just left may not be free at once."""
    deadline = time.monotonic() + (_RELEASE_SECONDS if is_patient else 0)
    while True:
        try:
            return device.runtime.select(local_rank)
        except InputError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)


def _check_has_two_cards() -> None:
    if habana.card_count() < 2:
        raise NotTried("only one card is visible")


def _run_to_the_end(job: Job) -> None:
    """Raise unless every rank succeeds."""
    statuses = _run_ranks(job)
    for rank, status in enumerate(statuses):
        if status == NO_CARD and not os.environ.get("HABANA_VISIBLE_MODULES"):
            raise NotTried("no two cards are free")
        if status:
            cause = _cause(Path(job.folder), rank, status)
            raise CheckFailure(f"on rank {rank} of {job.ranks}, {cause}")
    if hung := [str(rank) for rank, status in enumerate(statuses) if status is None]:
        raise CheckFailure(
            f"after {_DEADLINE_SECONDS} s, rank {' and '.join(hung)} of {job.ranks} had not "
            "finished. A card or a link may be faulty: try fewer at a time in "
            "HABANA_VISIBLE_MODULES"
        )


def _run_ranks(job: Job) -> list[int | None]:
    """Their exit statuses. One that still ran at another's failure or at the deadline has None."""
    # Ranks on the CPU talk within this host, so they listen on no other address.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    try:
        for rank in range(job.ranks):
            arguments = [str(rank), msgspec.json.encode(job).decode()]
            with Path(job.folder, f"{rank}.log").open("w") as log:
                command = [sys.executable, "-m", _RANK_MODULE, *arguments]
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses or time.monotonic() > deadline:
                return statuses
            time.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_SECONDS)


def _cause(folder: Path, rank: int, status: int) -> str:
    if (verdict := folder / f"{rank}.failure").exists():
        return verdict.read_text()
    last_lines = (folder / f"{rank}.log").read_text(errors="replace").splitlines()[-3:]
    return f"the process ended with status {status}: {' '.join(last_lines)}"
