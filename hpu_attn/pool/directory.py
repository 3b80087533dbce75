"""A store in a folder, with a size cap that holds across all the processes that use it."""

import fcntl
import hashlib
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hpu_attn.pool.folder_access import Access
from hpu_attn.pool.folder_index import SHARDS, Index, locked_index, tallied_bytes
from hpu_attn.pool.header import key_in
from hpu_attn.pool.stamps import now
from hpu_attn.pool.store import Data, Listed, Stamps, StoreError, Usage

# Nothing else in the folder is counted or removed.
_OWN_FILE = re.compile(r"(?P<name>[0-9a-f]{64})\.kv(?P<unfinished>\.[0-9a-f]{32})?")
_UNFINISHED = "hpu_attn.unfinished"  # a subfolder
_BESIDE_THE_SHARDS = re.compile(r"hpu_attn\.(index|tally|unfinished|[0-9a-f]{32}\.json)")
_ABANDONED_AFTER = 3600  # seconds
_EVICT_TO = 0.9  # of the cap, so that the next writes find room
# These keep a write's cost from growing with the folder.
_MOST_EVICTED_AHEAD = 32
_MOST_EVICTED = 4096
_MOST_SWEPT = 2048
_LONGEST_LABEL = 65536  # bytes


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(error.strerror or str(error)) from error


