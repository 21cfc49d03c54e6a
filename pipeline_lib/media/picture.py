"""Images, animated images and folders of frames, read with Pillow: unlike FFmpeg, it notices a truncated file."""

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
from pipeline_lib.media.colour import HDR_TRANSFERS, ColourTags, from_hdr, on_black, to_srgb_gamut
from pipeline_lib.media.info import MediaError, MediaInfo, Size, check_size
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import frame_files, open_source, sequence_problem
from pipeline_lib.window import FRAME_FOLDER, even_period

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")  # Further frames in the others are thumbnails or pages.
_DEFAULT_DELAY_MS = 100  # Browsers show a frame that asks for 10 ms or less this long.
_FRAME_FOLDER_FPS = 24  # A folder has no rate. This one gives it times, for curation and for a manifest's parts.
_SRGB_LEVELS = 4  # by which the many copies of sRGB's profile differ

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
if Image.MAX_IMAGE_PIXELS:  # Its own limit would refuse a phone's largest photos.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, input_limits.IMAGE_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # Those are refused here.


def is_picture(path: Path) -> bool:
    with _reading(), open_source(path) as file:
        try:
            Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            return False
    return True


def stored_size(path: Path) -> Size:
    """An image's height and width as stored, from its header alone."""
    with _opened(path) as image:
        check_size(image.height, image.width, input_limits.IMAGE_PIXELS)
        return image.height, image.width


def read_image(path: Path, size: Size) -> np.ndarray:
    with _opened(path) as image:
        return _shown(image, size)


def read_transparency(path: Path, size: Size) -> np.ndarray:
    """uint8 [H, W, 1]: 255 where an image is transparent, and 0 where it is opaque."""
    with _opened(path) as image:
        alpha = ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")
        return 255 - np.asarray(alpha.resize((size[1], size[0]), Image.Resampling.BICUBIC))[..., None]


class Picture:
    """An image, or an animated one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _opened(path) as image:
            check_size(image.height, image.width, input_limits.IMAGE_PIXELS)
            animated = image.format in _ANIMATED and getattr(image, "is_animated", False)
            width, height = ImageOps.exif_transpose(image).size
            corrections = ""
            if _to_srgb(image):
                corrections = "ICC profile"
            elif _tags(image).is_wide:
                corrections = "gamut"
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


class FrameFolder:
    """A folder of images, read as one video."""

    def __init__(self, path: Path) -> None:
        self._files = frame_files(path)
        if not self._files:
            raise MediaError("it is a folder with no pictures in it; name a file, or a folder of frames")
        if problem := sequence_problem([each.name for each in self._files]):
            raise MediaError(f"it is a folder, and {problem}; keep one video's frames in it, or name each picture")
        sizes = set()
        for file in self._files:
            with _naming_frame(file):
                sizes.add(stored_size(file))
                if len(sizes) > 1:
                    raise MediaError(
                        "its size is not the first's; if they are separate images, caption each and not the folder"
                    )
        first = Picture(self._files[0]).info
        frames = len(self._files)
        self.times = np.arange(frames) / _FRAME_FOLDER_FPS
        self.info = MediaInfo(
            False,
            first.width,
            first.height,
            frames,
            round(frames / _FRAME_FOLDER_FPS, 6),
            1 / _FRAME_FOLDER_FPS,
            FRAME_FOLDER,
        )

    def pictures(self, indexes: list[int], size: Size) -> Iterator[np.ndarray]:
        """The frames at rising `indexes`, resized to `size`."""
        for file in (self._files[index] for index in indexes):
            with _naming_frame(file):
                pixels = read_image(file, size)
            yield pixels


@contextmanager
def _naming_frame(file: Path) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"its frame {file.name}: {error.reason}") from error


def _shown(image: Image.Image, size: Size) -> np.ndarray:
    upright = ImageOps.exif_transpose(image)
    transform = _to_srgb(image)
    if transform:
        upright = transform.apply(upright if image.mode == "CMYK" else _to_rgb(upright))
    pixels = np.asarray(_to_rgb(upright).resize((size[1], size[0]), Image.Resampling.BICUBIC))
    tags = _tags(image)
    if tags.transfer in HDR_TRANSFERS:
        return from_hdr(pixels / np.float32(255), tags.transfer)
    return to_srgb_gamut(pixels, tags) if tags.is_wide else pixels


def _delay_ms(frame: Image.Image) -> float:
    frame.load()
    delay = float(frame.info.get("duration", 0))
    return delay if delay > 10 else _DEFAULT_DELAY_MS


def _tags(image: Image.Image) -> ColourTags:
    """The colour tags of a HEIC, which is RGB by now. An ICC profile goes before its primaries."""
    tags = image.info.get("nclx_profile", {})
    primaries = 0 if image.info.get("icc_profile") else tags.get("color_primaries", 0)
    return ColourTags(matrix=0, range=0, transfer=tags.get("transfer_characteristics", 0), primaries=primaries)


def _to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """The transform from an image's ICC profile to sRGB. None if it has no profile, or one that changes nothing."""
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
        raise MediaError(f"it has over {input_limits.IMAGE_PIXELS:,} pixels a frame; shrink it") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        if re.search("out of memory|memory allocation", str(error), re.IGNORECASE):  # as Pillow and libheif put it
            raise MemoryError from error
        raise MediaError(f"the image cannot be decoded ({first_line(error)}); replace it") from error
