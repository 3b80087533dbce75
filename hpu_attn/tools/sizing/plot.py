"""An estimate as a picture: each card's memory, and the expected speed of a step by its batch."""

from collections import defaultdict
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from hpu_attn.config.errors import InputError
from hpu_attn.tools.bench.plots import check_matplotlib
from hpu_attn.tools.sizing.results import LABEL, Estimate
from hpu_attn.tools.sizing.text import deployment, shares_of, verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOURS = {
    "weights": "C0",
    "tower": "C9",
    "largest_step": "C1",
    "graphs": "C4",
    "cache": "C2",
    "encoder_cache": "C5",
    "states": "C8",
    "unused": "0.9",
}


def check_file(file: Path) -> None:
    """Call it before the slow work."""
    check_matplotlib()
    if file.suffix.lower() not in _SUFFIXES:
        raise InputError(f"The plot's name {str(file)!r} must end in {', '.join(_SUFFIXES)}.")
    if not file.parent.is_dir():
        raise InputError(f"The plot cannot be written: {str(file.parent)!r} is not a folder.")


def draw(found: Estimate, file: Path) -> None:
    from matplotlib.figure import Figure

    heights = [0.6 + 0.4 * len(found.memory)]
    if found.fits:
        heights.append(3.5)
    figure = Figure(figsize=(9, 2.2 + sum(heights)), layout="constrained")
    lines = [LABEL, *deployment(found).splitlines(), *verdict(found).splitlines()]
    figure.suptitle("\n".join(fill(line, 110) for line in lines), size=10, parse_math=False)
    axes = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    _draw_memory(found, axes[0])
    if found.fits:
        _draw_speeds(found, axes[1])
    figure.savefig(file, dpi=120)


def _draw_memory(found: Estimate, axes: "Axes") -> None:
    stages = range(len(found.memory))
    left = np.zeros(len(stages))
    for share, name in shares_of(found).items():
        sizes = [getattr(card, share) / 2**30 for card in found.memory]
        label = f"{name} {sizes[0]:,.1f}" if len(sizes) == 1 else name
        axes.barh(stages, sizes, left=left, color=_COLOURS[share], label=label)
        left = left + sizes
    total = found.memory[0].total / 2**30
    axes.axvline(total, color="black", linestyle="--", label=f"total {total:,.1f}")
    axes.set_yticks(stages, [f"stage {i}" if len(stages) > 1 else "" for i in stages])
    axes.set(xlabel="Estimated memory of each card, GiB", xlim=(0, 1.02 * max(total, left.max())))
    axes.invert_yaxis()
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=5 if found.images else 7,
        frameon=False,
        fontsize=9,
    )


def _draw_speeds(found: Estimate, axes: "Axes") -> None:
    generates = found.task == "generate"
    by_context = defaultdict(list)
    for step in found.steps:
        if step.kind == "decode" or not generates:
            by_context[step.context, step.shared_context].append(step)
    for (context, shared), steps in by_context.items():
        batches = [step.sequences for step in steps]
        speeds = [1e3 * step.tokens / step.expected_ms for step in steps]
        label = f"{context:,} tokens"
        if shared:
            label += f", {shared:,} of them shared"
        axes.plot(batches, speeds, "*" if shared else "o-", label=label)
        axes.annotate(
            f"{speeds[-1]:,.0f}",
            (batches[-1], speeds[-1]),
            xytext=(0, 6),
            textcoords="offset points",
            ha="center",
            size=8,
        )
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", subs=(2, 5))
    axes.yaxis.set_minor_formatter("{x:,g}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    batch = "Sequences in a decode step" if generates else "Inputs in a step"
    axes.set(
        xlabel=f"{batch}, up to the most that may run",
        ylabel="Expected tokens/s",
        ymargin=0.12,
    )
    axes.grid(which="both", alpha=0.3)
    if by_context:
        axes.legend(title="Context", fontsize=9)
