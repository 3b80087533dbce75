"""Tells which checkpoint a worker has loaded, and makes sure that it stayed the same meanwhile."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import VllmConfig

from hpu_attn.config.errors import InputError
from hpu_attn.pool.weights import Marks, changed_files, file_digests, marks_of, repository_of
from hpu_attn.vllm_plugin.versions.pool_arguments import (
    config_files,
    digests_of,
    digests_read_by_vllm,
    requested_revision,
)

Fields = dict[str, object]
_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version")


@dataclass(frozen=True)
class Checkpoint:
    weights: Fields  # their identity
    released_weights: list[Fields]  # the identities that the first release gave them
    configuration: dict[str, Fields]  # by the name of its file


class PinnedCheckpoint:
    """Make it before the weights are read, and call `identify` or `check` after.

    It notes what would betray a change of the files. Their bytes are hashed only after the load,
    during which other ranks wait for this one in collectives that have a time limit.
    """

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._source = config.model_config.model_weights or config.model_config.model
        self._is_local = Path(self._source).exists()
        self._marks = self._marks_now()
        self._config_digests = digests_read_by_vllm(config) or self._config_digests_now()
        self.check()

    def identify(self) -> Checkpoint:
        """Reads all of the files."""
        try:
            weights, released_weights = self._weights()
            paths = config_files(self._config.model_config)
            configuration = {name: model_fields(path.read_bytes()) for name, path in paths.items()}
        finally:
            self.check()
        return Checkpoint(weights, released_weights, configuration)

    def check(self) -> None:
        now = self._marks_now()
        # The load of a hub model may download further files of its commit.
        names = {*self._marks, *now} if self._is_local else self._marks.keys()
        changed = [name for name in sorted(names) if now.get(name) != self._marks.get(name)]
        digests = self._config_digests_now()
        changed += [name for name, old in self._config_digests.items() if digests.get(name) != old]
        if changed:
            raise InputError(
                f"{changed[0]} has changed while {self._source} was being loaded, so the KV pool "
                "cannot tell which model this server holds. Start it again."
            )

    def _config_digests_now(self) -> dict[str, str]:
        return digests_of(config_files(self._config.model_config))

    def _marks_now(self) -> Marks:
        folder = None if self._declared_weights() else self._folder()
        return marks_of(folder) if folder else {}

    def _declared_weights(self) -> Fields | None:
        """Their identity, if it does not come from files."""
        model = self._config.model_config
        if name := self._config.kv_transfer_config.get_from_extra_config("weights", None):
            return {"name": name, "revision": requested_revision(model)}
        if self._config.load_config.load_format == "dummy":
            return {"seed": model.seed}
        return None

    def _weights(self) -> tuple[Fields, list[Fields]]:
        """Their identity, and those that the first release gave them."""
        if declared := self._declared_weights():
            return declared, [declared]
        folder = self._folder()
        files = file_digests(folder) if folder else {}
        if not folder or not files:
            raise InputError(
                f"The KV pool cannot tell which weights {self._source} holds. Name them, with "
                '"weights": "a name of your choice" in kv_connector_extra_config.'
            )
        revision = requested_revision(self._config.model_config)
        by_files: Fields = {"files": files, "revision": revision}
        if not (repository := repository_of(folder)):
            return by_files, [by_files]
        changed = {name: files[name] for name in changed_files(folder)}
        online: Fields = {"repository": repository, "commit": folder.name}
        # The online key would not have told changed files from the commit's own.
        released = [by_files] if changed and self._is_local else [online, by_files]
        return {"commit": folder.name, "changed": changed}, released

    def _folder(self) -> Path | None:
        """A branch moves, so the local cache is asked for its commit."""
        if Path(self._source).exists():
            return Path(self._source).absolute()
        try:
            snapshot = snapshot_download(
                self._source,
                revision=self._config.model_config.revision,
                cache_dir=self._config.load_config.download_dir,
                local_files_only=True,
                allow_patterns=[],
            )
        except (OSError, ValueError):
            return None
        return Path(snapshot)


def model_fields(text: str | bytes) -> Fields:
    """Reads a configuration in JSON, without the fields that only tell how it was saved."""
    fields = json.loads(text)
    return {name: value for name, value in fields.items() if name not in _NOT_OF_THE_MODEL}
