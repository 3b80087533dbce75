"""Which settings for images are served: those of the server, and those of a request."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vllm.envs

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media.allowance import check_variables

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# vLLM's default is 999. A processor may make 50 MB of a tiny file, before any length is checked.
_IMAGES_IN_A_PROMPT = 32
_MOST_MIN_PIXELS = 2**22  # So many images, each enlarged to this, stay within the limit of pixels.
_MOST_PIXELS_OF_A_TOKEN = 32 * 32  # of the families that take min_pixels and max_pixels


def missing_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    yield "encoders on other servers (--ec-transfer-config)", config.ec_transfer_config
    if not (media := config.model_config.multimodal_config):
        return
    yield "embeddings in place of images (--enable-mm-embeds)", media.enable_mm_embeds
    yield "--mm-encoder-only", media.mm_encoder_only
    yield "--mm-encoder-attn-backend", media.mm_encoder_attn_backend
    yield "--mm-encoder-attn-dtype", media.mm_encoder_attn_dtype
    yield "--mm-processor-cache-type shm", media.mm_processor_cache_type == "shm"
    yield "--mm-tensor-ipc torch_shm", media.mm_tensor_ipc == "torch_shm"
    yield "a cache of downloaded images (VLLM_MEDIA_CACHE)", vllm.envs.VLLM_MEDIA_CACHE
    yield "images with VLLM_USE_RUST_FRONTEND", vllm.envs.VLLM_USE_RUST_FRONTEND


def check_sources(model: "ModelConfig") -> None:
    """Refuse at start-up a setting with which every request for an image would fail."""
    if not model.is_multimodal_model:
        return
    check_variables()
    folder = model.allowed_local_media_path
    if folder and not Path(folder).is_dir():
        raise InputError(f"--allowed-local-media-path {folder} is not a folder.")
    for host in model.allowed_media_domains or ():
        has_port = host.count(":") == 1  # An IPv6 address has more.
        if has_port or set(host) & set("/*,[ "):
            raise InputError(
                f"{host!r} in --allowed-media-domains is not one host. List each exact name or "
                "address on its own, with no scheme, port or wildcard."
            )


def with_default_count(limits: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in our default in --limit-mm-per-prompt, whose entries are counts or dictionaries."""
    given = limits.get("image", {})
    if isinstance(given, dict):
        given = {"count": _IMAGES_IN_A_PROMPT} | given
    return {**limits, "image": given}


def check_processor_settings(
    of_request: Mapping[str, object], of_server: Mapping[str, object], most_tokens: int
) -> None:
    """Refuse those with which the processor could outgrow the memory, or the tower's limit."""
    most_pixels = most_tokens * _MOST_PIXELS_OF_A_TOKEN
    limits = {
        "min_pixels": min(most_pixels, _MOST_MIN_PIXELS),
        "max_pixels": most_pixels,
        "max_soft_tokens": most_tokens,
    }
    for name, value in of_request.items():
        if name in of_server and value == of_server[name]:
            continue
        if name not in limits:
            raise InputError(
                f"A request's mm_processor_kwargs may set only {', '.join(limits)}. "
                f"Give {name!a} in the server's --mm-processor-kwargs."
            )
        if type(value) is not int or not 0 < value <= limits[name]:
            raise InputError(
                f"{name}={value!a} in mm_processor_kwargs must be a whole number from 1 to "
                f"{limits[name]}. This server takes images of up to {most_tokens} tokens."
            )
