"""Corrects how vLLM's caches keep images, and the blocks that hold them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hpu_attn.vllm_plugin.media.identity import salted


def cache_in_front_end_only(choose: Callable[..., str | None], *args: Any) -> str | None:
    return "processor_only" if choose(*args) else None


def keep_embeddings_off(config: Any) -> None:
    """A server with the KV pool gets whole images, like any other."""


def salted_images(request: Any) -> list[Any] | None:
    """Give the request's images the names under which the encoder's cache keeps salts apart."""
    if not request.cache_salt or not request.mm_features:
        return request.mm_features
    return [
        replace(image, identifier=salted(image.mm_hash, request.cache_salt))
        for image in request.mm_features
    ]


def keys_of_every_image(
    keys: Callable[..., Any],
    request: Any,
    start_token_idx: int,
    end_token_idx: int,
    start_mm_idx: int,
) -> Any:
    """Search from the first image where vLLM, with an index of -1, would take only the last."""
    return keys(request, start_token_idx, end_token_idx, max(0, start_mm_idx))
