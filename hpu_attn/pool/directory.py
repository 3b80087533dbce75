"""A store in a folder, with a size cap that holds across all the processes that use it."""

import fcntl
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hpu_attn.pool.store import Data, StoreError

# Nothing else in the folder is counted or removed.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.kv(?P<unfinished>\.[0-9a-f]{32})?")
_ABANDONED_AFTER = 3600  # seconds
_EVICT_TO = 0.9  # of the cap, so that one scan of the folder serves many writes


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(error.strerror or str(error)) from error


class DirectoryStore:
    """One file per key, named by the key's hash. A file's modification time is its last use."""

    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder, self._max_size = folder, max_size

    def path_of(self, key: str) -> Path:
        name = hashlib.sha256(key.encode()).hexdigest()
        return Path(self._folder, name[:2], f"{name}.kv")

    @_as_store_error()
    def ping(self) -> None:
        if self._folder.exists() and not self._folder.is_dir():
            raise StoreError("It is not a folder")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Entries reveal their prompts.

    @_as_store_error()
    def holds(self, groups: Sequence[Sequence[str]]) -> list[bool]:
        # Backwards, so that a prefix is evicted from its end and what remains still hits.
        return [all(map(self._touch, group)) for group in reversed(groups)][::-1]

    @_as_store_error()
    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._read(key) for key in keys]

    def put(self, entries: Mapping[str, Data]) -> None:
        self.ping()  # Removing the folder is how one empties the pool.
        written: list[tuple[Path, Path, int]] = []
        with _as_store_error():
            try:
                for key, data in entries.items():
                    if len(data) > self._max_size:
                        raise StoreError(f"An entry of {len(data)} bytes is above max_size")
                    path = self.path_of(key)
                    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
                    path.parent.mkdir(exist_ok=True)
                    written.append((unfinished, path, len(data)))
                    # No fsync: what a power cut tears fails its checksum, and is computed again.
                    unfinished.write_bytes(data)
                self._publish(written)
            except OSError:
                for unfinished, _, _ in written:
                    unfinished.unlink(missing_ok=True)
                raise

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _touch(self, key: str) -> bool:
        path = self.path_of(key)
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        except OSError:  # A folder that we may only read still hits.
            return path.exists()
        return True

    def _read(self, key: str) -> bytes | None:
        try:
            return self.path_of(key).read_bytes()
        except FileNotFoundError:
            return None

    def _publish(self, written: list[tuple[Path, Path, int]]) -> None:
        """The tally bounds the bytes in the folder from above, and each scan makes it exact."""
        descriptor = os.open(self._folder / "hpu_attn.tally", os.O_RDWR | os.O_CREAT, 0o666)
        with open(descriptor, "r+b", buffering=0) as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)
            text = tally.read(20)
            used = int(text) if text.isdigit() else self._max_size
            used += sum(size for _, _, size in written)
            os.pwrite(descriptor, b"%020d" % used, 0)  # First, so that a crash counts too much.
            for unfinished, path, _ in written:
                unfinished.replace(path)
            if used > self._max_size:
                os.pwrite(descriptor, b"%020d" % self._evict(), 0)

    def _evict(self) -> int:
        """Remove the least recently used entries, and return the bytes that remain."""
        files = []
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            if own := _OWN_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    if not own["unfinished"]:
                        files.append((status.st_mtime_ns, status.st_size, path))
                    elif status.st_mtime < time.time() - _ABANDONED_AFTER:
                        path.unlink()
        used = sum(size for _, size, _ in files)
        if used > self._max_size:
            for _, size, path in sorted(files):
                path.unlink(missing_ok=True)
                used -= size
                if used <= self._max_size * _EVICT_TO:
                    break
        return used
