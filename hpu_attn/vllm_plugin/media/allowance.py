"""How many bytes and pixels the images of one request may have in all."""

import os
import threading

from hpu_attn.config.errors import InputError

# Both variables and their defaults are vLLM's, which holds each image to them. 0 means no limit.
_MEGABYTES = "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
_PIXELS = "VLLM_MAX_IMAGE_PIXELS"
_DEFAULTS = {_MEGABYTES: 256, _PIXELS: 178_956_970}


class Allowance:
    """Counts a request's images as they come, which they do in several threads."""

    def __init__(self) -> None:
        self._most_megabytes = _limit(_MEGABYTES)
        self._most_pixels = _limit(_PIXELS)
        self._bytes = 0
        self._pixels = 0
        self._lock = threading.Lock()

    def take_bytes(self, count: int) -> None:
        with self._lock:
            self._bytes += count
        if 0 < self._most_megabytes * 2**20 < self._bytes:
            raise InputError(
                f"The request's images have more than {self._most_megabytes} MiB in all. Send "
                f"smaller files, or raise the server's {_MEGABYTES}."
            )

    def take_pixels(self, width: int, height: int) -> None:
        with self._lock:
            self._pixels += width * height
        if 0 < self._most_pixels < self._pixels:
            raise InputError(
                f"With one of {width}x{height}, the request's images have more than "
                f"{self._most_pixels} pixels in all. Send smaller ones, or raise the server's "
                f"{_PIXELS}."
            )


def check_variables() -> None:
    for variable in _DEFAULTS:
        _limit(variable)


def _limit(variable: str) -> int:
    text = os.environ.get(variable, str(_DEFAULTS[variable]))
    if not text.strip().isdecimal():
        raise InputError(f"{variable}={text!r} must be a whole number, or 0 for no limit.")
    return int(text)
