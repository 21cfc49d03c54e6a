"""Stills and animated pictures, read with Pillow, which notices a cut-off file where FFmpeg does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from pipeline_lib.media.colour import on_black
from pipeline_lib.media.info import MediaError, MediaInfo, Size

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ANIMATED = ("PNG", "WEBP", "GIF")  # Further frames in a JPEG or TIFF are thumbnails or pages.
_DEFAULT_DELAY_MS = 100  # Browsers show a frame that asks for 10 ms or less this long.


def is_picture(path: Path) -> bool:
    with _reading(), path.open("rb") as file:
        try:
            Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            return False
    return True


class Picture:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(), Image.open(path, formats=_FORMATS) as image:
            animated = image.format in _ANIMATED and getattr(image, "is_animated", False)
            width, height = ImageOps.exif_transpose(image).size
            delays_ms = [_delay_ms(frame) for frame in ImageSequence.Iterator(image)] if animated else [0.0]
        self.times = np.cumsum([0, *delays_ms[:-1]]) / 1000
        self.info = MediaInfo(not animated, width, height, len(delays_ms), sum(delays_ms) / 1000)

    def pictures(self, indexes: list[int], size: Size) -> Iterator[np.ndarray]:
        """The frames at rising `indexes`, resized to `size`."""
        with _reading(), Image.open(self._path, formats=_FORMATS) as image:
            for index in indexes:
                image.seek(index)
                rgb = _to_rgb(ImageOps.exif_transpose(image))
                yield np.asarray(rgb.resize((size[1], size[0]), Image.Resampling.BICUBIC))


def _delay_ms(frame: Image.Image) -> float:
    frame.load()
    delay = float(frame.info.get("duration", 0))
    return delay if delay > 10 else _DEFAULT_DELAY_MS


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey instead of scaling it.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        return Image.fromarray(on_black(np.asarray(image.convert("RGBA"))))
    return image.convert("RGB")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise MediaError(f"the image cannot be decoded ({error}); replace it") from error
