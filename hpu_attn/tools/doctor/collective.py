"""Tries collectives between cards, each in a process of its own.

A faulty card hangs at its first collective, and only a process can be stopped from there.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from hpu_attn.device import habana
from hpu_attn.tools.doctor.trials import CheckFailure

NO_CARD = 3  # the exit status of a rank that cannot take a card
_RANK_MODULE = "hpu_attn.tools.doctor.collective_rank"
_DEADLINE_SECONDS = 120  # for loading the runtime, connecting the cards and compiling a graph
_POLL_SECONDS = 0.05
_KILL_SECONDS = 10  # A process that waits in the driver may not end at all.


class NotTried(Exception):
    """There are no two cards to try. That is no fault."""


def check_collectives(graphs: bool) -> str:
    """Between all the cards in HABANA_VISIBLE_MODULES or, without that list, two free ones."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    if habana.card_count() < 2:
        raise NotTried("only one card is visible")
    ranks = habana.card_count() if listed else 2
    with TemporaryDirectory() as folder:
        statuses = _run_ranks(ranks, graphs, Path(folder))
        for rank, status in enumerate(statuses):
            if status == NO_CARD and not listed:
                raise NotTried("no two cards are free")
            if status:
                raise CheckFailure(
                    f"on rank {rank} of {ranks}, {_cause(Path(folder), rank, status)}"
                )
    if hung := [str(rank) for rank, status in enumerate(statuses) if status is None]:
        raise CheckFailure(
            f"after {_DEADLINE_SECONDS} s, rank {' and '.join(hung)} of {ranks} had not finished. "
            "A card or a link may be faulty: try fewer at a time in HABANA_VISIBLE_MODULES"
        )
    cards = f"cards {listed}" if listed else "two free cards"
    return f"an all-reduce and an all-gather are exact between {cards}"


def _run_ranks(ranks: int, graphs: bool, folder: Path) -> list[int | None]:
    """Their exit statuses. One that still ran at another's failure or at the deadline has None."""
    processes = []
    try:
        for rank in range(ranks):
            arguments = [str(folder), str(rank), str(ranks), str(int(graphs))]
            with (folder / f"{rank}.log").open("w") as log:
                command = [sys.executable, "-m", _RANK_MODULE, *arguments]
                processes.append(subprocess.Popen(command, stdout=log, stderr=log))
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
