"""Writes the fleet's table into the models page."""

from dataclasses import dataclass

from scripts.fleet.table import Deployment
from scripts.sweep.page import write_between_markers
from scripts.sweep.trial import Outcome

# Words of a refusal, and the cause that the page gives for it.
_CAUSES = {
    "pooling": "pooling",
    "mxfp4": "MXFP4",
    "multimodal": "its multimodal class",
}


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


def count(results):
    served = [result.row for result in results if result.is_served]
    text_only = sum(row.images for row in served)
    whole = len(served) - text_only
    return f"{whole} of {len(results)} are served, and {text_only} more without their images"


def write_table(results):
    lines = [
        f"**{count(results)}.**",
        "",
        "| Deployment | Weights | Cards | Mode | Here | bfloat16 error | Cache | Their cache |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for result in results:
        row = result.row
        figures = [result.tiny.detail, result.full.detail] if result.is_served else ["", ""]
        theirs = f"{row.cache_tokens:,}" if row.cache_tokens else ""
        cells = [row.name, row.weights, str(row.cards), row.mode, _status(result), *figures, theirs]
        lines.append(f"| {' | '.join(cells)} |")
    write_between_markers("fleet", "\n".join(lines))


def _status(result):
    if result.is_served:
        return "Text only" if result.row.images else "Served"
    refusal = result.full.detail
    causes = (cause for words, cause in _CAUSES.items() if words in refusal)
    return f"Refused for {next(causes, refusal)}"
