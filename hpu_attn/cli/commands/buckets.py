"""Show the buckets for an engine's limits, or fit them to its traffic. It needs no weights."""

import argparse
import json
import sys
from dataclasses import replace

from hpu_attn.attention.buckets.design import as_listed, budgets, design_buckets, target_of
from hpu_attn.attention.buckets.fitting.bounds import check_bounds
from hpu_attn.attention.buckets.fitting.fit import fit_to
from hpu_attn.attention.buckets.fitting.recording import RecordedServer, Recording, read_recording
from hpu_attn.attention.buckets.fitting.replay import replay, replay_default
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.cli import card
from hpu_attn.cli import limits as limit_arguments
from hpu_attn.cli import traffic as traffic_arguments
from hpu_attn.cli.arguments import positive
from hpu_attn.cli.bucket_summary import BucketSummary
from hpu_attn.cli.dry_runs import served_model
from hpu_attn.cli.measuring import prepare_output
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile, load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B

_DEFAULT_LIMITS = Limits(
    max_num_seqs=128,
    max_model_len=8192,
    max_num_batched_tokens=8192,
    num_blocks=4096,
    block_size=128,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help="the model that is served; default: the recording's, or Llama 3 8B. With it the "
        "limits default to those of serve, and serve's other flags are taken too",
    )
    parser.set_defaults(vllm_flags=[])
    limit_arguments.add_arguments(parser, _DEFAULT_LIMITS)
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
    if args.vllm_flags and args.model is None:
        args.refuse(args.vllm_flags)
    description = traffic_arguments.description_of(args)
    recording = _recording(args)
    server = recording.server if recording else None
    settings = _settings(args, server)
    profile, notices = _profile(args, settings, server)
    card_time, limits = _served(args, settings, profile, server)
    limits = _with_arguments(limits, args)
    traffic = recording.traffic if recording else None
    if description:
        traffic = description.traffic(limits)
    time = StepTime(card_time, limits.block_size)
    target = target_of(limits, settings, time)
    # What a server warms up if no flag but those of the path and of block moves is set.
    default_settings = Settings(contiguous=settings.contiguous, defrag=settings.defrag)
    if traffic and args.output:
        prepare_output(args.output)
        fitted = fit_to(traffic, target).buckets(*budgets(target, settings))
        listed = Listed(limits.block_size, fitted)
        buckets = as_listed(target, settings, listed)
        args.output.write_text(listed.text())
    else:
        buckets = design_buckets(limits, settings, time)
    summary = BucketSummary(buckets, target)
    result = summary.as_json()
    texts = [summary.as_text()]
    if traffic:
        default = design_buckets(limits, default_settings, time)
        costs = {"default": replay(traffic, default, target)}
        if buckets != default:
            costs["these"] = replay(traffic, buckets, target)
        result["traffic"] = traffic_arguments.as_json(costs)
        texts.append(traffic_arguments.as_text(costs))
        if args.output:
            advice = traffic_arguments.advice(costs, args.output)
            if args.json:
                notices.append(advice)
            else:
                texts.append(advice)
    else:
        on_default = replay_default(buckets, target)
        result["padding"] = traffic_arguments.padding_as_json(on_default)
        texts.append(traffic_arguments.padding_as_text(on_default))
    if settings.bucketing is False:
        notices.append("VLLM_ENABLE_BUCKETING is false, so an engine would not use these.")
    for notice in notices + limit_arguments.notices(limits) + settings.notices():
        print(notice, file=sys.stderr)
    print(json.dumps(result, indent=2) if args.json else "\n\n".join(texts))


def _recording(args: argparse.Namespace) -> Recording | None:
    if not args.recording:
        return None
    if args.model is not None:
        raise InputError("A recording says which model was served, so --model cannot go with it.")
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


def _served(
    args: argparse.Namespace, settings: Settings, profile: Profile, server: RecordedServer | None
) -> tuple[CardTime, Limits]:
    """The model and the limits: those that were recorded, those of --model, or the defaults."""
    if server:
        return CardTime(profile, server.model, server.is_lazy), server.limits
    if args.model is None:
        limits = replace(_DEFAULT_LIMITS, block_size=profile.block_size)
        return CardTime(profile, LLAMA_3_8B), limits
    sizes = {
        "--max-num-seqs": args.max_num_seqs,
        "--max-model-len": args.max_model_len,
        "--max-num-batched-tokens": args.max_num_batched_tokens,
        "--num-gpu-blocks-override": args.num_blocks,
        "--block-size": args.block_size,
    }
    flags = [f"{flag}={size}" for flag, size in sizes.items() if size]
    if args.no_prefix_caching:
        flags.append("--no-enable-prefix-caching")
    return served_model([args.model, *flags, *args.vllm_flags], card.profile_of(args, settings))


def _with_arguments(limits: Limits, args: argparse.Namespace) -> Limits:
    limits = limit_arguments.with_arguments(limits, args)
    if args.block_size:
        limits = replace(limits, block_size=args.block_size)
    if args.no_prefix_caching:
        limits = replace(limits, shared_blocks=False)
    if args.num_speculative_tokens:
        limits = replace(limits, tokens_per_decode=1 + args.num_speculative_tokens)
    check_bounds(limits)
    return limits
