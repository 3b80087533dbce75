"""Runs one case, and collects what is wrong with its graphs and its results."""

import traceback
from collections.abc import Callable

import torch

from tests.doubles.partitions import Verdict

verdicts: list[Verdict] = []  # of the graphs that the current case has compiled


def run_compiled(function: Callable, *arguments: object) -> None:
    with torch.inference_mode():
        torch.compile(function, backend="hpu_backend", dynamic=False, fullgraph=True)(*arguments)


def findings_of(case: Callable[[], None]) -> list[str]:
    verdicts.clear()
    torch._dynamo.reset()  # Or a graph that an earlier case compiled would not be seen again.
    torch.manual_seed(0)
    try:
        case()
        findings = [] if verdicts else ["no graph reached hpu_backend"]
    except Exception as error:
        findings = ["".join(traceback.format_exception(getattr(error, "inner_exception", error)))]
    return [*dict.fromkeys(fault for verdict in verdicts for fault in verdict.faults), *findings]


def counts() -> str:
    """Of the last case."""
    return (
        f"{len(verdicts)} graphs, {sum(x.recipes for x in verdicts)} recipes, "
        f"{sum(x.all_reduces for x in verdicts)} all-reduces, "
        f"{sum(x.operators for x in verdicts)} operators"
    )
