"""The --kv-pool argument of the commands that start an engine."""

import argparse
from typing import Any


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-pool",
        metavar="URL",
        help="share computed prefixes with other runs through a folder, redis:// or rediss://; "
        "env:NAME reads the URL from that variable",
    )


def transfer_config(args: argparse.Namespace) -> dict[str, Any] | None:
    """Also reaches the store, so that a mistake shows before a slow start."""
    from hpu_attn.vllm_plugin.translation import pool

    return None if args.kv_pool is None else pool.transfer_config(args.kv_pool)
