"""The names by which the caches know an image. No client can choose them."""

import hashlib
from collections.abc import Mapping

import torch
from PIL import Image
from torch import Tensor

from hpu_attn.pool.keys import digest_of


def name_of_picture(picture: Image.Image, settings: object, tenant: str | None) -> str:
    """Name an RGB picture for the processor's cache. `settings` are those of its request."""
    pixels = hashlib.sha256(picture.tobytes()).hexdigest()
    return digest_of([pixels, picture.size, settings, tenant])


def name_of_tensors(fields: Mapping[str, Tensor | list[Tensor]]) -> str:
    """Name what the processor has made of an image, which is all that the tower sees of it.

    So the name covers the content and every setting of the processor. The KV pool's keys hold it:
    whatever changes here makes the stored entries with images miss.
    """
    return digest_of({name: _described(value) for name, value in fields.items()})


def salted(name: str, cache_salt: str) -> str:
    return digest_of([name, cache_salt])


def _described(value: Tensor | list[Tensor]) -> list[object]:
    if isinstance(value, list):
        return [_described(part) for part in value]
    content = value.reshape(-1).contiguous().view(torch.uint8).numpy()
    return [str(value.dtype), list(value.shape), hashlib.sha256(content.data).hexdigest()]
