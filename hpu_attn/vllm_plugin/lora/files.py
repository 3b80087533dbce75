"""Reads an adapter as PEFT saves it. A message continues "The adapter cannot be loaded: ..."."""

import hashlib
import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from hpu_attn.config import strict_json
from hpu_attn.config.errors import InputError, finite_float, positive_int
from hpu_attn.config.fields import convert
from hpu_attn.config.files import read_at_most
from hpu_attn.pool.keys import digest_of

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PEFTS_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(r"(.+)\.lora_([AB])\.weight")
_ROUTED_EXPERTS = re.compile(r"(^|\.)experts\.")
# With any of these options an adapter is more than a product BA added to a weight.
_REFUSED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_CHANGE_THE_BASE = ("corda", "loftq", "lora_ga", "olora", "pissa")  # of `init_lora_weights`


class Factors(NamedTuple):
    """`b @ a` is added to a module's weight."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], scaled


class AdapterFiles(NamedTuple):
    digest: str  # of the very bytes that were parsed
    modules: dict[str, Factors]  # by transformers' names


def read_adapter(
    path: str, max_rank: int, dtype: torch.dtype, is_unused: Callable[[str], bool] | None = None
) -> AdapterFiles:
    """`path` is a folder, or a repository on the Hugging Face Hub.

    `is_unused` tells by a tensor's name that it cannot change a result, so that it is left out.
    """
    folder = Path(path).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        folder = Path(snapshot_download(path, allow_patterns=[_CONFIG, *_WEIGHTS]))
    file = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if not (file and (folder / _CONFIG).is_file()):
        raise InputError(f"it is not a folder with {_CONFIG} and {' or '.join(_WEIGHTS)}.")
    config = _read_config(folder / _CONFIG)
    content = file.read_bytes()
    modules = {
        name: _factors(name, pair, config, max_rank, dtype)
        for name, pair in _pairs(_tensors(file.name, content), is_unused).items()
    }
    digest = digest_of({"config": config, "weights": hashlib.sha256(content).hexdigest()})
    return AdapterFiles(digest, modules)


def _read_config(file: Path) -> dict[str, Any]:
    try:
        config = convert(strict_json.load(read_at_most(file, 1024)), dict)
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from None
    for parameter in config.get("target_parameters") or ():
        _refuse_routed_experts(str(parameter))
    refused = [name for name in _REFUSED_OPTIONS if config.get(name)]
    plain = {"peft_type": "LORA", "bias": "none"}
    refused += [name for name, value in plain.items() if config.get(name, value) != value]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        refused.append("init_lora_weights")
    if refused:
        raise InputError(
            f"hpu_attn does not support {refused[0]}={config[refused[0]]!r:.60}. Merge the "
            "adapter into the model, and serve that."
        )
    return config


def _refuse_routed_experts(name: str) -> None:
    if _ROUTED_EXPERTS.search(name):
        raise InputError(
            f"it changes {name:.200}, and routed experts take no adapter. Merge the adapter into "
            "the model, and serve that."
        )


def _tensors(name: str, content: bytes) -> dict[str, Tensor]:
    try:
        if name.endswith(".safetensors"):
            return safetensors.torch.load(content)
        return torch.load(io.BytesIO(content), "cpu", weights_only=True)
    except Exception as error:  # The two readers have many kinds.
        raise InputError(f"{name} cannot be read ({error!r:.200}).") from None


def _pairs(
    tensors: Mapping[str, Tensor], is_unused: Callable[[str], bool] | None
) -> dict[str, dict[str, Tensor]]:
    """Each module's tensors, under "A" and "B"."""
    if not tensors:
        raise InputError("it has no weights.")
    pairs: dict[str, dict[str, Tensor]] = {}
    for stored_name, tensor in tensors.items():
        name = stored_name.removeprefix(_PEFTS_PREFIX)
        if is_unused and is_unused(name):
            continue
        _refuse_routed_experts(name)
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise InputError(
                f"it has {name}, but only lora_A and lora_B of linear layers are supported. "
                "Merge the adapter into the model, and serve that."
            )
        pairs.setdefault(match[1], {})[match[2]] = tensor
    return pairs


def _factors(
    name: str, pair: dict[str, Tensor], config: dict[str, Any], max_rank: int, dtype: torch.dtype
) -> Factors:
    rank = positive_int("r", _option(name, config.get("rank_pattern"), config.get("r")))
    alpha = _option(name, config.get("alpha_pattern"), config.get("lora_alpha"))
    scale = finite_float("lora_alpha", alpha) / (rank**0.5 if config.get("use_rslora") else rank)
    if rank > max_rank:
        raise InputError(f"its rank is {rank}, above --max-lora-rank {max_rank}.")
    if len(pair) != 2 or not all(x.dim() == 2 and x.is_floating_point() for x in pair.values()):
        raise InputError(f"{name} needs both lora_A and lora_B, as matrices of floats.")
    if (ranks := (pair["A"].shape[0], pair["B"].shape[1])) != (rank, rank):
        raise InputError(f"lora_A and lora_B of {name} have the ranks {ranks}, but r is {rank}.")
    factors = Factors(pair["A"].detach().to(dtype), (pair["B"].detach().float() * scale).to(dtype))
    # Every token is multiplied by every slot's B, if only with zeros, and 0 * NaN is NaN.
    if not all(x.isfinite().all() for x in factors):
        raise InputError(f"the weights of {name} are not finite in {dtype}.")
    return factors


def _option(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """The value of the first pattern that matches the end of the module's name, from a dot on."""
    matches = (x for x in patterns or () if re.search(rf"(?:^|\.)(?:{x})$", module))
    return patterns.get(next(matches, ""), default) if patterns else default
