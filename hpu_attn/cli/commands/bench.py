"""Measure this device: each path and kernel beside its rivals, as ratios from one run."""

import argparse
import sys
from pathlib import Path

from hpu_attn.bench.results import Results
from hpu_attn.bench.table import heading, table
from hpu_attn.cli import arguments, measuring
from hpu_attn.errors import InputError, advice_on_name
from hpu_attn.profiles import SHIPPED, load_profile
from hpu_attn.settings import Settings

_DEFAULT_SUITES = ("reference", "plan", "memory", "sweep")
_OTHER_SUITES = ("prefill", "scaling", "writes", "prefixes", "drafts", "windows")
_VLLM_SUITES = ("placement", "serving", "perplexity")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"default: {' '.join(_DEFAULT_SUITES)}. Also {', '.join(_OTHER_SUITES)}; "
        f"and with vLLM, {', '.join(_VLLM_SUITES)}. serving is the end-to-end mode",
    )
    measuring.add_arguments(parser)
    parser.add_argument(
        "--generation", choices=SHIPPED, help="refuse any other device, unless --device is cpu"
    )
    parser.add_argument(
        "--model", default=arguments.DEFAULT_MODEL, help="for serving and perplexity"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the results as JSON")
    parser.add_argument(
        "--plots", type=Path, metavar="FOLDER", help="draw the sweep and the prefixes there"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--estimate",
        action="store_true",
        help="measure nothing: predict the sweep from HPU_ATTN_PROFILE, or else for --generation",
    )
    instead.add_argument(
        "--load", type=Path, metavar="FILE", help="measure nothing: show saved results"
    )


def run(args: argparse.Namespace) -> None:
    _check(args)
    if args.load or args.estimate:
        results = Results.load(args.load) if args.load else _estimated(args.generation)
        print(heading(results), *(table(*suite) for suite in results.suites.items()), sep="\n")
    else:
        results = _measured(args)
    if args.output:
        results.save(args.output)
    if args.plots:
        from hpu_attn.bench.plots import draw

        args.plots.mkdir(parents=True, exist_ok=True)
        print("Drew", *draw(results, args.plots), file=sys.stderr)


def _check(args: argparse.Namespace) -> None:
    known = (*_DEFAULT_SUITES, *_OTHER_SUITES, *_VLLM_SUITES)
    for suite in args.suites:
        if suite not in known:
            raise InputError(f"Suite {suite!r} is not known. {advice_on_name(suite, known)}")
    if args.suites and (args.load or args.estimate):
        raise InputError(f"Suite {args.suites[0]!r} cannot run with --load or --estimate.")
    if args.plots:
        from hpu_attn.bench.plots import check_matplotlib

        check_matplotlib()
        if args.suites and not {"sweep", "prefixes"} & set(args.suites):
            raise InputError("--plots draws the sweep suite and the prefixes suite. Add one.")
    if set(args.suites) & set(_VLLM_SUITES):
        from hpu_attn.vllm_plugin.versions import check_version

        check_version()
    if args.output:
        measuring.prepare_output(args.output)


def _estimated(generation: str | None) -> Results:
    own = Settings.from_env().profile
    if not (source := own or generation):
        raise InputError("--estimate needs --generation, for example gaudi3, or HPU_ATTN_PROFILE.")
    profile = load_profile(source)

    from hpu_attn.bench.estimate import estimate

    model = f"the cost model of HPU_ATTN_PROFILE={own}" if own else "its profile's cost model"
    label = f"ESTIMATE for {profile.name} from {model}; nothing was measured"
    results = Results.start(label, estimated=True, profile=profile.name)
    results.suites["sweep"] = list(estimate(profile))
    return results


def _measured(args: argparse.Namespace) -> Results:
    if args.generation == "cpu":
        args.device = args.device or "cpu"
    expected = args.generation if args.device != "cpu" else None
    if expected and arguments.chosen_device(args) == "cpu":
        raise InputError(
            f"This benchmark is for {expected}, but the device here is the CPU. "
            "Add --device cpu for a reduced sweep, or --estimate for a prediction."
        )
    harness = measuring.open_harness(args, args.model)
    if expected not in (None, found := harness.device.runtime.profile_name()):
        raise InputError(f"This benchmark is for {expected}, but the device here is {found}.")

    import torch

    from hpu_attn.bench.suites import SUITES
    from hpu_attn.device.registry import profile_for

    label = "Measured on the CPU, not on a Gaudi" if harness.on_cpu else f"Measured on {found}"
    results = Results.start(
        label + (" (quick cases: the times mean little)" if args.quick else ""),
        estimated=False,
        device=found,
        profile=profile_for(harness.device, Settings.from_env()).name,
        threads=torch.get_num_threads(),
    )
    print(heading(results), flush=True)
    suites = args.suites or _DEFAULT_SUITES
    for number, name in enumerate(suites, 1):
        print(f"[{number}/{len(suites)}] {name}: {SUITES[name].__doc__}", file=sys.stderr)
        results.suites[name] = list(SUITES[name](harness))
        print(table(name, results.suites[name]), flush=True)
        if args.output:  # What is done survives an interruption.
            results.save(args.output)
    return results
