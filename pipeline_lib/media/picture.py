"""Stills and animated pictures, read with Pillow, which notices a cut-off file where FFmpeg does not."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from pipeline_lib.errors import first_line
from pipeline_lib.media.colour import HDR_TRANSFERS, ColourTags, from_hdr, narrowed, on_black
from pipeline_lib.media.info import MediaError, MediaInfo, Size, check_size
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import open_source
from pipeline_lib.window import even_period

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")  # Further frames in the others are thumbnails or pages.
_DEFAULT_DELAY_MS = 100  # Browsers show a frame that asks for 10 ms or less this long.
_SRGB_LEVELS = 4  # by which the many copies of sRGB's profile differ

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
if Image.MAX_IMAGE_PIXELS:  # Its own limit would refuse a phone's largest photos.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, input_limits.STILL_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # Those are refused here.


def is_picture(path: Path) -> bool:
    with _reading(), open_source(path) as file:
        try:
            Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            return False
    return True


def stored_size(path: Path) -> Size:
    """From its header alone."""
    with _opened(path) as image:
        check_size(image.height, image.width, input_limits.STILL_PIXELS)
        return image.height, image.width


def read_still(path: Path, size: Size) -> np.ndarray:
    with _opened(path) as image:
        return _shown(image, size)


class Picture:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _opened(path) as image:
            check_size(image.height, image.width, input_limits.STILL_PIXELS)
            animated = image.format in _ANIMATED and getattr(image, "is_animated", False)
            width, height = ImageOps.exif_transpose(image).size
            corrections = "ICC profile" if _to_srgb(image) else "gamut" if _tags(image).is_wide else ""
            delays_ms = [_delay_ms(frame) for frame in ImageSequence.Iterator(image)] if animated else [0.0]
        self.times = np.cumsum([0, *delays_ms[:-1]]) / 1000
        self.info = MediaInfo(
            not animated,
            width,
            height,
            len(delays_ms),
            sum(delays_ms) / 1000,
            even_period(self.times, [delays_ms[0] / 1000]),
            corrections,
        )

    def pictures(self, indexes: list[int], size: Size) -> Iterator[np.ndarray]:
        """The frames at rising `indexes`, resized to `size`."""
        with _opened(self._path) as image:
            for index in indexes:
                if not self.info.is_image:  # A HEIC opens at its main picture, which need not be its first.
                    image.seek(index)
                yield _shown(image, size)


def _shown(image: Image.Image, size: Size) -> np.ndarray:
    upright, transform = ImageOps.exif_transpose(image), _to_srgb(image)
    if transform:
        upright = transform.apply(upright if image.mode == "CMYK" else _to_rgb(upright))
    pixels = np.asarray(_to_rgb(upright).resize((size[1], size[0]), Image.Resampling.BICUBIC))
    tags = _tags(image)
    if tags.transfer in HDR_TRANSFERS:
        return from_hdr(pixels / np.float32(255), tags.transfer)
    return narrowed(pixels, tags) if tags.is_wide else pixels


def _delay_ms(frame: Image.Image) -> float:
    frame.load()
    delay = float(frame.info.get("duration", 0))
    return delay if delay > 10 else _DEFAULT_DELAY_MS


def _tags(image: Image.Image) -> ColourTags:
    """A HEIC's, which is RGB by now. An ICC profile goes before its primaries."""
    tags = image.info.get("nclx_profile", {})
    primaries = 0 if image.info.get("icc_profile") else tags.get("color_primaries", 0)
    return ColourTags(matrix=0, range=0, transfer=tags.get("transfer_characteristics", 0), primaries=primaries)


def _to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if it has no ICC profile, or one that changes nothing."""
    profile = image.info.get("icc_profile")
    is_hdr = _tags(image).transfer in HDR_TRANSFERS
    return _transform(profile, "CMYK" if image.mode == "CMYK" else "RGB") if profile and not is_hdr else None


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers too pass over one that is damaged, or is for grey.
        return None
    colours = Image.fromarray(np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if abs(change).max() > _SRGB_LEVELS else None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey instead of scaling it.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.mode == "F" and (values := np.nan_to_num(np.asarray(image))).max() <= 1:
        image = Image.fromarray(np.rint(255 * values.clip(0)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.fromarray(on_black(np.asarray(image.convert("RGBA"))))
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with _reading(), open_source(path) as file, Image.open(file, formats=_FORMATS) as image:
        yield image


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise MediaError(f"it has over {input_limits.STILL_PIXELS:,} pixels a frame; shrink it") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        if re.search("out of memory|memory allocation", str(error), re.IGNORECASE):  # as Pillow and libheif put it
            raise MemoryError from error
        raise MediaError(f"the image cannot be decoded ({first_line(error)}); replace it") from error
