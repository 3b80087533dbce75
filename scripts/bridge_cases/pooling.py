"""Tiny models that embed or score, in vLLM's engine. Each is judged by transformers' numbers."""

from functools import partial
from tempfile import TemporaryDirectory

from scripts.bridge_cases.findings import verdicts
from scripts.bridge_cases.models import BY_LAYER, ONE_GRAPH
from tests.device.on_double.engines import engine_on_double
from tests.device.on_double.ranks import two_ranks_on_double
from tests.doubles.bridge_worker import BridgeWorker
from tests.models import random_prompts
from tests.pooling import check_embeddings, check_pairs, save_pooling_model

OPTIONS = {"dtype": "float32", "skip_tokenizer_init": False, "max_num_batched_tokens": 256}
PROMPTS = random_prompts([64, 1, 50, 60])  # An encoder's attention has several rows for them.


def embeddings(architecture: str, method: str, flags: dict[str, str]) -> None:
    from vllm.config import PoolerConfig

    options = OPTIONS | {"pooler_config": PoolerConfig(pooling_type=method)}
    with TemporaryDirectory() as folder:
        model = save_pooling_model(folder, architecture)
        with engine_on_double(model, flags, kv_cache_memory_bytes=2**18, **options) as (engine, _):
            check_embeddings(engine, model, PROMPTS, method)


def cross_encoder_on_two_ranks(flags: dict[str, str]) -> None:
    with TemporaryDirectory() as folder:
        model = save_pooling_model(folder, "BertForSequenceClassification", num_labels=1)
        with two_ranks_on_double(model, BridgeWorker, flags, **OPTIONS) as engine:
            check_pairs(engine, model)
            for of_rank in engine.llm.collective_rpc("verdicts"):
                verdicts.extend(of_rank)
    assert any(verdict.all_reduces for verdict in verdicts), "No graph has an all-reduce."


CASES = {
    "pooling by an encoder, by layer": partial(embeddings, "RobertaModel", "MEAN", BY_LAYER),
    "pooling by an encoder, as one graph": partial(embeddings, "BertModel", "CLS", ONE_GRAPH),
    "pooling by a decoder": partial(embeddings, "Qwen3Model", "LAST", BY_LAYER),
    "pooling by a tensor-parallel cross-encoder": partial(cross_encoder_on_two_ranks, BY_LAYER),
}
