"""Show the buckets for an engine's limits, without a model or a card."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

from hpu_attn.cli.arguments import positive
from hpu_attn.planning.buckets.design import design_buckets
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.buckets.padding import mean_padding
from hpu_attn.profiles import load_profile
from hpu_attn.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, default in (
        ("--max-num-seqs", 128),
        ("--max-model-len", 8192),
        ("--max-num-batched-tokens", 8192),
        ("--num-blocks", 4096),
    ):
        parser.add_argument(flag, type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--block-size", type=positive, help="default: the profile's")
    parser.add_argument("--num-speculative-tokens", type=positive, default=0)
    parser.add_argument("--no-prefix-caching", action="store_true")
    parser.add_argument(
        "--decode-graphs", type=positive, help="default: HPU_ATTN_DECODE_GRAPHS or the profile's"
    )
    parser.add_argument(
        "--prompt-graphs", type=positive, help="default: HPU_ATTN_PROMPT_GRAPHS or the profile's"
    )
    parser.add_argument("--profile", help="default: HPU_ATTN_PROFILE, or else gaudi3")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    settings = Settings.from_env()
    settings = replace(
        settings,
        decode_graphs=args.decode_graphs or settings.decode_graphs,
        prompt_graphs=args.prompt_graphs or settings.prompt_graphs,
    )
    profile = load_profile(args.profile or settings.profile or "gaudi3")
    limits = Limits(
        args.max_num_seqs,
        args.max_model_len,
        args.max_num_batched_tokens,
        args.num_blocks,
        args.block_size or profile.block_size,
        tokens_per_decode=1 + args.num_speculative_tokens,
        shared_blocks=not args.no_prefix_caching or args.num_speculative_tokens > 0,
    )
    kinds = defaultdict(list)
    for shape in design_buckets(limits, settings, profile):
        kinds["prompt" if shape.prompt else shape.path].append(shape)
    counts = {kind: len(shapes) for kind, shapes in kinds.items()}
    result = {
        "profile": profile.name,
        "limits": asdict(limits),
        "decode_graphs": sum(counts.values()) - counts["prompt"],
        "prompt_graphs": counts["prompt"],
        "estimated_warm_up_seconds": sum(counts.values()) * profile.seconds_per_graph,
        "padding": {kind: mean_padding(limits, shapes)._asdict() for kind, shapes in kinds.items()},
        "buckets": {
            kind: [
                {"tokens": s.tokens, "sliced": s.span, "gathered": s.gathered}
                for s in sorted(shapes)
            ]
            for kind, shapes in sorted(kinds.items())
        },
    }
    if settings.bucketing is False:
        print("VLLM_ENABLE_BUCKETING is false, so an engine would not use these.", file=sys.stderr)
    for notice in settings.notices():
        print(notice, file=sys.stderr)
    print(json.dumps(result, indent=2) if args.json else _as_text(result))


def _as_text(result: dict[str, Any]) -> str:
    lines = []
    for kind, buckets in result["buckets"].items():
        padding = result["padding"][kind]
        lines.append(
            f"{kind}: {len(buckets)} graphs; mean padding {padding['tokens']:.0%} of tokens and "
            f"{padding['blocks']:.0%} of blocks"
        )
        by_tokens = defaultdict(list)
        for bucket in buckets:
            lanes = (bucket["sliced"], bucket["gathered"])
            by_tokens[bucket["tokens"]].append("+".join(str(n) for n in lanes if n))
        lines += [f"  {n:>6} tokens x blocks {', '.join(sizes)}" for n, sizes in by_tokens.items()]
    lines.append(
        f"\n{result['decode_graphs']} decode and {result['prompt_graphs']} prompt graphs. a+b is a "
        "sliced and b gathered blocks; padding is over uniformly drawn steps.\n"
        f"Estimated warm-up: {result['estimated_warm_up_seconds'] / 60:.1f} minutes, from the "
        f"{result['profile']} profile's seconds_per_graph."
    )
    return "\n".join(lines)
