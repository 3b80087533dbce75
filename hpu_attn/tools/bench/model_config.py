"""The attention of a user's model on one device, from its config alone."""

from importlib.util import find_spec
from json import JSONDecodeError
from typing import Any

from hpu_attn.config.errors import InputError, positive_int
from hpu_attn.tools.bench.cases import MODELS, Model


def read_model(name: str, ranks: int) -> Model:
    """`name` is one of MODELS, a folder or a name on Hugging Face. `ranks` is the TP size."""
    whole = MODELS.get(name) or _from_config(name)
    if ranks == 1:
        return whole
    if whole.heads % ranks or max(whole.kv_heads, ranks) % min(whole.kv_heads, ranks):
        raise InputError(
            f"--tensor-parallel-size {ranks} cannot divide the {whole.head_counts} heads of {name}."
        )
    heads = whole.heads // ranks
    kv_heads = max(1, whole.kv_heads // ranks)
    return whole._replace(name=f"{name} at TP={ranks}", heads=heads, kv_heads=kv_heads)


def _from_config(name: str) -> Model:
    if not find_spec("transformers"):
        raise InputError(
            f"Reading the config of {name!r} needs transformers. "
            f"Install it, or use one of {', '.join(MODELS)}."
        )
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        return _of_full_layers(name, config.get_text_config(), config.model_type)
    except Exception as error:  # Each kind of config raises errors of its own for a wrong value.
        cause = str(error)
        if isinstance(error.__context__, JSONDecodeError | UnicodeDecodeError):
            cause += f" {error.__context__}."  # transformers does not say what is wrong, or where.
        raise InputError(
            f"Model {name!r} is not one of {', '.join(MODELS)}, "
            f"and its config cannot be read: {cause}"
        ) from None


def _of_full_layers(name: str, config: Any, model_type: str) -> Model:
    """Those of the widest window, since the others always gather."""

    def first(*keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if getattr(config, key, None) is not None), keys[-1])
        value = getattr(config, key, None)
        return positive_int(key, default if value is None else value)

    heads = first("num_attention_heads")
    if rank := getattr(config, "kv_lora_rank", None):
        return Model(name, heads, 1, rank + first("qk_rope_head_dim"), rank, None, model_type)
    kv_heads = first(
        "num_global_key_value_heads", "num_key_value_heads", "num_kv_heads", default=heads
    )
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", 0):
        kv_heads = 1
    if heads % kv_heads:
        raise InputError(f"its {heads} heads are not divisible by its {kv_heads} KV heads.")
    size = first("global_head_dim", "head_dim", default=first("hidden_size") // heads)
    has_full = "full_attention" in (getattr(config, "layer_types", None) or ())
    window = None if has_full else getattr(config, "sliding_window", None)
    return Model(name, heads, kv_heads, size, None, window or None, model_type)
