"""Gives the engine's layers the scales of an FP8 cache: the checkpoint's, or else measured ones."""

import logging
import re
import zlib
from collections.abc import Collection
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_world_group
from vllm.tokenizers import cached_tokenizer_from_config

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.engine.groups.paged import attention_layers
from hpu_attn.engine.kv_scales import calibrate
from hpu_attn.engine.model import Model
from hpu_attn.engine.options import Options
from hpu_attn.vllm_plugin.parallel import VllmRanks

logger = logging.getLogger(__name__)

# It mixes prose, dialogue, numbers, code and scripts, since each has large numbers of its own.
# Another text could give other scales, and then the KV pool's stored entries would miss.
_TEXT = """The ferry left the harbour at 6:45, an hour late, with 212 passengers and a piano.

User: Why does ice float, and what is 17% of 2,350?
Assistant: Water expands as it freezes, so ice is less dense. 0.17 * 2350 = 399.5.

def median(values: list[float]) -> float:
    ordered = sorted(values)  # O(n log n)
    return ordered[len(ordered) // 2]

{"id": 90417, "tags": ["urgent", null], "paid": false}

Der Zug fällt heute aus. ¿Dónde está la estación? Завтра будет снег. 明天早上我们去看海。

## NOTICE
- The tenant shall return all keys within thirty (30) days!
"""


def use_kv_scales(attentions: Collection[Any]) -> None:
    """vLLM has loaded a checkpoint's into its Attention layers, and left 1 where there are none."""
    for attention in attentions:
        scales = attention._k_scale_float, attention._v_scale_float
        if scales != (1, 1):
            attention.impl.layer.set_scales(*scales)


def calibrate_kv_scales(model: Model, options: Options, config: VllmConfig) -> None:
    """Measure those that the checkpoint lacks. Every rank calls it, before anything is compiled."""
    # A dry run has no numbers, and no size depends on a scale.
    if options.cache_dtype != FP8 or options.device.torch_device.type == "meta":
        return
    ranks = VllmRanks(get_world_group().rank)
    lacks_some = any(
        layer.checkpoint_scales is None for layer in attention_layers(model.layers).values()
    )
    if not ranks.agree_across_stages(lacks_some):
        return
    tokens = calibration_tokens(config.model_config)
    calibrate(model, options, ranks, tokens, config.scheduler_config.max_num_batched_tokens)
    measured = [layer.calibrated_scales for layer in attention_layers(model.layers).values()]
    logger.info(
        "The FP8 cache's scales were measured on %d tokens. In %d of %d layers they are not 1.",
        len(tokens),
        sum(scales not in (None, (1, 1)) for scales in measured),
        len(measured),
    )


def calibration_tokens(model: ModelConfig) -> list[int]:
    """The built-in text. Without a tokenizer, each word and sign stands for an arbitrary token."""
    tokenizer = cached_tokenizer_from_config(model)
    if tokenizer is not None:
        tokens = list(tokenizer.encode(_TEXT))
    else:
        tokens = [zlib.crc32(piece.encode()) for piece in re.findall(r"\w+|\S", _TEXT)]
    # The token that starts a text often has the largest numbers, and not every tokenizer adds it.
    first = getattr(model.hf_text_config, "bos_token_id", None)
    if isinstance(first, int) and tokens[0] != first:
        tokens.insert(0, first)
    vocabulary = model.get_vocab_size()
    return [token % vocabulary for token in tokens[: model.max_model_len]]
