"""Tells a user's mistake, which gets one line, from a fault of the program."""

from traceback import walk_tb
from typing import Any

from hpu_attn.config.errors import CompilationError, InputError

# vLLM has no type of error for a refusal. These modules check its arguments, the model's files
# and the prompts, and refuse them with a plain ValueError.
_CHECKING_MODULES = (
    "vllm.config",
    "vllm.engine.arg_utils",
    "vllm.entrypoints",
    "vllm.envs",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.registry",
    "vllm.renderers",
    "vllm.sampling_params",
    "vllm.tokenizers",
    "vllm.transformers_utils",
    "vllm.utils.argparse_utils",
    "vllm.v1.core.kv_cache_utils",
    "vllm.v1.engine.input_processor",
)


def is_users(error: BaseException) -> bool:
    """Whether the user can mend the cause: an argument, a flag, a file or the machine's state."""
    if isinstance(error, InputError | CompilationError | OSError):
        return True
    if causes := wrapped_in(error):
        return all(map(is_users, causes))
    return isinstance(error, ValueError) and _origin(error).startswith(_CHECKING_MODULES)


def wrapped_in(error: BaseException) -> list[BaseException]:
    """The errors that one of pydantic's holds. It does not show their tracebacks."""
    found = (detail.get("ctx", {}).get("error") for detail in _details(error))
    return [cause for cause in found if isinstance(cause, BaseException)]


def one_line(error: BaseException) -> str:
    causes = [detail["msg"] for detail in _details(error)] or [str(error)]
    return " ".join(" ".join(causes).removeprefix("Value error, ").split())


def _details(error: BaseException) -> list[dict[str, Any]]:
    """vLLM's configuration wraps errors in pydantic's, which also prints the whole input."""
    errors = getattr(error, "errors", None)
    return errors() if callable(errors) else []


def _origin(error: BaseException) -> str:
    """The innermost module of ours or of vLLM's that the error passed through."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return next((name for name in reversed(modules) if name.startswith(("vllm.", "hpu_attn."))), "")
