"""Show the buckets for an engine's limits, or fit them to its traffic. It needs no model."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from hpu_attn.attention.buckets.design import as_listed, design_buckets
from hpu_attn.attention.buckets.fitting.bounds import check_bounds
from hpu_attn.attention.buckets.fitting.fit import fit_buckets
from hpu_attn.attention.buckets.fitting.recording import RecordedServer, Recording, read_recording
from hpu_attn.attention.buckets.fitting.replay import replay
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.padding import decode_padding, prompt_padding
from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Buckets
from hpu_attn.attention.planning.step_time import Shape, blocks_of
from hpu_attn.cli import card
from hpu_attn.cli import limits as limit_arguments
from hpu_attn.cli import traffic as traffic_arguments
from hpu_attn.cli.arguments import positive
from hpu_attn.cli.measuring import prepare_output
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile, load_profile
from hpu_attn.config.settings import Settings

_DEFAULT_LIMITS = Limits(128, 8192, 8192, 4096, 128)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    limit_arguments.add_arguments(parser, _DEFAULT_LIMITS)
    parser.set_defaults(**dict.fromkeys(limit_arguments.NAMES))  # A recording has its own.
    parser.add_argument("--block-size", type=positive, help="default: the profile's")
    parser.add_argument("--num-speculative-tokens", type=positive, default=0)
    parser.add_argument("--no-prefix-caching", action="store_true")
    parser.add_argument(
        "--decode-graphs", type=positive, help="default: HPU_ATTN_DECODE_GRAPHS or the profile's"
    )
    parser.add_argument(
        "--prompt-graphs", type=positive, help="default: HPU_ATTN_PROMPT_GRAPHS or the profile's"
    )
    card.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    traffic_arguments.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    description = traffic_arguments.description_of(args)
    recording = _recording(args)
    server = recording.server if recording else None
    settings = _settings(args, server)
    profile, notices = _profile(args, settings, server)
    limits = _limits(args, profile, server)
    traffic = recording.traffic if recording else None
    if description:
        traffic = description.traffic(limits)
    # What a server warms up if no flag but that of the path is set.
    default_settings = Settings(contiguous=settings.contiguous)
    if traffic and args.output:
        prepare_output(args.output)
        default = design_buckets(limits, default_settings, profile)
        decode_graphs = settings.decode_graphs or len(default.decode)
        prompt_graphs = settings.prompt_graphs or len(default.prompt)
        listed = fit_buckets(traffic, limits, settings, profile, decode_graphs, prompt_graphs)
        buckets = as_listed(limits, settings, profile, listed)
        args.output.write_text(listed.text())
    else:
        buckets = design_buckets(limits, settings, profile)
    result = _summary(buckets, limits, profile)
    texts = [_as_text(result)]
    if traffic:
        default = design_buckets(limits, default_settings, profile)
        costs = {"default": replay(traffic, default, limits, settings, profile)}
        if buckets != default:
            costs["these"] = replay(traffic, buckets, limits, settings, profile)
        result["traffic"] = traffic_arguments.as_json(costs)
        texts.append(traffic_arguments.as_text(costs))
        if args.output:
            advice = traffic_arguments.advice(costs, args.output)
            (notices if args.json else texts).append(advice)
    if settings.bucketing is False:
        notices.append("VLLM_ENABLE_BUCKETING is false, so an engine would not use these.")
    for notice in notices + limit_arguments.notices(limits) + settings.notices():
        print(notice, file=sys.stderr)
    print(json.dumps(result, indent=2) if args.json else "\n\n".join(texts))


def _recording(args: argparse.Namespace) -> Recording | None:
    if not args.recording:
        return None
    recording = read_recording(str(args.recording))
    if args.output and args.output.exists() and args.output.samefile(args.recording):
        raise InputError(f"--output {args.output} would overwrite the recording.")
    return recording


def _settings(args: argparse.Namespace, server: RecordedServer | None) -> Settings:
    settings = Settings.from_env()
    if server:
        settings = server.settings(settings)
    return replace(
        settings,
        decode_graphs=args.decode_graphs or settings.decode_graphs,
        prompt_graphs=args.prompt_graphs or settings.prompt_graphs,
    )


def _profile(
    args: argparse.Namespace, settings: Settings, server: RecordedServer | None
) -> tuple[Profile, list[str]]:
    """The profile, and notices about it. One that the user names outranks the recorded one."""
    recorded = server.profile if server else None
    if recorded and not (args.profile or settings.profile):
        return recorded, []
    profile = load_profile(card.profile_of(args, settings))
    if recorded and recorded != profile:
        return profile, [
            f"The recording was made with another profile, named {recorded.name}. These buckets "
            f"are for {card.profile_of(args, settings)}, and the recorded server may refuse them."
        ]
    return profile, card.notices(args, settings)


def _limits(args: argparse.Namespace, profile: Profile, server: RecordedServer | None) -> Limits:
    """An argument outranks the recorded server's limit, and that the default."""
    limits = server.limits if server else replace(_DEFAULT_LIMITS, block_size=profile.block_size)
    names = (*limit_arguments.NAMES, "block_size")
    limits = replace(limits, **{name: getattr(args, name) for name in names if getattr(args, name)})
    if args.no_prefix_caching:
        limits = replace(limits, shared_blocks=False)
    if args.num_speculative_tokens:
        limits = replace(limits, tokens_per_decode=1 + args.num_speculative_tokens)
    check_bounds(limits)
    return limits


