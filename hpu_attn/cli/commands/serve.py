"""Run vLLM's OpenAI server. Any other flag is passed to `vllm serve`."""

import argparse

from hpu_attn.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="comes before vLLM's flags")
    arguments.add_device(parser)
    arguments.add_graphs(parser)
    parser.set_defaults(vllm_flags=[])


def run(args: argparse.Namespace) -> None:
    from hpu_attn.vllm_plugin.launch import serve

    arguments.apply_graphs(args)
    serve(args.model, arguments.chosen_device(args), args.vllm_flags)
