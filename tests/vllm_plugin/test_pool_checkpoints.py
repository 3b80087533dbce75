"""Entries are saved under the key of what was loaded, whatever happens to the files."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

from hpu_attn.config.errors import InputError
from hpu_attn.pool.weights import marks_of
from tests.engines import counters, greedy
from tests.models import random_prompts
from tests.pool.pooled import computed, entry_files, pool, spaces_of

[PROMPT] = random_prompts([43])


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@contextmanager
def after(owner, name, action):
    """Runs `action` whenever that method has returned."""
    method = getattr(owner, name)

    def then_act(*args, **kwargs):
        result = method(*args, **kwargs)
        action()
        return result

    with patch.object(owner, name, then_act):
        yield


def test_a_link_that_moves_during_warm_up_leaves_the_entries_with_the_loaded_model(
    engine, tiny_model, tmp_path
):
    from hpu_attn.vllm_plugin.worker import Worker

    a, b, link = tiny_model(), tiny_model(seed=1), tmp_path / "current"
    arguments = pool(tmp_path / "pool")
    point(link, a)
    with (
        after(Worker, "compile_or_warm_up_model", lambda: point(link, b)),
        engine(str(link), **arguments) as running,
    ):
        assert computed(running, a, [PROMPT]) == 43
    with engine(str(link), **arguments) as running:
        assert computed(running, b, [PROMPT]) == 43
    with engine(a, **arguments) as running:
        assert computed(running, a, [PROMPT]) == 3


@pytest.mark.parametrize("moment", ["configuration", "weights"])
def test_a_link_that_moves_during_the_load_stops_the_start(engine, tiny_model, tmp_path, moment):
    from vllm.config import ModelConfig

    from hpu_attn.vllm_plugin.layers.model import VllmModel

    link, other = tmp_path / "current", tiny_model(seed=1, rms_norm_eps=0.1)
    steps = {
        "configuration": (ModelConfig, "_verify_quantization"),
        "weights": (VllmModel, "__init__"),
    }
    point(link, tiny_model())
    with (
        after(*steps[moment], lambda: point(link, other)),
        pytest.raises(InputError, match=r"has changed while .*current was being loaded"),
        engine(str(link), **pool(tmp_path / "pool")),
    ):
        pass
    assert not entry_files(tmp_path / "pool")


def test_marks_see_every_change_though_sizes_and_dates_stay(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner/model.bin").write_text(name)
        os.utime(tmp_path / name / "inner/model.bin", (0, 0))
    link, file = tmp_path / "current", tmp_path / "a/inner/model.bin"
    point(link, tmp_path / "a")
    changes = [
        lambda: [point(link, tmp_path / name) for name in ("b", "a")],
        lambda: shutil.copy2(tmp_path / "b/inner/model.bin", file),
        lambda: file.with_name("more.safetensors").touch(),
        file.unlink,
    ]
    for change in changes:
        before = marks_of(link / "inner")
        file.read_bytes()
        file.with_name("notes.txt").touch()
        assert marks_of(link / "inner") == before
        wait_for_the_files_clock(tmp_path / "clock")
        change()
        assert marks_of(link / "inner") != before


def wait_for_the_files_clock(file):
    """It advances only every few milliseconds."""
    file.touch()
    start = file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == start:
        file.touch()


def test_a_plugins_class_and_an_edited_vllm_miss(engine, tiny_model, tmp_path, monkeypatch):
    from vllm.model_executor.models import llama

    from hpu_attn.vllm_plugin.connector.code import foreign_code

    model, arguments = tiny_model(), pool(tmp_path / "pool")
    with engine(model, **arguments) as running:
        assert computed(running, model, [PROMPT]) == 43
        [module] = running.llm.apply_model(lambda module: module)
    assert foreign_code(module) == set()
    read = Path.read_bytes

    def edited(file):
        return read(file) + b"#" * (file == Path(llama.__file__))

    with patch.object(Path, "read_bytes", edited), engine(model, **arguments) as running:
        assert computed(running, model, [PROMPT]) == 43
    module.__class__ = type("OfAPlugin", (type(module),), {"__module__": "tests.models"})
    assert len(foreign_code(module)) == 1


def test_entries_that_were_stored_without_the_chosen_fp8_scales_miss(engine, tiny_model, tmp_path):
    model = str(shutil.copytree(tiny_model(), tmp_path / "model"))
    weights = load_file(f"{model}/model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"] *= 500
    save_file(weights, f"{model}/model.safetensors")
    arguments = pool(tmp_path) | {"kv_cache_dtype": "fp8"}
    hits = []
    for _ in range(2):
        with engine(model, **arguments) as running:
            greedy(running, [PROMPT], 1)
            hits.append(running.pool_counters()["hit_blocks"])
            unscaled = spaces_of(running.llm.llm_engine.vllm_config)
    assert hits == [0, 5]
    labelled = {file.name.split(".")[1] for file in tmp_path.glob("hpu_attn.*.json")}
    assert len(labelled) == 1
    assert labelled.isdisjoint(space.name for space in unscaled)


def test_servers_with_one_api_key_each_share_only_what_has_a_salt(engine, tiny_model, tmp_path):
    from vllm import SamplingParams

    from hpu_attn.vllm_plugin.translation.tenants import SOLE_TENANT

    model, [public] = tiny_model(), random_prompts([43], seed=1)
    salted = {"prompt_token_ids": PROMPT, "cache_salt": "ours"}
    with engine(model, **pool(tmp_path)) as keyless:
        computed(keyless, model, [public])
    for tenant, expected in (("a", [3, 43, 43]), ("b", [3, 43, 3]), ("a", [3, 3, 3])):
        with engine(model, additional_config={SOLE_TENANT: tenant}, **pool(tmp_path)) as running:
            found = [computed(running, model, [prompt]) for prompt in (public, PROMPT)]
            before = counters(running)["tokens"]
            running.llm.generate(salted, SamplingParams(max_tokens=1), use_tqdm=False)
            assert [*found, counters(running)["tokens"] - before] == expected
