"""Run vLLM's OpenAI server. The model and any other flag are passed to `vllm serve`."""

import argparse
import json
from importlib.metadata import version

from hpu_attn.cli import arguments, kv_pool
from hpu_attn.config.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # The model is left to vLLM, since only it knows which words are the values of its flags.
    parser.usage = "%(prog)s (MODEL | --model MODEL) [options] [vLLM's flags]"
    parser.add_argument("--version", action="store_true", help="show our version and vLLM's")
    arguments.add_device(parser)
    arguments.add_graphs(parser)
    kv_pool.add_argument(parser)
    parser.set_defaults(vllm_flags=[])


def run(args: argparse.Namespace) -> int:
    from hpu_attn.vllm_plugin.launch import serve
    from hpu_attn.vllm_plugin.versions import check_version

    if args.version:
        check_version()
        for package in ("hpu-attn", "vllm"):
            print(package, version(package))
        return 0
    if not (flags := args.vllm_flags):
        raise InputError("serve needs a model: a folder, or a name on Hugging Face's hub.")
    arguments.apply_graphs(args)
    names = (flag.replace("_", "-") for flag in flags)  # vLLM takes either spelling.
    if args.kv_pool is not None and any(name.startswith("--kv-transfer-config") for name in names):
        raise InputError("--kv-pool and --kv-transfer-config both name a connector. Use one.")
    if transfer := kv_pool.transfer_config(args):
        flags = [*flags, "--kv-transfer-config", json.dumps(transfer)]
    return serve(arguments.chosen_device(args), flags)
