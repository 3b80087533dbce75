"""Estimate the throughput of five kinds of traffic on a Gaudi, ours beside vllm-gaudi's."""

import argparse
import json
import sys

from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.config.profiles import Profile, load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.results import Results, Row
from hpu_attn.tools.bench.table import table

_CARDS = ("gaudi2", "gaudi3")
_LABEL = (
    "ESTIMATES of Llama 3 8B's output tokens a second, by the model of a card's time; "
    "nothing was measured"
)
_DRAFTS_LABEL = (
    "ESTIMATES of Llama 3 8B's throughput with a drafter over that without, by the number of "
    "clients; nothing was measured"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile", help=f"default: HPU_ATTN_PROFILE, or else both {' and '.join(_CARDS)}"
    )
    more = parser.add_mutually_exclusive_group()
    more.add_argument(
        "--fit", action="store_true", help="also fit buckets to each traffic, which takes longer"
    )
    more.add_argument(
        "--drafts", action="store_true", help="instead, estimate what speculation gains"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from hpu_attn.vllm_plugin.launch import opt_in_quietly

    chosen = args.profile or Settings.from_env().profile
    sources = [chosen] if chosen else _CARDS
    profiles = [load_profile(source) for source in sources]
    opt_in_quietly("cpu")

    from hpu_attn.tools.bench.traffic.loops import LIMITS

    label = _DRAFTS_LABEL if args.drafts else _LABEL
    rows = _gains_by_drafts(profiles) if args.drafts else _beside_the_peer(profiles, args.fit)
    rows.sort(key=lambda row: row.case["card"])
    results = Results.start(label, estimated=True, **limits_as_json(LIMITS))
    results.suites["speculation" if args.drafts else "traffic"] = rows
    print(json.dumps(results.as_json(), indent=2) if args.json else table(label, rows))


def _beside_the_peer(profiles: list[Profile], fits: bool) -> list[Row]:
    from hpu_attn.tools.bench.traffic.comparison import compared, fitted_buckets, step_time
    from hpu_attn.tools.bench.traffic.loops import LOOPS, recorded

    times = [step_time(profile) for profile in profiles]
    rows = []
    for number, (name, loop) in enumerate(LOOPS.items(), 1):
        print(f"[{number}/{len(LOOPS)}] {name}", file=sys.stderr)
        steps = recorded(loop)
        # The fit sees other requests than those that it is judged by.
        to_fit = recorded(loop, seed=1).with_prefix_caching if fits else None
        for time in times:
            fitted = fitted_buckets(to_fit, time) if to_fit else None
            rows.append(compared(name, steps, time, fitted))
    return rows


def _gains_by_drafts(profiles: list[Profile]) -> list[Row]:
    from hpu_attn.tools.bench.traffic.loops import LOOPS
    from hpu_attn.tools.bench.traffic.speculation import gains

    rows = []
    for number, (name, loop) in enumerate(LOOPS.items(), 1):
        print(f"[{number}/{len(LOOPS)}] {name}", file=sys.stderr)
        for profile in profiles:
            rows += gains(name, loop, profile)
    return sorted(rows, key=lambda row: row.case["drafter"])
