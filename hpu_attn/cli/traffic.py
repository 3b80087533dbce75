"""A server's traffic as arguments of `buckets`, and the table of what buckets cost it."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from shlex import quote

from tabulate import tabulate

from hpu_attn.attention.buckets.fitting.description import Description, Range
from hpu_attn.attention.buckets.fitting.replay import Cost
from hpu_attn.cli.arguments import flag_of, positive
from hpu_attn.config.errors import InputError

Costs = Mapping[str, Mapping[str, Cost]]  # by set of buckets, "default" or "these", and by phase
_FORMATS = ("", "", ".0%", ".1%", ".2f", ".2f")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "traffic", "Give a recording, or describe it. RANGE is a number, or two as in 200-3000."
    )
    group.add_argument("--recording", type=_path, metavar="FILE", help="from HPU_ATTN_RECORD_STEPS")
    for flag, meaning in {
        "--concurrency": "requests that run at once",
        "--prompt-len": "tokens of a prompt, after its prefix",
        "--output-len": "tokens that a request generates",
    }.items():
        group.add_argument(flag, type=_range, metavar="RANGE", help=meaning)
    group.add_argument(
        "--prefix-len",
        type=lambda text: Range(0, 0) if text == "0" else _range(text),
        metavar="RANGE",
        help="tokens that prompts have in common; default: 0",
    )
    group.add_argument(
        "--prefixes", type=positive, metavar="N", help="how many different ones; default: 1"
    )
    group.add_argument(
        "--output",
        type=_path,
        metavar="FILE",
        help="fit buckets to the traffic, and write them to this file",
    )


def description_of(args: argparse.Namespace) -> Description | None:
    """The traffic that the arguments describe, or None if they give a recording or no traffic."""
    names = [field.name for field in fields(Description)]
    given = {name: getattr(args, name) for name in names if getattr(args, name)}
    if given and args.recording:
        raise InputError(f"Give either --recording or {flag_of(next(iter(given)))}, not both.")
    if args.recording or not (given or args.output):
        return None
    needed = [field.name for field in fields(Description) if field.default is MISSING]
    if "prefixes" in given:
        needed.append("prefix_len")
    if missing := [flag_of(name) for name in needed if name not in given]:
        raise InputError(f"Without --recording, describing the traffic takes {', '.join(missing)}.")
    return Description(**given)


def as_text(costs: Costs) -> str:
    """Times are relative to those of the default buckets."""
    rows = []
    for phase, default in costs["default"].items():
        for name, by_phase in costs.items():
            cost = by_phase[phase]
            rows.append(
                {
                    "On this traffic": f"{phase}, {name}",
                    **_columns(cost),
                    "modelled time": cost.time / default.time,
                }
            )
    return tabulate(rows, "keys", "plain", floatfmt=_FORMATS)


def as_json(costs: Costs) -> dict[str, object]:
    return {
        name: {phase: asdict(cost) for phase, cost in by_phase.items()}
        for name, by_phase in costs.items()
    }


def padding_as_text(costs: Mapping[str, Cost]) -> str:
    rows = [{"On default traffic": phase, **_columns(cost)} for phase, cost in costs.items()]
    return tabulate(rows, "keys", "plain", floatfmt=_FORMATS)


def padding_as_json(costs: Mapping[str, Cost]) -> dict[str, object]:
    """Each is a share of the real amount."""
    return {
        phase: {
            "tokens": cost.padded_tokens / cost.tokens - 1,
            "blocks": cost.blocks_read / cost.blocks - 1,
        }
        for phase, cost in costs.items()
    }


def _columns(cost: Cost) -> dict[str, float]:
    return {
        "graphs": cost.graphs,
        "cut steps": cost.cut_passes / cost.steps,
        "padding tokens": cost.padded_tokens / cost.tokens - 1,
        "blocks read / needed": cost.blocks_read / cost.blocks,
    }


def advice(costs: Costs, file: Path) -> str:
    """Say whether to serve with the fitted buckets, which are in `file`."""
    times = {name: sum(cost.time for cost in by_phase.values()) for name, by_phase in costs.items()}
    excess = times.get("these", times["default"]) / times["default"] - 1
    if excess > 0:
        return (
            f"Keep the default buckets: on this traffic, those in {file} take {excess:.1%} more "
            "modelled time. A larger --decode-graphs or --prompt-graphs may give a better fit."
        )
    return f"To serve with these, set VLLM_BUCKETING_FROM_FILE={quote(str(file))}"


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _range(text: str) -> Range:
    try:
        low, high = map(positive, text.split("-") if "-" in text else [text] * 2)
        if low <= high:
            return Range(low, high)
    except (argparse.ArgumentTypeError, ValueError):
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} must be a whole number from 1 up, or two with the lower first, as in 200-3000"
    )
