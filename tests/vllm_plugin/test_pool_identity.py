"""One model has one key, and the keys that the first release gave it still hit."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from hpu_attn.config.errors import InputError
from tests.models import random_prompts
from tests.pool.pooled import computed, entry_files, pool, spaces_of

# Never regenerate this file. The first release made the keys under "released", from "loaded".
PINNED = json.loads((Path(__file__).parents[1] / "pool/keys.json").read_text())


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The pinned checkpoint as owner/model, in the hub's cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, blob = tmp_path / "models--owner--model", hashlib.sha256(b"weights").hexdigest()
    folder = repository / "snapshots" / PINNED["commit"]
    for own in (folder, repository / "blobs", repository / "refs"):
        own.mkdir(parents=True)
    (repository / "refs/main").write_text(PINNED["commit"])
    (repository / "blobs" / blob).write_bytes(b"weights")
    (folder / "model.safetensors").symlink_to(f"../../blobs/{blob}")
    (folder / "config.json").write_text(json.dumps(PINNED["config"]))
    return folder


def keys(folder, name=None, loaded=PINNED["loaded"], weights=None, **arguments):
    """The key to save under, and then the others. Online, vLLM keeps the `name` of a hub model."""
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    arguments |= {"skip_tokenizer_init": True, "dtype": "float32", "block_size": 16}
    config = EngineArgs(str(folder), **arguments).create_engine_config()
    transfer = pool("unused", weights=weights)["kv_transfer_config"]
    config.kv_transfer_config, model = KVTransferConfig(**transfer), config.model_config
    model.model = name or model.model
    with patch.object(type(model.hf_config), "to_json_string", return_value=json.dumps(loaded)):
        return [space.keys_of_block("00")[0] for space in spaces_of(config)]


def test_the_keys_are_as_pinned_online_offline_and_for_a_copy(snapshot, tmp_path):
    current, released = PINNED["current"], PINNED["released"]
    expected = [current["commit"], released["online"], released["files"]]
    assert keys(snapshot, "owner/model") == keys(snapshot) == expected
    copy = shutil.copytree(snapshot, tmp_path / "copy")
    assert keys(copy) == [current["files"], released["files"]]


def test_an_upgrade_of_transformers_keeps_the_key(snapshot):
    upgraded = PINNED["loaded"] | {"a_new_default": True}
    resaved = PINNED["config"] | {"transformers_version": "9.0", "_name_or_path": "elsewhere"}
    (snapshot / "config.json").write_text(json.dumps(resaved, indent=2, sort_keys=True))
    assert keys(snapshot, loaded=upgraded)[0] == PINNED["current"]["commit"]


def test_whatever_changes_the_model_changes_the_key(snapshot):
    def by_function(value):
        def override(config):
            config.rms_norm_eps = value
            return config

        loaded = PINNED["loaded"] | {"rms_norm_eps": value}
        return keys(snapshot, loaded=loaded, hf_overrides=override)[0]

    found = [keys(snapshot, "owner/model")[0], by_function(0.1), by_function(0.2)]
    found += [keys(snapshot, hf_overrides={"rms_norm_eps": x})[0] for x in (0.1, 0.2)]
    (snapshot / "config.json").write_text(json.dumps(PINNED["config"] | {"rms_norm_eps": 0.3}))
    found.append(keys(snapshot, "owner/model")[0])
    moved = shutil.copytree(snapshot, snapshot.with_name("c" * 40), symlinks=True)
    (snapshot.parents[1] / "refs/main").write_text(moved.name)
    found.append(keys(moved, "owner/model")[0])
    assert keys(snapshot, "owner/model", revision=snapshot.name)[0] == found[-2]
    (moved / "model.safetensors").unlink()
    (moved / "model.safetensors").write_bytes(b"fine-tuned")
    edited, _ = keys(moved)  # The commit's own entries are no longer among its keys.
    assert len({*found, edited}) == len(found) + 1


def test_other_weights_need_a_name(snapshot):
    with pytest.raises(InputError, match="cannot tell which weights owner/absent holds"):
        keys(snapshot, "owner/absent")
    assert keys(snapshot, weights="ours") == keys(snapshot, "owner/model", weights="ours")


def test_entries_under_the_released_key_hit_and_are_continued(engine, tiny_model, tmp_path):
    from hpu_attn.vllm_plugin.connector import identity, scheduler

    def released_only(*arguments):
        return identity.key_spaces(*arguments)[1:]

    model, [prompt] = tiny_model(), random_prompts([43])
    with (
        patch.object(scheduler, "key_spaces", released_only),
        engine(model, **pool(tmp_path)) as old,
    ):
        computed(old, model, [prompt[:25]])
    for file in tmp_path.glob("hpu_attn.*"):  # That release kept no index and no labels.
        if file.is_file():
            file.unlink()
    with engine(model, enable_prefix_caching=False, **pool(tmp_path)) as new:
        assert [computed(new, model, [prompt]) for _ in range(2)] == [43 - 24, 3]
    assert len(entry_files(tmp_path)) == 5
