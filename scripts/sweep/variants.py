"""Varies each field of a family's configuration that transformers' code reads, one at a time."""

import dataclasses
from copy import deepcopy
from unittest.mock import patch

from transformers import PreTrainedConfig

from scripts.sweep.sizes import POSITIONS
from scripts.sweep.tiny import field_names
from scripts.sweep.trial import logprobs_of

_SLIDING, _FULL = "sliding_attention", "full_attention"
_RECURRENT = "linear_attention"
_HYBRID_LAYERS = [[_FULL, _RECURRENT], [_RECURRENT, _RECURRENT], [_FULL, _FULL]]
_ACTIVATIONS = ["silu", "gelu", "gelu_pytorch_tanh"]
# For these the type does not suggest a value. Each that transformers accepts is tried.
_BY_NAME = {
    "activation": _ACTIVATIONS,
    "activation_function": _ACTIVATIONS,
    "hidden_act": _ACTIVATIONS,
    "hidden_activation": _ACTIVATIONS,
    "layer_types": [[_FULL, _SLIDING], [_SLIDING, _FULL], [_SLIDING, _SLIDING], [_FULL, _FULL]],
    "mlp_layer_types": [["sparse", "dense"], ["sparse", "sparse"], ["dense", "dense"]],
    "mlp_only_layers": [[1]],
    "moe_layers": [[0]],
    "no_rope_layers": [[0, 1], [1, 1]],
    "num_attention_heads_per_layer": [[4, 8]],
    **{name: [3] for name in ("num_hidden_layers", "n_layer", "n_layers", "num_layers")},
    "original_max_position_embeddings": [POSITIONS // 3],
    "partial_rotary_factor": [0.75],
    "rope_theta": [50.0],
    "topk_group": [2],
    "num_key_value_heads": [1, 2, 4],
    "sliding_window": [7, None],
    "head_dim": [32],
    "is_causal": [False],
    "use_bidirectional_attention": [True, "all"],
    "topk_method": ["greedy", "group_limited_greedy"],
    "expert_selection_fn": ["softmax", "sigmoid"],
    "shared_expert_combination_strategy": ["average", "sum"],
    "gating": ["per-element"],
    "position_embedding_type": ["nope"],
    "time_step_limit": [(0.5, 1.0)],
}
# They name tokens, or steer only the initial weights, training or the form of the output.
_IDLE = ("token_id", "init", "drop", "use_cache", "output_router", "aux_loss", "summary_")

_SHORT = POSITIONS // 2
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": _SHORT}
_YARN |= {"beta_fast": 2.0, "beta_slow": 0.5}
_LLAMA_3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": _SHORT}
_ROPES = {
    "default": {"rope_type": "default"},
    "rope_theta": {"rope_theta": 50.0},
    "partial_rotary_factor": {"partial_rotary_factor": 0.75},
    "linear": {"rope_type": "linear", "factor": 2.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "llama3": _LLAMA_3,
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "proportional, factor": {"rope_type": "proportional", "factor": 2.0},
    "yarn": _YARN,
    "yarn, truncate": _YARN | {"truncate": False},
    "yarn, attention_factor": _YARN | {"attention_factor": 1.5},
    "yarn, mscale": _YARN | {"mscale": 3.0},
    "yarn, mscale_all_dim": _YARN | {"mscale": 3.0, "mscale_all_dim": 0.5},
    "longrope": _LONGROPE,
    "longrope, attention_factor": _LONGROPE | {"attention_factor": 1.5},
}
_OF_ANY_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_", "llama_4_scaling_beta")


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str  # the field and its value
    settings: dict
    may_be_idle: bool = False  # It is tried even if transformers' result stays the same.


def variants_of(family):
    """transformers may reject some of them, and others may leave its results as they are."""
    model = family.build(family.settings())
    read = _names_read(family)
    for path, config in _parts(model.config):
        is_text = not family.is_multimodal or path
        names = (field_names(type(config)) | read) if is_text else {"tie_word_embeddings"}
        if "use_sliding_window" in names:
            yield from _windows(family, path)
        for name in sorted(names - field_names(PreTrainedConfig)):
            if any(word in name for word in _IDLE):
                continue
            for label, value in _other_values(config, name, model):
                settings = _changed(family, path, {name: value})
                # Dynamic RoPE acts only past the length at which the results are compared.
                yield Variant(label, settings, may_be_idle=label.endswith("dynamic"))


def _changed(family, path, changes):
    settings = family.settings()
    part = settings.setdefault(path, {}) if path else settings
    part.update(deepcopy(changes))
    return settings


def _windows(family, path):
    """Qwen's window takes two fields, which give it to all layers, to some or to none."""
    for layers in range(3):
        changes = {"use_sliding_window": True, "max_window_layers": layers}
        label = f"use_sliding_window=True, max_window_layers={layers}"
        yield Variant(label, _changed(family, path, changes), may_be_idle=True)


def _parts(config):
    yield "", config
    for name in config.sub_configs:
        if name not in ("vision_config", "audio_config"):
            yield name, getattr(config, name)


def _names_read(family):
    """The code also asks for fields that the class does not declare, such as `head_dim`."""
    names = set()
    get = PreTrainedConfig.__getattribute__

    def recording(config, name):
        names.add(name)
        return get(config, name)

    with patch.object(PreTrainedConfig, "__getattribute__", recording):
        logprobs_of(family.build(family.settings()), [1, 2])
    return {name for name in names if name[0] != "_" and not hasattr(PreTrainedConfig, name)}


def _other_values(config, name, model):
    """Each with its label."""
    present = vars(config).get(name)
    if name == "rope_parameters":
        return list(_other_ropes(present, model)) if present else []
    if name in config.attribute_map or isinstance(getattr(type(config), name, None), property):
        return []
    values = _BY_NAME.get(name) or _values_by_type(config, name, present)
    if name == "layer_types" and _RECURRENT in (present or ()):
        values = _HYBRID_LAYERS
    return [(f"{name}={value}", value) for value in values if value != present]


def _values_by_type(config, name, present):
    annotation = next((str(x.type) for x in dataclasses.fields(config) if x.name == name), "")
    unset = [None] if "None" in annotation else []
    if isinstance(present, bool) or (present is None and "bool" in annotation):
        return [not present]
    if isinstance(present, float):
        return [0.3 if present < 0.01 else present * 0.4, *unset]
    if isinstance(present, int):
        smaller = [0, 1] if present <= 2 else []
        return [max(2 * present, 1), *smaller, *unset]
    if present is None and "float" in annotation:
        return [1.5]
    if present is None and "int" in annotation:
        return [2, 32]
    if present is None and not annotation:
        return [True, 0.5, 2]
    return []


def _other_ropes(present, model):
    """Where each type of layer has its own parameters, those of full attention vary."""
    is_nested = _FULL in present
    own = present[_FULL] if is_nested else present
    sizes = [len(x) for name, x in model.named_buffers() if _is_frequencies(name)]
    for label, changes in _ROPES.items():
        if is_nested and "truncate" in changes:  # transformers seeks it one level too high.
            continue
        kept = {key: x for key, x in own.items() if key.startswith(_OF_ANY_ROPE)}
        rope = (kept if "rope_type" in changes else own) | changes
        if rope["rope_type"] == "longrope" and sizes:
            rope["short_factor"] = [1 + index / 4 for index in range(sizes[0])]
            rope["long_factor"] = [3.0] * sizes[0]
        yield f"rope_parameters: {label}", present | {_FULL: rope} if is_nested else rope


def _is_frequencies(name):
    return name.endswith("inv_freq") and not any(x in name for x in ("sliding", "vis"))
