"""Loads the images of a chat in vLLM's place, and refuses its other media."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import vllm.envs
from PIL import Image
from vllm.multimodal.media import ImageMediaIO, MediaConnector, MediaIO, VideoMediaIO

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media import decoding, sources
from hpu_attn.vllm_plugin.media.allowance import Allowance
from hpu_attn.vllm_plugin.translation.tenants import CURRENT_TENANT
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions.multimodal import refuse_media

# A key in a picture's `info`. The processor's thread cannot see whose call it serves.
TENANT_KEY = "hpu_attn_tenant"
# vLLM makes a connector for each request.
_ALLOWANCES: WeakKeyDictionary[MediaConnector, Allowance] = WeakKeyDictionary()


def check_modality(tracker: Any, modality: str) -> None:
    if not tracker.model_config.is_multimodal_model:
        refuse_media()
    if modality != "image":
        refuse_modality(modality)


def refuse_modality(modality: str) -> NoReturn:
    raise RequestError(f"hpu_attn does not support {modality} in a request. Send text and images.")


async def load_async(
    connector: MediaConnector, url: str, media_io: MediaIO, *, fetch_timeout: int | None = None
) -> Image.Image:
    if not isinstance(media_io, ImageMediaIO):
        refuse_modality("video" if isinstance(media_io, VideoMediaIO) else "audio")
    if media_io.image_mode != "RGB":
        raise RequestError(f"hpu_attn does not support image_mode={media_io.image_mode!a}.")
    rules = sources.Rules(
        hosts=connector.allowed_media_domains,
        folder=connector.allowed_local_media_path,
        seconds=fetch_timeout,
        follows_redirects=vllm.envs.VLLM_MEDIA_URL_ALLOW_REDIRECTS,
    )
    background = media_io.rgba_background_color
    allowance = _ALLOWANCES.setdefault(connector, Allowance())
    try:
        content = await sources.read_url(url, rules, allowance)
        picture = await asyncio.to_thread(decoding.decode, content, allowance, background)
    except InputError as error:
        raise RequestError(str(error)) from None
    picture.info[TENANT_KEY] = CURRENT_TENANT.get()
    return picture


def load(
    connector: MediaConnector, url: str, media_io: MediaIO, *, fetch_timeout: int | None = None
) -> Image.Image:
    """An offline engine calls it, perhaps from a thread that runs an event loop."""
    loading = load_async(connector, url, media_io, fetch_timeout=fetch_timeout)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, loading).result()
