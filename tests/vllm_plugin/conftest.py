import gc
import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch

from hpu_attn.vllm_plugin.launch import offline_engine
from tests.models import save_tiny_model

SMALL_ENGINE = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "block_size": 8,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "num_gpu_blocks_override": 64,
    "disable_log_stats": False,
}


@pytest.fixture(scope="session", autouse=True)
def _platform():
    """vLLM picks its platform once per process, when it is first imported."""
    with patch.dict(os.environ, HPU_ATTN_DEVICE="cpu", VLLM_LOGGING_LEVEL="WARNING"):
        from vllm.platforms import current_platform

        assert current_platform.is_out_of_tree()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a random model; see `save_tiny_model`."""
    folders = {}

    def folder(kind="llama", **changes):
        if (key := repr((kind, changes))) not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(kind), kind, **changes)
        return folders[key]

    return folder


def _leave_no_process_group(failure, *_):
    """An engine that fails to start keeps its groups, and later workers would inherit them."""
    if failure and torch.distributed.is_initialized():
        from vllm.distributed import cleanup_dist_env_and_memory

        cleanup_dist_env_and_memory()


def _forget_other_stages_layers():
    """vLLM keeps them by the id of a model, which a later model of this process may get."""
    from vllm.model_executor.models import utils

    utils._model_to_pp_missing_layer_names.clear()


@pytest.fixture(scope="session")
def engine():
    """`with engine(model, flags, **vllm_arguments)` runs a small engine."""

    @contextmanager
    def start(model, flags=(), **arguments):
        ranks = arguments.get("tensor_parallel_size", 1) * arguments.get(
            "pipeline_parallel_size", 1
        )
        # The sockets to worker processes can hang the garbage collector of the process that held
        # them, so an engine with workers gets a process of its own.
        flags = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(ranks > 1))} | dict(flags)
        restore = ExitStack()
        if ranks > 1:  # OpenMP's threads do not survive a fork, so workers must not ask for them.
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            gc.collect()  # A forked engine hangs if it collects what an earlier engine left.
        _forget_other_stages_layers()
        restore.push(_leave_no_process_group)
        with (
            restore,
            patch.dict(os.environ, flags),
            offline_engine(model, "cpu", **(SMALL_ENGINE | arguments)) as running,
        ):
            yield running

    return start
