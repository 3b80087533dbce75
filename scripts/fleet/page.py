"""Writes the fleet's table into the models page."""

from dataclasses import dataclass

from scripts.fleet.table import Deployment, deployments
from scripts.sweep.page import read_between_markers, write_between_markers
from scripts.sweep.trial import Outcome

_COLUMNS = [
    "Deployment",
    "Weights",
    "Cards",
    "Mode",
    "Here",
    "bfloat16 error",
    "Cache",
    "Their cache",
]
_SERVED = "Served"


@dataclass(frozen=True)
class Result:
    row: Deployment
    tiny: Outcome
    full: Outcome

    @property
    def is_served(self):
        return self.tiny.verdict == self.full.verdict == "served"

    @property
    def is_fault(self):
        """The tiny model stands for the full one, so their verdicts must agree."""
        return self.tiny.is_fault or self.tiny.verdict != self.full.verdict

    @property
    def status(self):
        if self.is_served:
            return _SERVED
        return f"Refused: {self.full.detail}"


def count(statuses):
    return f"{statuses.count(_SERVED)} of {len(statuses)} are served"


def write_table(results):
    """The rows of the other deployments stay as the page has them."""
    by_name = {}
    for line in read_between_markers("fleet").splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        by_name[cells[0]] = cells
    by_name |= {result.row.name: _cells(result) for result in results}
    rows = [by_name[name] for name in deployments() if name in by_name]
    statuses = [cells[_COLUMNS.index("Here")] for cells in rows]
    lines = [f"**{count(statuses)}.**", "", _line(_COLUMNS), "|" + "---|" * len(_COLUMNS)]
    lines += [_line(cells) for cells in rows]
    write_between_markers("fleet", "\n".join(lines))


def _cells(result):
    row = result.row
    figures = [result.tiny.detail, result.full.detail] if result.is_served else ["", ""]
    theirs = f"{row.cache_tokens:,}" if row.cache_tokens else ""
    return [row.name, row.weights, str(row.cards), row.mode, result.status, *figures, theirs]


def _line(cells):
    return f"| {' | '.join(cells)} |"
