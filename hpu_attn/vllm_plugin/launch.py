"""Starts vLLM with this plugin, for our own commands. vLLM is imported only once it is needed."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.pool import concealed_flags
from hpu_attn.vllm_plugin.versions import check_version
from hpu_attn.vllm_plugin.versions.server import EngineDiedError

# As vLLM is imported, these warn of names that it uses, and that the machine has no CUDA.
_NOISY_LOGS = ("torch._opaque_base", "torch._library.opaque_object", "torch.utils.cpp_extension")


class Completion(NamedTuple):
    text: str
    token_ids: list[int]


class Engine:
    """An offline engine in this process."""

    def __init__(self, model: str, **arguments: Any) -> None:
        from vllm import LLM

        try:
            self.llm = LLM(model, **arguments)
        except OSError as error:
            raise InputError(f"Model {model!r} cannot be loaded: {error}") from error

    def generate(self, prompts: list[Any], **sampling: Any) -> list[Completion]:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        try:
            results = self.llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        except VLLMValidationError as error:
            raise InputError(str(error)) from error
        for output in (result.outputs[0] for result in results):
            if output.finish_reason == "error":
                raise InputError(output.stop_reason)
        return [Completion(r.outputs[0].text, list(r.outputs[0].token_ids)) for r in results]

    def reports(self) -> list[dict[str, Any]]:
        """One for each rank."""
        return self.llm.collective_rpc("report")

    def pool_counters(self) -> dict[str, int]:
        """The KV pool's, as on /metrics. They need disable_log_stats=False."""
        prefix = "vllm:kv_pool_"
        metrics = (metric for metric in self.llm.get_metrics() if metric.name.startswith(prefix))
        return {metric.name.removeprefix(prefix): metric.value for metric in metrics}


@contextmanager
def offline_engine(model: str, device: str, **arguments: Any) -> Iterator[Engine]:
    """`arguments` are those of vllm.LLM."""
    opt_in_quietly(device)
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # One process starts sooner.
    engine = Engine(model, **{"use_tqdm_on_load": False, **arguments})
    try:
        yield engine
    finally:
        engine.llm.llm_engine.engine_core.shutdown()


def serve(device: str, flags: list[str]) -> int:
    """Run `vllm serve` in this process until it stops. The status is 1 if its engine died."""
    _opt_in(device)
    sys.argv = ["vllm", "serve", *concealed_flags(flags)]
    from vllm.entrypoints.cli.main import main

    try:
        main()
    except EngineDiedError as error:
        print(f"hpu-attn: error: {error}", file=sys.stderr)
        return 1
    return 0


def opt_in_quietly(device: str) -> None:
    """Call it before vLLM is imported. The standard output is then kept for the results."""
    _opt_in(device)
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # It warns of much that is our intent.


def _opt_in(device: str) -> None:
    check_version()
    os.environ["HPU_ATTN_DEVICE"] = device
    for name in _NOISY_LOGS:
        logging.getLogger(name).setLevel(logging.ERROR)
    if find_spec("vllm_gaudi"):  # vLLM allows only one platform plugin.
        os.environ.setdefault("VLLM_PLUGINS", "hpu_attn")