class DirectoryStore:
    """One file per key, named by the key's hash. Lookups and loads take no lock."""

    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder = folder
        self._max_size = max_size

    def path_of(self, key: str) -> Path:
        return Path(self._path(_name_of(key)))

    def open(self) -> list[str]:
        self.ping()
        self._apply_access()
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            return [f"A file cannot be written and locked ({error.strerror}), so nothing is saved"]
        return []

    @_as_store_error()
    def ping(self) -> None:
        if self._folder.exists() and not self._folder.is_dir():
            raise StoreError("It is not a folder")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)

    @_as_store_error()
    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        return [all(map(self._has, group)) for group in groups]

    @_as_store_error()
    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [_content(self._path(_name_of(key))) for key in keys]

    @_as_store_error()
    def put(self, entries: Mapping[str, Data], stamps: Stamps) -> int:
        if (largest := max(map(len, entries.values()))) > self._max_size:
            raise StoreError(f"An entry of {largest} bytes is above max_size")
        self.ping()  # Removing the folder is one way to empty the pool.
        contents = {f"{_name_of(key).hex()}.kv": data for key, data in entries.items()}
        access = Access.of(self._folder)
        with self._written(contents) as files, locked_index(self._folder) as index:
            self._sweep(index)
            # Until the sweep ends only some entries are known, and they must not bear all the loss.
            cap = max(self._max_size, index.used if index.unswept else 0)
            index.expect(sum(map(len, entries.values())))
            for (key, data), file in zip(entries.items(), files, strict=True):
                if stamps[key] < index.floor:
                    file.unlink()
                    continue
                path = self.path_of(key)
                access.make_folder(path.parent)
                file.replace(path)
                os.utime(path, ns=(stamps[key] * 1000,) * 2)  # A lost index is built from dates.
                index.add(_name_of(key), stamps[key], len(data))
            refused = sum(stamps[key] < index.floor for key in entries)
            return refused + (self._evict(index, cap) if index.used > cap else 0)

    @_as_store_error()
    def promote(self, stamps: Stamps) -> int:
        with locked_index(self._folder) as index:
            for key, stamp in stamps.items():
                if not index.promote(name := _name_of(key), stamp):
                    with suppress(FileNotFoundError):
                        index.adopt([(name, stamp, os.stat(self._path(name)).st_size)])
                        index.unswept = index.unswept or SHARDS  # Files were copied in.
            return index.highest_stamp()

    @_as_store_error()
    def label(self, labels: Mapping[str, bytes]) -> None:
        contents = {f"{_name_of(space).hex()}.kv": label for space, label in labels.items()}
        with self._written(contents) as files:
            for space, file in zip(labels, files, strict=True):
                file.replace(self._label_path(space))

    @_as_store_error()
    def usage(self) -> Usage:
        return Usage(tallied_bytes(self._folder), self._max_size)

    def close(self) -> None:
        """Nothing stays open between calls."""

    def entry_keys(self) -> Iterator[str]:
        return (entry.key for entry in self.listing() if entry.key)

    def listing(self) -> Iterator[Listed]:
        with _as_store_error():
            for shard in range(SHARDS):
                for name, (_, size) in self._files(self._folder / f"{shard:02x}").items():
                    with suppress(FileNotFoundError), open(self._path(name), "rb") as file:
                        key = key_in(file)
                        yield Listed(
                            name.hex(), key if key and _name_of(key) == name else None, size
                        )

    @_as_store_error()
    def read(self, entries: Sequence[Listed]) -> list[bytes | None]:
        return [_content(self._path(bytes.fromhex(entry.name))) for entry in entries]

    @_as_store_error()
    def remove(self, entries: Sequence[Listed]) -> None:
        with locked_index(self._folder) as index:
            for entry in entries:
                name = bytes.fromhex(entry.name)
                if os.path.exists(self._path(name)):  # A server may have evicted it since.
                    self._remove(index, name, entry.size)

    @_as_store_error()
    def labels(self) -> dict[str, bytes]:
        files = self._folder.glob(self._label_path("*").name)
        return {file.name.split(".")[1]: _content(file, _LONGEST_LABEL) or b"" for file in files}

    @_as_store_error()
    def unlabel(self, spaces: Sequence[str]) -> None:
        for space in spaces:
            self._label_path(space).unlink(missing_ok=True)

    @_as_store_error()
    def _apply_access(self) -> None:
        """Close off what is more open than the folder allows: entries, by their subfolders."""
        access = Access.of(self._folder)
        for path in self._folder.glob("hpu_attn.*"):
            if _BESIDE_THE_SHARDS.fullmatch(path.name):
                access.apply(path)
        for shard in self._folder.glob("[0-9a-f][0-9a-f]"):
            with suppress(OSError), os.scandir(shard) as files:
                # A subfolder such as "db" may be someone else's.
                if any(_OWN_FILE.fullmatch(file.name) for file in files):
                    access.apply(shard)

    def _path(self, name: bytes) -> str:
        return f"{self._folder}/{name[0]:02x}/{name.hex()}.kv"

    def _label_path(self, space: str) -> Path:
        return self._folder / f"hpu_attn.{space}.json"

    def _has(self, key: str) -> bool:
        return os.path.exists(self._path(_name_of(key)))

    @contextmanager
    def _written(self, contents: Mapping[str, Data]) -> Iterator[list[Path]]:
        """Whole files, for the caller to rename. Those that it leaves are removed."""
        folder = self._folder / _UNFINISHED
        access = Access.of(self._folder)
        access.make_folder(folder)
        self._files(folder, tidies=True)
        files = [folder / f"{name}.{uuid.uuid4().hex}" for name in contents]
        try:
            for file, data in zip(files, contents.values(), strict=True):
                # No fsync: what a power cut tears fails its checksum, and is computed again.
                with open(file, "wb", opener=access.open) as stream:
                    stream.write(data)
            yield files
        except OSError:
            for file in files:
                file.unlink(missing_ok=True)
            raise

    def _files(self, folder: Path, tidies: bool = False) -> dict[bytes, tuple[int, int]]:
        """The stamp and size of each entry. `tidies` removes what a writer has abandoned."""
        files = {}
        latest = now()
        with suppress(FileNotFoundError), os.scandir(folder) as found:
            for file in found:
                if match := _OWN_FILE.fullmatch(file.name):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        if match["unfinished"]:
                            if tidies and status.st_mtime < time.time() - _ABANDONED_AFTER:
                                os.unlink(file)
                        elif file.name.startswith(folder.name):
                            stamp = min(status.st_mtime_ns // 1000, latest)
                            files[bytes.fromhex(match["name"])] = stamp, status.st_size
        return files

    def _sweep(self, index: Index) -> None:
        count = 0
        while index.unswept and count < _MOST_SWEPT:
            files = self._files(self._folder / f"{index.shard:02x}", tidies=True)
            index.sweep(files)
            count += len(files)

    def _evict(self, index: Index, cap: int) -> int:
        """Evict down to the cap, and then a few entries more. Returns how many."""
        evicted = 0
        ahead = 0 if index.unswept else _MOST_EVICTED_AHEAD
        for _ in range(_MOST_EVICTED):
            if index.used <= cap:
                ahead -= 1
            if ahead < 0 or index.used <= cap * _EVICT_TO or not (lowest := index.lowest()):
                break
            name, stamp, size = lowest
            index.floor = max(index.floor, stamp)
            evicted += self._remove(index, name, size)
        return evicted

    def _remove(self, index: Index, name: bytes, size: int) -> bool:
        try:
            os.unlink(self._path(name))
            was_there = True
        except FileNotFoundError:
            was_there = False
        index.drop(name)
        index.used -= size
        return was_there


def _name_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _content(path: str | Path, most: int = -1) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(most)
    except FileNotFoundError:
        return None
