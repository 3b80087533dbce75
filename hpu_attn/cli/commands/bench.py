"""Gather or contiguous, for your model? Also each kernel beside its rivals, in one run."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from hpu_attn.cli import arguments, measuring, question
from hpu_attn.config.errors import InputError, advice_on_name
from hpu_attn.config.profiles import SHIPPED, load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.compare import comparison
from hpu_attn.tools.bench.question import check_memory, sweep_cases
from hpu_attn.tools.bench.results import QUICK_MARK, Results
from hpu_attn.tools.bench.table import conclusion, heading, suite_table
from hpu_attn.tools.bench.verdict import verdicts

_DEFAULT_SUITES = ("reference", "plan", "memory", "sweep")
_OTHER_SUITES = (
    "floors",
    "prefill",
    "scaling",
    "writes",
    "prefixes",
    "drafts",
    "windows",
    "recurrent",
)
ESTIMATED_SUITES = ("launch", "steps", "sampler", "peer")  # No card has confirmed their times.
_VLLM_SUITES = ("placement", "serving", "perplexity")
_DRIFT_PERCENT = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"default: {' '.join(_DEFAULT_SUITES)}, or for your model, sweep. "
        f"Also {', '.join(_OTHER_SUITES + ESTIMATED_SUITES)}; "
        f"and with vLLM, {', '.join(_VLLM_SUITES)}. serving is the end-to-end mode",
    )
    measuring.add_arguments(parser)
    parser.add_argument(
        "--generation", choices=SHIPPED, help="refuse any other device, unless --device is cpu"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the results as JSON")
    parser.add_argument(
        "--plots", type=Path, metavar="FOLDER", help="draw the sweep and the prefixes there"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--estimate",
        action="store_true",
        help="measure nothing: predict the sweep from the model of time and HPU_ATTN_PROFILE, "
        "or else the profile of --generation",
    )
    instead.add_argument(
        "--load", type=Path, metavar="FILE", help="measure nothing: show saved results"
    )
    instead.add_argument(
        "--compare",
        type=Path,
        nargs=2,
        metavar=("OLD", "NEW"),
        help="measure nothing: say what changed between two saved results, beyond the noise",
    )
    parser.add_argument(
        "--drift",
        type=_percent,
        metavar="PERCENT",
        help=f"for --compare: how much times move between runs; default: {_DRIFT_PERCENT}",
    )
    question.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    _check(args)
    if args.compare:
        drift = _DRIFT_PERCENT if args.drift is None else args.drift
        print(comparison(Results.load(args.compare[0]), Results.load(args.compare[1]), drift / 100))
        return
    if args.load or args.estimate:
        results = Results.load(args.load) if args.load else _estimated(args)
        tables = (suite_table(*suite) for suite in results.suites.items())
        print(heading(results), *tables, sep="\n", flush=True)
    else:
        results = _measured(args)
    if args.output:
        results.save(args.output)
    try:
        if args.plots:
            from hpu_attn.tools.bench.plots import draw

            args.plots.mkdir(parents=True, exist_ok=True)
            print("Drew", *draw(results, args.plots), file=sys.stderr)
    finally:  # The verdict comes last, whatever becomes of the plots.
        if results.verdicts:
            print(conclusion(results))


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be a number from 0 to 100")


def _check(args: argparse.Namespace) -> None:
    known = (*_DEFAULT_SUITES, *_OTHER_SUITES, *ESTIMATED_SUITES, *_VLLM_SUITES)
    for suite in args.suites:
        if suite not in known:
            raise InputError(f"Suite {suite!r} is not known. {advice_on_name(suite, known)}")
    if args.suites and (args.load or args.estimate or args.compare):
        raise InputError(
            f"Suite {args.suites[0]!r} cannot run with --load, --estimate or --compare."
        )
    if args.compare and (args.output or args.plots):
        raise InputError("--compare only prints, so it takes neither --output nor --plots.")
    if args.drift is not None and not args.compare:
        raise InputError("--drift is for --compare.")
    without_sweep = args.load or args.compare or (args.suites and "sweep" not in args.suites)
    if without_sweep and (flags := question.sweep_flags(args)):
        raise InputError(f"{flags[0]} is for the sweep suite, which would not run.")
    if args.plots:
        from hpu_attn.tools.bench.plots import check_matplotlib

        check_matplotlib()
        if args.suites and not {"sweep", "prefixes"} & set(args.suites):
            raise InputError("--plots draws the sweep suite and the prefixes suite. Add one.")
    if set(args.suites) & set(_VLLM_SUITES):
        from hpu_attn.vllm_plugin.versions import check_version

        check_version()
    if args.output:
        measuring.prepare_output(args.output)


def _estimated(args: argparse.Namespace) -> Results:
    settings = Settings.from_env()
    if not (source := settings.profile or args.generation):
        raise InputError("--estimate needs --generation, for example gaudi3, or HPU_ATTN_PROFILE.")
    profile = load_profile(source)
    asked = question.question_of(args, profile)

    from hpu_attn.tools.bench.estimate import estimate

    origin = f"HPU_ATTN_PROFILE={source}" if settings.profile else "its profile"
    results = Results.start(
        f"ESTIMATE for {profile.name} from the model of time and {origin}; nothing was measured",
        estimated=True,
        profile=profile.name,
        bandwidth_gb_s=profile.bandwidth_gb_s,
        gathered_over_sliced=round(profile.gathered_block_cost / profile.sliced_block_cost, 3),
        gathered_basis=profile.provenance["gathered_block_cost"].basis,
    )
    results.suites["sweep"] = list(estimate(profile, asked))
    results.verdicts.extend(verdicts(results.suites["sweep"]))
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
    harness = measuring.open_harness(args, args.model or arguments.DEFAULT_MODEL)
    if expected not in (None, found := harness.device.runtime.profile_name()):
        raise InputError(f"This benchmark is for {expected}, but the device here is {found}.")

    from hpu_attn import native
    from hpu_attn.tools.bench.suites import SUITES

    profile = harness.profile
    suites = args.suites or (("sweep",) if question.is_asked(args) else _DEFAULT_SUITES)
    if "floors" in suites and "fused" not in harness.kernels:
        cause = native.MISSING if harness.on_cpu else f"the device here is {found}"
        raise InputError(f"The floors suite is for the CPU's fused kernel, but {cause}.")
    if "sweep" in suites and (asked := question.question_of(args, profile)):
        harness = replace(harness, question=asked)
        free = harness.device.memory.state().free
        check_memory(sweep_cases(harness.on_cpu, harness.quick, asked), free)
    label = "Measured on the CPU, not on a Gaudi" if harness.on_cpu else f"Measured on {found}"
    if args.quick:
        label += f" {QUICK_MARK}"
    results = Results.start(label, estimated=False, profile=profile.name, **harness.hardware())
    print(heading(results), flush=True)
    for number, name in enumerate(suites, 1):
        print(f"[{number}/{len(suites)}] {name}: {SUITES[name].__doc__}", file=sys.stderr)
        results.suites[name] = list(SUITES[name](harness))
        if name == "sweep":
            results.verdicts[:] = verdicts(results.suites[name])
        print(suite_table(name, results.suites[name]), flush=True)
        if args.output:  # What is done survives an interruption.
            results.save(args.output)
    return results
