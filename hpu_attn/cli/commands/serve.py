"""Run vLLM's OpenAI server. Any other flag is passed to `vllm serve`."""

import argparse
import json

from hpu_attn.cli import arguments, kv_pool
from hpu_attn.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="comes before vLLM's flags")
    arguments.add_device(parser)
    arguments.add_graphs(parser)
    kv_pool.add_argument(parser)
    parser.set_defaults(vllm_flags=[])


def run(args: argparse.Namespace) -> None:
    from hpu_attn.vllm_plugin.launch import serve

    arguments.apply_graphs(args)
    flags = args.vllm_flags
    names = (flag.replace("_", "-") for flag in flags)  # vLLM takes either spelling.
    if args.kv_pool is not None and any(name.startswith("--kv-transfer-config") for name in names):
        raise InputError("--kv-pool and --kv-transfer-config both name a connector. Use one.")
    if transfer := kv_pool.transfer_config(args):
        flags = [*flags, "--kv-transfer-config", json.dumps(transfer)]
    serve(args.model, arguments.chosen_device(args), flags)
