"""Tiny vision towers, each judged by transformers' embeddings."""

from functools import partial
from tempfile import TemporaryDirectory

from scripts.bridge_cases.findings import verdicts
from scripts.bridge_cases.models import BY_LAYER, ONE_GRAPH
from tests.device.on_double.engines import engine_on_double
from tests.device.on_double.ranks import two_ranks_on_double
from tests.doubles.bridge_worker import BridgeWorker
from tests.images import picture, save_image_model
from tests.towers import ENGINE, TOWERS, TowerTrial, reference_embeddings

OPTIONS = ENGINE | {"dtype": "float32", "kv_cache_memory_bytes": 2**20}


def check_tower(worker: object, model: str, family: str) -> None:
    trial = TowerTrial(worker, full_warmup=False)  # Only the picture's buckets are compiled.
    trial.check([reference_embeddings(model, family, picture(40, 24))])


class TowerWorker(BridgeWorker):
    def check_tower(self, model: str, family: str) -> None:
        check_tower(self, model, family)


def one_rank(family: str, flags: dict[str, str]) -> None:
    with TemporaryDirectory() as folder:
        model = save_image_model(folder, family)
        with engine_on_double(model, flags, **OPTIONS) as (_, worker):
            check_tower(worker, model, family)


def two_ranks(family: str, flags: dict[str, str]) -> None:
    with TemporaryDirectory() as folder:
        model = save_image_model(folder, family)
        with two_ranks_on_double(model, TowerWorker, flags, **OPTIONS) as engine:
            engine.llm.collective_rpc("check_tower", args=(model, family))
            for of_rank in engine.llm.collective_rpc("verdicts"):
                verdicts.extend(of_rank)
    assert any(verdict.all_reduces for verdict in verdicts), "No graph has an all-reduce."


CASES = {f"tower of {family}": partial(one_rank, family, BY_LAYER) for family in TOWERS}
CASES["tower of Qwen3-VL, as one graph"] = partial(one_rank, "Qwen3-VL", ONE_GRAPH)
# Beside its all-reduces, this one gathers the ranks' results twice.
CASES["tensor-parallel tower of Llama 4"] = partial(two_ranks, "Llama 4", BY_LAYER)
CASES["tensor-parallel tower of Qwen3-VL"] = partial(two_ranks, "Qwen3-VL", BY_LAYER)