def _summary(buckets: Buckets, limits: Limits, profile: Profile) -> dict[str, Any]:
    kinds: dict[str, Sequence[Shape]] = {}
    padding = {}
    for path in ("contiguous", "gather"):
        if shapes := [shape for shape in buckets.decode if shape.path == path]:
            # A step that shares no block takes no bucket that both slices and gathers.
            pure = [shape for shape in shapes if not (shape.sliced and shape.gathered)]
            kinds[path], padding[path] = shapes, decode_padding(limits, pure, path != "gather")
    kinds["prompt"], padding["prompt"] = buckets.prompt, prompt_padding(limits, buckets.prompt)
    graphs = len(buckets.decode) + len(buckets.prompt)
    return {
        "profile": profile.name,
        "limits": limits_as_json(limits),
        "decode_graphs": len(buckets.decode),
        "prompt_graphs": len(buckets.prompt),
        "estimated_warm_up_seconds": graphs * profile.seconds_per_graph,
        "padding": {kind: figures._asdict() for kind, figures in padding.items()},
        "buckets": {
            kind: sorted(
                (_described(shape, limits.block_size) for shape in shapes),
                key=lambda bucket: list(bucket.values()),
            )
            for kind, shapes in kinds.items()
        },
    }


def _described(shape: Shape, block_size: int) -> dict[str, int]:
    sliced = shape.sliced if isinstance(shape, DecodeShape) else 0
    gathered = blocks_of(shape, block_size) - sliced
    return {"tokens": shape.tokens, "sliced": sliced, "gathered": gathered} | asdict(shape)


def _as_text(result: dict[str, Any]) -> str:
    lines = []
    for kind, buckets in result["buckets"].items():
        lines.append(f"{kind}: {len(buckets)} graphs; {_padding_as_text(result['padding'][kind])}")
        by_tokens = defaultdict(list)
        for bucket in buckets:
            wide = kind == "prompt" or bucket["queries"] > 1
            tokens = f"{bucket['rows']} x {bucket['queries']}" if wide else bucket["rows"]
            if "context" in bucket:
                by_tokens[f"{tokens:>9} tokens after"].append(str(bucket["context"]))
            else:
                marks = {"sliced": "", "gathered": "", "shared": "s"}
                lanes = (f"{bucket[lane]}{mark}" for lane, mark in marks.items() if bucket[lane])
                by_tokens[f"{tokens:>9} tokens over blocks"].append("+".join(lanes))
        lines += [f"{tokens} {', '.join(sizes)}" for tokens, sizes in by_tokens.items()]
    lines.append(
        f"\n{result['decode_graphs']} decode and {result['prompt_graphs']} prompt graphs. a+b is a "
        "sliced and b gathered blocks; s marks shared ones, which are read once for all rows.\n"
        "Each kind's figures are over steps of every size. Times are modelled, for a model like "
        "Llama 3 8B.\n"
        f"Estimated warm-up: {result['estimated_warm_up_seconds'] / 60:.1f} minutes, from the "
        f"{result['profile']} profile's seconds_per_graph."
    )
    return "\n".join(lines)


def _padding_as_text(padding: dict[str, float]) -> str:
    def slowdown(prefix: str) -> str:
        mean, worst = (padding[f"{prefix}{kind}_slowdown"] for kind in ("mean", "worst"))
        return f"{mean:.2f} on average and {worst:.2f} at worst" if mean else "no bucket"

    return (
        f"mean padding {padding['tokens']:.0%} of tokens and {padding['blocks']:.0%} of blocks\n"
        f"  time of a padded step over an exact one: {slowdown('')} "
        f"(vllm-gaudi's defaults: {slowdown('peer_')})"
    )
