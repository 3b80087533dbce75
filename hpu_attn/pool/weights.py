"""The identity of a model's files: their content, wherever they lie, or a commit of the hub."""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Weights, the index that picks among them, and the model's own code.
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".index.json", ".py")
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]{40}")

Marks = dict[str, object]  # by path


def file_digests(path: Path) -> dict[str, str]:
    """Every byte counts: a fine-tune may keep names, sizes, dates and most of its tensors."""
    files = _files(path)
    with ThreadPoolExecutor() as threads:
        return dict(zip((file.name for file in files), threads.map(_sha256, files), strict=True))


def marks_of(path: Path) -> Marks:
    """What changes if a file is written or replaced, or a link on the way to it is moved.

    A file's time of change cannot be set back, so this also sees what was changed and restored.
    """
    marks: Marks = {}
    for step in (*path.parents, path):
        if step.is_symlink():
            marks[str(step)] = step.resolve(), step.lstat().st_ctime_ns
    for file in _files(path):
        if blob := _blob(file):  # It is named after its content.
            marks[str(file)] = blob
            continue
        with file.open("rb") as stream:  # Only that makes a client of NFS ask its server again.
            status = os.fstat(stream.fileno())
        marks[str(file)] = file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return marks


def repository_of(folder: Path) -> str | None:
    """If the folder is a snapshot in the hub's cache. Its own name is then the commit."""
    found = _SNAPSHOT.fullmatch(str(folder))
    return found[1].replace("--", "/") if found else None


def changed_files(snapshot: Path) -> list[str]:
    """Those that someone has put in the place of the cache's links, or beside them."""
    return [file.name for file in _files(snapshot) if not _blob(file)]


def _files(path: Path) -> list[Path]:
    files = [path] if path.is_file() else [f for f in path.iterdir() if f.name.endswith(_SUFFIXES)]
    return [file for file in files if file.is_file()]


def _blob(file: Path) -> str:
    """The name of the hub's blob that the file is a link to, if any."""
    target = file.readlink() if file.is_symlink() and repository_of(file.parent) else Path()
    return target.name if target.parent == Path("../../blobs") else ""


def _sha256(file: Path) -> str:
    if len(blob := _blob(file)) == 64:  # The hub names a large file by its SHA-256.
        return blob
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()
