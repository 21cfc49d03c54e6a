"""From a decoded frame's pixel format and colour tags to 8-bit sRGB."""

from dataclasses import dataclass

import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

from pipeline_lib.media.info import Size

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

_UNTAGGED = 2
_MATRICES = {  # by the codes of ITU-T H.273
    1: Colorspace.ITU709,
    4: Colorspace.FCC,
    5: Colorspace.ITU601,
    6: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
    10: Colorspace.BT2020,
}
_HD_SIDE = 1280
_SCALER = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_WHITE_NITS = 203  # where ITU-R BT.2408 puts diffuse white
_KNEE = 0.75
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_P3_TO_BT709 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32)
_TO_BT709: dict[int, np.ndarray] = {ColorPrimaries.BT2020: _BT2020_TO_BT709, ColorPrimaries.SMPTE432: _P3_TO_BT709}


@dataclass(frozen=True)
class ColourTags:
    matrix: int
    range: int
    transfer: int
    primaries: int

    @classmethod
    def of(cls, tagged: VideoFrame | VideoCodecContext) -> "ColourTags":
        return cls(tagged.colorspace, tagged.color_range, tagged.color_trc, tagged.color_primaries)

    def as_fallback_for(self, frame: VideoFrame) -> "ColourTags":
        """A frame's own tags, with these where it has none."""
        own = ColourTags.of(frame)
        return ColourTags(
            own.matrix if own.matrix in _MATRICES else self.matrix,
            own.range or self.range,
            self.transfer if own.transfer == _UNTAGGED else own.transfer,
            self.primaries if own.primaries == _UNTAGGED else own.primaries,
        )

    @property
    def is_wide(self) -> bool:
        """Whether it is SDR of a wider gamut than sRGB's. HDR's is narrowed as it is tone-mapped."""
        return self.primaries in _TO_BT709 and self.transfer not in HDR_TRANSFERS


class ToRgb:
    """Converts and resizes in one pass. The container's tags count where the frames have none."""

    def __init__(self, container_tags: ColourTags) -> None:
        self._fallback = container_tags
        self._reformatter = VideoReformatter()

    def __call__(self, frame: VideoFrame, size: Size) -> np.ndarray:
        tags = self._fallback.as_fallback_for(frame)
        untagged = Colorspace.ITU709 if max(frame.width, frame.height) >= _HD_SIDE else Colorspace.ITU601
        matrix = _MATRICES.get(tags.matrix, untagged)
        is_hdr = tags.transfer in HDR_TRANSFERS
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        if is_hdr:
            pixel_format = "gbrpf32le"
        elif has_alpha:
            pixel_format = "rgba"
        else:
            pixel_format = "rgb24"
        pixels = self._reformatter.reformat(
            frame,
            height=size[0],
            width=size[1],
            format=pixel_format,
            src_colorspace=matrix,
            src_color_range=tags.range,
            dst_color_range=ColorRange.JPEG,
            interpolation=_SCALER,
            threads=1,
        ).to_ndarray()
        if is_hdr:
            return from_hdr(pixels, tags.transfer)
        if has_alpha:
            pixels = on_black(pixels)
        return to_srgb_gamut(pixels, tags) if tags.is_wide else pixels


def to_srgb_gamut(pixels: np.ndarray, tags: ColourTags) -> np.ndarray:
    """Convert 8-bit pixels to sRGB's primaries. FFmpeg's own conversion takes 3 s to set up for each window."""
    signal = np.linspace(0, 1, 256, dtype=np.float32)
    if tags.transfer == ColorTrc.IEC61966_2_1:
        curve = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        curve = signal**2.4  # ITU-R BT.1886
    light = np.clip(curve[pixels] @ _TO_BT709[tags.primaries].T, 0, 1)
    # Back through a table, by the light's root so that the shadows get fine steps.
    levels = np.searchsorted((curve[:-1] + curve[1:]) / 2, np.linspace(0, 1, 2**16) ** 2).astype(np.uint8)
    return levels[(np.sqrt(light) * (len(levels) - 1)).astype(np.uint16)]


def from_hdr(signal: np.ndarray, transfer: int) -> np.ndarray:
    return _tone_map(_pq_nits(signal) if transfer == ColorTrc.SMPTE2084 else _hlg_nits(signal))


def on_black(rgba: np.ndarray) -> np.ndarray:
    return ((rgba[..., :3].astype(np.uint16) * rgba[..., 3:] + 127) // 255).astype(np.uint8)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    """The PQ curve of ITU-R BT.2100."""
    root = np.clip(signal, 0, 1) ** (1 / 78.84375)
    return 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """The HLG curve of ITU-R BT.2100, on a display of 1,000 nits."""
    signal = np.clip(signal, 0, 1)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return 1000 * (scene @ _BT2020_LUMA)[..., None] ** 0.2 * scene


def _tone_map(nits: np.ndarray) -> np.ndarray:
    """Leave the picture alone below the knee, and roll highlights off above it with their hue kept."""
    light = np.maximum(nits / _WHITE_NITS @ _BT2020_TO_BT709.T, 0)
    peak = np.maximum(light.max(-1, keepdims=True), _KNEE)
    over = peak - _KNEE
    room = 1 - _KNEE
    light *= (_KNEE + room * over / (over + room)) / peak
    return np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)
