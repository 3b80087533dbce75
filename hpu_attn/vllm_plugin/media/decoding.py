"""Makes an upright RGB picture of an image, as a viewer would show it."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media.allowance import Allowance

Color = tuple[int, int, int]
WHITE = (255, 255, 255)
# Pillow knows many more, some of which run other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MOST_ASPECT_RATIO = 200  # as in Qwen's processors. Others would scale the short side to nothing.
_TURN_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(content: bytes, allowance: Allowance, background: Color = WHITE) -> Image.Image:
    """The size is checked from the file's header, before any pixel is decoded."""
    try:
        image = Image.open(BytesIO(content), formats=_FORMATS)
        # A phone's photo may be an MPO, whose other frames are its preview or its depth.
        is_animated = getattr(image, "is_animated", False) and image.format != "MPO"
    except UnidentifiedImageError:
        raise InputError(
            f"The image does not decode: its {len(content)} bytes, which begin with "
            f"{content[:12]!r}, are not a file in {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}."
        ) from None
    except Exception as error:  # Pillow raises errors of many types for a damaged file.
        raise _not_decoded(error) from None
    if is_animated:
        raise InputError(
            f"The image is a {image.format} with several frames or pages. Send each one that the "
            "model should see as an image."
        )
    return upright_rgb(image, allowance, background)


def upright_rgb(image: Image.Image, allowance: Allowance, background: Color = WHITE) -> Image.Image:
    """Give a new picture without metadata. Transparent parts show the background."""
    _check_size(image, allowance)
    if image.mode in ("I", "F"):
        raise InputError(
            f"The image has pixels of 32 bits (mode {image.mode}), whose range is unknown. Save "
            "it with 8 or 16 bits."
        )
    try:
        image.load()
        turn = _TURN_OF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        picture = _rgb(image, background)
    except Exception as error:
        raise _not_decoded(error) from None
    picture.info = {}
    return picture if turn is None else picture.transpose(turn)


def _check_size(image: Image.Image, allowance: Allowance) -> None:
    width, height = image.size
    allowance.take_pixels(width, height)
    if not 0 < max(width, height) <= _MOST_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"The image is {width}x{height}, but its long side may be at most "
            f"{_MOST_ASPECT_RATIO} times its short one. Cut it into parts."
        )


def _rgb(image: Image.Image, background: Color) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _with_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    foreground = image.convert("RGBA")
    picture = Image.new("RGB", image.size, background)
    picture.paste(foreground, mask=foreground)
    return picture


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip every level above 255, and so make most of the picture white."""
    levels = np.asarray(image)
    gray = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return gray


def _not_decoded(error: Exception) -> InputError:
    return InputError(f"The image does not decode: {str(error).rstrip('.')}.")
