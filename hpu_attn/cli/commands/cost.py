"""Count the bytes, multiplications and operators of attention on a Gaudi, without a card."""

import argparse
import json
import sys
from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.stored_limits import limits_as_json
from hpu_attn.cli import card, limits
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench.results import Results
from hpu_attn.tools.bench.table import table

_DEFAULT_LIMITS = Limits(
    max_num_seqs=256,
    max_model_len=131072,
    max_num_batched_tokens=8192,
    num_blocks=5600,
    block_size=128,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    limits.add_arguments(parser, _DEFAULT_LIMITS)
    card.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    settings = Settings.from_env()
    profile = load_profile(card.profile_of(args, settings))

    from hpu_attn.tools.bench import counts
    from hpu_attn.tools.bench.latent_counts import latent_decode
    from hpu_attn.tools.bench.sharing_counts import drafts, sharing, windows

    engine = replace(limits.with_arguments(_DEFAULT_LIMITS, args), block_size=counts.BLOCK_SIZE)
    for notice in (*card.notices(args, settings), *limits.notices(engine)):
        print(notice, file=sys.stderr)
    results = Results.start(
        counts.LABEL, estimated=True, profile=profile.name, **limits_as_json(engine)
    )
    tables = [
        ("decode", counts.decode.__doc__, counts.decode()),
        ("latent decode", latent_decode.__doc__, latent_decode()),
    ]
    for count in (counts.prefill, sharing, drafts, windows):
        tables.append((count.__name__, count.__doc__, count(engine, profile)))
    text = [results.label]
    for name, meaning, rows in tables:
        results.suites[name] = list(rows)
        text.append(table(f"{name}. {meaning}", results.suites[name]))
    print(json.dumps(results.as_json(), indent=2) if args.json else "\n".join(text))
