"""Checks a prompt's images before and after vLLM's processor, and names them by their content."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from PIL import Image
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem
from vllm.multimodal.media import MediaWithBytes
from vllm.renderers.base import BaseRenderer

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media import decoding, identity
from hpu_attn.vllm_plugin.media.allowance import Allowance
from hpu_attn.vllm_plugin.translation.image_requests import check_processor_settings
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions.image_loading import TENANT_KEY, refuse_modality
from hpu_attn.vllm_plugin.versions.multimodal import refuse_media

if TYPE_CHECKING:
    from hpu_attn.vllm_plugin.towers.limits import ImageLimits

_LIMITS: "WeakKeyDictionary[BaseRenderer, ImageLimits]" = WeakKeyDictionary()
# The processed images that have passed our checks, by their `id`.
_CHECKED: WeakValueDictionary[int, MultiModalKwargsItem] = WeakValueDictionary()


def process_images(
    process: Callable[..., Any],
    renderer: BaseRenderer,
    prompt: list[int] | str,
    mm_data: Mapping[str, Any],
    mm_uuids: object,
    mm_processor_kwargs: Mapping[str, object] | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the processor on checked pictures. The caller's `mm_uuids` are not used."""
    if not renderer.model_config.is_multimodal_model:
        refuse_media()
    limits = _limits_of(renderer)
    settings = mm_processor_kwargs or {}
    of_server = renderer.model_config.multimodal_config.mm_processor_kwargs or {}
    try:
        check_processor_settings(settings, of_server, limits.most_tokens)
        pictures = _pictures_in(mm_data)
    except InputError as error:
        raise RequestError(str(error)) from None
    names = [
        identity.name_of_picture(picture, repr(settings), picture.info.get(TENANT_KEY))
        for picture in pictures
    ]
    try:
        inputs = process(
            renderer, prompt, {"image": pictures}, {"image": names}, settings, *args, **kwargs
        )
    except Exception as error:  # Processors raise errors of many types for a bad prompt.
        raise RequestError(_cause_of(error, pictures)) from error
    if pictures:
        inputs["mm_hashes"] = {"image": _checked_names(inputs, limits)}
    return inputs


def check_origin(images: list[MultiModalFeatureSpec]) -> None:
    """Refuse tensors that a client has made, and so could name as another client's image."""
    if any(id(image.data) not in _CHECKED for image in images):
        raise RequestError(
            "hpu_attn does not support features that were processed elsewhere. Send the images."
        )


def _limits_of(renderer: BaseRenderer) -> "ImageLimits":
    from hpu_attn.vllm_plugin.towers.limits import ImageLimits  # A text model needs no towers.

    if renderer not in _LIMITS:
        _LIMITS[renderer] = ImageLimits(renderer.config)
    return _LIMITS[renderer]


def _pictures_in(mm_data: Mapping[str, Any]) -> list[Image.Image]:
    for modality in mm_data:
        if modality != "image":
            refuse_modality(modality)
    items = mm_data["image"]
    is_stacked = isinstance(items, np.ndarray) and items.ndim == 4
    if not is_stacked and not isinstance(items, list | tuple):
        items = [items]
    allowance = Allowance()
    return [_picture_of(item, allowance) for item in items]


def _picture_of(item: object, allowance: Allowance) -> Image.Image:
    if isinstance(item, MediaWithBytes):
        item = item.media
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] == (3,):
        item = Image.fromarray(item)
    if item is None:
        raise InputError("An image is missing. hpu_attn ignores a uuid, so send the image itself.")
    if not isinstance(item, Image.Image):
        raise InputError(
            f"An image is a {type(item).__name__}, but must be a PIL image or a uint8 array of "
            "[height, width, 3]. hpu_attn does not support embeddings in place of images."
        )
    was_loaded_by_us = TENANT_KEY in item.info and item.mode == "RGB"
    return item if was_loaded_by_us else decoding.upright_rgb(item, allowance)


def _cause_of(error: BaseException, pictures: list[Image.Image]) -> str:
    """vLLM's own message would hold the whole prompt, and leave out the cause."""
    cause = error.__cause__ or error
    sizes = ", ".join(f"{picture.width}x{picture.height}" for picture in pictures[:8])
    text = str(cause)[:300] or type(cause).__name__
    return f"The model's processor cannot take this prompt with its images ({sizes}): {text}"


def _checked_names(inputs: Any, limits: "ImageLimits") -> list[str]:
    names = []
    items = inputs["mm_kwargs"]["image"]
    for item, place in zip(items, inputs["mm_placeholders"]["image"], strict=True):
        fields = item.get_data()
        try:
            limits.check(place.get_num_embeds(), fields)
        except InputError as error:
            raise RequestError(str(error)) from None
        _CHECKED[id(item)] = item
        names.append(identity.name_of_tensors(fields))
    return names
