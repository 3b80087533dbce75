"""Show the buckets for an engine's limits, without a model or a card."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from hpu_attn.cli import limits as limit_arguments
from hpu_attn.cli.arguments import positive
from hpu_attn.planning.buckets.design import design_buckets
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.buckets.padding import decode_padding, prompt_padding
from hpu_attn.planning.decode import DecodeShape
from hpu_attn.planning.step_time import Shape, blocks_of
from hpu_attn.profiles import load_profile
from hpu_attn.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    limit_arguments.add_arguments(parser, Limits(128, 8192, 8192, 4096, 128))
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
        *limit_arguments.sizes(args),
        args.block_size or profile.block_size,
        tokens_per_decode=1 + args.num_speculative_tokens,
        shared_blocks=not args.no_prefix_caching,
    )
    buckets = design_buckets(limits, settings, profile)
    kinds: dict[str, Sequence[Shape]] = {}
    padding = {}
    for path in ("contiguous", "gather"):
        if shapes := [shape for shape in buckets.decode if shape.path == path]:
            # A step that shares no block takes no bucket that both slices and gathers.
            pure = [shape for shape in shapes if not (shape.sliced and shape.gathered)]
            kinds[path], padding[path] = shapes, decode_padding(limits, pure, path != "gather")
    kinds["prompt"], padding["prompt"] = buckets.prompt, prompt_padding(limits, buckets.prompt)
    graphs = len(buckets.decode) + len(buckets.prompt)
    result = {
        "profile": profile.name,
        "limits": asdict(limits),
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
    if settings.bucketing is False:
        print("VLLM_ENABLE_BUCKETING is false, so an engine would not use these.", file=sys.stderr)
    for notice in (*limit_arguments.notices(limits), *settings.notices()):
        print(notice, file=sys.stderr)
    print(json.dumps(result, indent=2) if args.json else _as_text(result))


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
        "Times are modelled, for a model like Llama 3 8B.\n"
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
