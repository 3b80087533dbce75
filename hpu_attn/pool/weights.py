"""The identity of a local model: the content of its files, wherever they lie."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Weights, the index that picks among them, and the model's own code.
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".index.json", ".py")


def file_digests(path: Path) -> dict[str, str]:
    """Every byte counts: a fine-tune may keep names, sizes, dates and most of its tensors."""
    files = [path] if path.is_file() else [f for f in path.iterdir() if f.name.endswith(_SUFFIXES)]
    files = [file for file in files if file.is_file()]
    with ThreadPoolExecutor() as threads:
        return dict(zip((file.name for file in files), threads.map(_sha256, files), strict=True))


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()
