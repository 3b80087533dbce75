"""Images as cameras, scanners and editors save them."""

import contextlib
import json
import struct
import zlib
from hashlib import sha256

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.media.allowance import Allowance
from hpu_attn.vllm_plugin.media.decoding import decode
from hpu_attn.vllm_plugin.media.identity import name_of_picture, name_of_tensors
from tests.image_hosts import saved

# Six squares of different colors, which even a JPEG keeps.
COLORS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0], [255, 255, 0], [90, 90, 90]])
PIXELS = COLORS.astype(np.uint8).reshape(2, 3, 3).repeat(16, 0).repeat(16, 1)
PICTURE = Image.fromarray(PIXELS)
IS_LEFT = np.broadcast_to(np.arange(48) < 16, (32, 48))
GRAY = PIXELS[..., 0]
ZERO_TO_FIVE = "0000 803f 0040 4040 8040 a040"  # in bfloat16
# How a camera with each EXIF orientation stores the picture.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def assert_shows(content, expected, **options):
    picture = decode(content, Allowance(), **options)
    assert (picture.mode, picture.info, dict(picture.getexif())) == ("RGB", {}, {})
    centers = np.s_[8::16, 8::16]
    np.testing.assert_allclose(np.asarray(picture)[centers], expected[centers].astype(int), atol=6)


def as_rgb(gray):
    return np.stack([gray] * 3, -1)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.ascontiguousarray(STORED[orientation]))
    quality = {} if format == "TIFF" else {"quality": 100}
    assert_shows(saved(stored, format, exif=exif, **quality), PIXELS)


def test_every_mode_gives_its_colors():
    palette = PICTURE.quantize(6)
    for content in (
        saved(palette),
        saved(palette, "GIF"),
        saved(palette, "BMP"),
        saved(PICTURE.convert("CMYK"), "JPEG", quality=100),
        saved(PICTURE.convert("CMYK"), "TIFF"),
        saved(PICTURE, "JPEG", quality=100, progressive=True),
        saved(PICTURE, "JPEG", quality=100, exif=b"Exif\0\0damaged"),
        saved(PICTURE, "MPO", quality=100, save_all=True, append_images=[PICTURE.rotate(180)]),
    ):
        assert_shows(content, PIXELS)
    deep = GRAY.astype(np.uint16) * 257
    for content in (
        saved(Image.fromarray(GRAY)),
        saved(Image.fromarray(deep)),
        saved(Image.fromarray(deep.astype(">u2")), "TIFF"),
    ):
        assert_shows(content, as_rgb(GRAY))
    assert_shows(saved(Image.fromarray(GRAY > 99)), as_rgb((GRAY > 99) * 255))


def test_transparent_parts_show_the_background():
    alpha = Image.fromarray(~IS_LEFT)
    colored = PICTURE.copy()
    colored.putalpha(alpha)
    expected = np.where(IS_LEFT[..., None], 255, PIXELS)
    for content in (saved(colored), saved(colored, "WEBP", lossless=True)):
        assert_shows(content, expected)
    on_blue = np.where(IS_LEFT[..., None], [0, 0, 9], PIXELS)
    assert_shows(saved(colored), on_blue, background=(0, 0, 9))
    marked = np.where(IS_LEFT, 7, GRAY)
    gray = Image.fromarray(marked.astype(np.uint8))
    for content in (
        saved(gray, transparency=7),
        saved(gray.convert("P"), "GIF", transparency=7),
        saved(Image.merge("LA", [gray, alpha.convert("L")])),
        saved(Image.fromarray(marked.astype(np.uint16) * 257), transparency=7 * 257),
    ):
        assert_shows(content, as_rgb(np.where(IS_LEFT, 255, GRAY)))


def png_that_claims(width, height):
    content = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def animated(format):
    return saved(PICTURE, format, save_all=True, append_images=[PICTURE.rotate(180)])


REFUSED = {
    "empty": (b"", "its 0 bytes"),
    "a web page": (b"<!DOCTYPE html>", "begin with b'<!DOCTYPE ht', are not a file in PNG"),
    "PostScript": (saved(PICTURE, "EPS"), "are not a file in PNG"),
    "half a JPEG": (saved(PICTURE, "JPEG")[:-40], "does not decode: .*truncated"),
    "half a PNG": (saved(PICTURE)[:-40], "does not decode: .*truncated"),
    "floats": (saved(Image.fromarray(GRAY.astype(np.float32)), "TIFF"), "32 bits"),
    "a strip": (saved(Image.new("RGB", (201, 1))), "is 201x1, but its long side"),
    "a bomb": (png_that_claims(50_000, 50_000), "2500000000 pixels"),
    **{kind: (animated(kind), "several frames") for kind in ("GIF", "PNG", "WEBP", "TIFF")},
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_file_that_gives_no_one_picture_names_its_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        decode(content, Allowance())


def test_the_pixels_of_a_requests_images_add_up_before_any_is_decoded(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "5000")
    allowance = Allowance()
    decode(saved(PICTURE), allowance)
    with pytest.raises(InputError, match=r"one of 60x60, .* more than 5000 pixels"):
        decode(png_that_claims(60, 60), allowance)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_damaged_file_raises_no_other_error(format, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "100000")
    whole = np.frombuffer(saved(PICTURE, format), np.uint8)
    generator = np.random.default_rng(0)
    for _ in range(60):
        damaged = whole.copy()
        damaged[generator.integers(0, min(len(whole), 300), 3)] = generator.integers(0, 256, 3)
        with contextlib.suppress(InputError):
            assert decode(damaged.tobytes(), Allowance()).mode == "RGB"


def test_a_pictures_name_changes_with_all_that_the_processor_gets():
    reshaped = Image.fromarray(PIXELS.reshape(48, 32, 3))
    changes = [(PICTURE, "{}", None), (reshaped, "{}", None), (PICTURE.rotate(180), "{}", None)]
    changes += [(PICTURE, "{'max_pixels': 9}", None), (PICTURE, "{}", "tenant")]
    assert len({name_of_picture(*change) for change in changes}) == len(changes)


def test_the_name_of_an_images_tensors_is_the_same_in_every_release():
    pixels = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    grid = torch.tensor(2)
    name = name_of_tensors({"pixel_values": pixels, "num_patches": grid})
    described = {
        "num_patches": ["torch.int64", [], sha256(struct.pack("<q", 2)).hexdigest()],
        "pixel_values": ["torch.bfloat16", [2, 3], sha256(bytes.fromhex(ZERO_TO_FIVE)).hexdigest()],
    }
    assert name == sha256(json.dumps(described, separators=(",", ":")).encode()).hexdigest()
    assert name_of_tensors({"num_patches": grid, "pixel_values": pixels.T.contiguous().T}) == name
    for other in (pixels.reshape(3, 2), pixels.view(torch.float16), pixels + 1, [pixels]):
        assert name_of_tensors({"pixel_values": other, "num_patches": grid}) != name
