"""The kinds of model that are soaked. Each function saves a tiny one in a folder."""

import json
from dataclasses import dataclass
from pathlib import Path

from scripts.soak.traffic import IMAGE_FAMILY, ChatWithPictures, Completion, Embeddings
from tests.drafters import save_head, speculation
from tests.four_bit import DENSE, Int4, save_int4, save_mxfp4
from tests.hybrids import TWO_LAYERS, save_hybrid
from tests.images import save_image_model
from tests.models import save_tiny_model
from tests.pooling import save_pooling_model

PREEMPTIONS = "vllm:num_preemptions_total"
BLOCK_COPIES = "hpu_attn:block_copies_total"
PREFIX_HITS = "vllm:prefix_cache_hits_total"
PICTURE_HITS = "vllm:mm_cache_hits_total"
ACCEPTED_DRAFTS = "vllm:spec_decode_num_accepted_tokens_total"
UNDER_PRESSURE = (PREEMPTIONS, BLOCK_COPIES, PREFIX_HITS)

_SMALL_CACHE = ("--max-model-len=256", "--block-size=8", "--num-gpu-blocks-override=120")
_TOKEN_IDS = ("--skip-tokenizer-init", *_SMALL_CACHE)


@dataclass
class Deployment:
    model: str
    reference: str  # the folder that transformers reads
    arguments: tuple[str, ...] = _TOKEN_IDS
    request: type = Completion
    counters: tuple[str, ...] = UNDER_PRESSURE  # A soak that leaves one at 0 has tried too little.


def dense(folder: Path) -> Deployment:
    model = save_tiny_model(folder)
    return Deployment(model, model)


def gated_delta(folder: Path) -> Deployment:
    model = save_hybrid(folder, "Qwen3.5", **TWO_LAYERS)
    return Deployment(model, model)


def mamba(folder: Path) -> Deployment:
    model = save_hybrid(folder, "Granite 4.0-H", mamba_d_state=4)
    return Deployment(model, model)


def images(folder: Path) -> Deployment:
    model = save_image_model(folder, IMAGE_FAMILY)
    # Whatever vLLM keeps of the pictures must have reached its limit before memory is compared.
    arguments = (*_SMALL_CACHE, "--mm-processor-cache-gb=0.001")
    return Deployment(model, model, arguments, ChatWithPictures, (*UNDER_PRESSURE, PICTURE_HITS))


def embeddings(folder: Path) -> Deployment:
    model = save_pooling_model(folder, "BertModel")
    return Deployment(model, model, arguments=(), request=Embeddings, counters=())


def int4(folder: Path) -> Deployment:
    plain = save_tiny_model(folder / "plain", "qwen2", **DENSE)
    twins = save_int4(plain, folder, Int4("awq", 64))
    return Deployment(twins.stored, twins.dequantized)


def mxfp4(folder: Path) -> Deployment:
    twins = save_mxfp4(folder)
    return Deployment(twins.stored, twins.dequantized)


def eagle3(folder: Path) -> Deployment:
    head = save_head(folder, "EAGLE-3")
    return _with_drafts(head.model, head.arguments)


def mtp(folder: Path) -> Deployment:
    head = save_head(folder, "Qwen3.5")
    return _with_drafts(head.model, head.arguments)


def draft_model(folder: Path) -> Deployment:
    model = save_tiny_model(folder)
    return _with_drafts(model, speculation("draft_model", model))


def _with_drafts(model: str, settings: dict) -> Deployment:
    argument = "--speculative-config=" + json.dumps(settings["speculative_config"])
    counters = (*UNDER_PRESSURE, ACCEPTED_DRAFTS)
    return Deployment(model, model, (*_TOKEN_IDS, argument), counters=counters)


_ALL = (dense, gated_delta, mamba, images, embeddings, int4, mxfp4, eagle3, mtp, draft_model)
KINDS = {save.__name__: save for save in _ALL}
