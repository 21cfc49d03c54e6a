"""Keep sound within 20 ms of its frames where timestamps alone do not: in AVI, and if frames are taken unevenly.

A frame that is resampled to another rate appears a little early or late. Mostly one offset of the sound suits all of
a window's frames. Where none does, the sound is spliced between two frames, as in WSOLA: a short piece is dropped or
repeated where the waveform matches best, so that the pitch stays and no beat is lost.
"""

from itertools import islice

import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.stream import VideoStream

MARGIN_S = 0.017
"""How far spliced sound may be from its frames."""
_SEARCH_S = 0.005  # either way, for waveforms that match: together the period of 100 Hz
_SLACK_S = MARGIN_S - _SEARCH_S
_UNSPLICED_SPREAD_S = 0.039  # Twice 19.5 ms. Taking 24 of 25 frames a second stays within it.
_FADE_S = 0.004
_LONGEST_SEARCH_S = 0.1  # for a splice's place, before the frame that needs it
_CODEC_DELAYS = {"mp3": 1105, "mp2": 481, "aac": 1024, "ac3": 256, "eac3": 256}  # in samples


def avi_lag(container: InputContainer, video: VideoStream, audio: AudioStream, is_stamped: bool) -> float:
    """By how many seconds the sound of an AVI, which has just been opened, follows the frames' timestamps.

    AVI cannot say that a track begins with its codec's delay. To make room for that delay, FFmpeg may hold the first
    frame for longer, but by whole frames. And it stamps H.264 that has no B-frames one frame late.
    """
    delay = _codec_delay(audio)
    packets = list(islice((each for each in container.demux(video) if each.size), 3))
    if len(packets) < 3:
        return delay
    tick_s = float(video.time_base or 0)
    first, period = (np.diff([each.dts or 0 for each in packets]) * tick_s).tolist()
    held = first - period if 0 < first - period < delay + period else 0
    is_stamped_late = is_stamped and packets[1].pts != packets[1].dts
    return delay - held - period * is_stamped_late


def _codec_delay(audio: AudioStream) -> float:
    """In seconds, of the encoder and the decoder together."""
    rate = audio.codec_context.sample_rate
    name = audio.codec_context.codec.canonical_name
    samples = _CODEC_DELAYS.get(name, 0)
    if name == "wmav2":  # One of its frames.
        samples = 512 if rate <= 16000 else 1024 if rate <= 22050 else 2048
    return samples / rate if rate else 0


def synchronised(track: np.ndarray, rate: int, appears: np.ndarray, offsets: np.ndarray, length: int) -> np.ndarray:
    """`length` samples of a track [channels, N], in which each frame's sound is heard as the frame appears.

    A frame `appears` that many seconds into the result, and its sound lies its offset later in the track. The track
    must have `MARGIN_S` to spare beyond the least and the greatest offset.
    """
    starts = _stretch_starts(offsets)
    stretches = np.split(offsets, starts[1:])
    if len(stretches) == 1:
        shift = round(rate * (offsets.min() + offsets.max()) / 2)
        return track[:, shift : shift + length]

    def nearest_shift(stretch: np.ndarray, other: float) -> int:
        """Of those that suit a stretch, since a short splice is heard least."""
        return round(np.clip(other, rate * (stretch.max() - _SLACK_S), rate * (stretch.min() + _SLACK_S)))

    onsets = np.rint(rate * (appears + offsets)).astype(int)
    shift = nearest_shift(stretches[0], rate * stretches[1][0])
    samples = track[:, shift : shift + length]
    for first, stretch in zip(starts[1:], stretches[1:], strict=True):
        place, shift = _best_splice(track, rate, onsets[first - 1 : first + 1], shift, nearest_shift(stretch, shift))
        weights = np.clip((np.arange(length) - place) / (_FADE_S * rate) + 0.5, 0, 1, dtype=np.float32)
        samples = (1 - weights) * samples + weights * track[:, shift : shift + length]
    return samples


def _stretch_starts(offsets: np.ndarray) -> list[int]:
    """The first frame of each stretch that one offset serves."""
    starts = [0]
    if np.ptp(offsets) > _UNSPLICED_SPREAD_S:
        for frame in range(1, len(offsets)):
            if np.ptp(offsets[starts[-1] : frame + 1]) > 2 * _SLACK_S:
                starts.append(frame)
    return starts


def _best_splice(track: np.ndarray, rate: int, onsets: np.ndarray, shift: int, centre: int) -> tuple[int, int]:
    """The place in the result, and the shift near `centre`, at which leaving `shift` is heard least. All are samples.

    The place is such that the sounds of the two frames around it, at `onsets` in the track, are each heard once.
    """
    search = int(_SEARCH_S * rate)
    fade = round(_FADE_S * rate)
    earliest = onsets[0] - min(shift, centre - search) + fade
    latest = onsets[1] - max(shift, centre + search) - fade
    if earliest > latest:
        earliest = latest = (earliest + latest) // 2
    earliest = max(earliest, latest - round(_LONGEST_SEARCH_S * rate))
    # The comparison covers all that is dropped or repeated, so that a beat in there counts against the place.
    reach = min(abs(centre - shift), round(_LONGEST_SEARCH_S * rate)) + search + fade
    around = np.arange(earliest - reach, latest + reach + 1)
    before = track.take(around + shift, axis=1, mode="clip")
    shifts = sorted(range(centre - search, centre + search + 1), key=lambda each: abs(each - centre))
    differences = [np.square(track.take(around + each, axis=1, mode="clip") - before).sum(0) for each in shifts]
    sums = np.cumsum(differences, axis=1, dtype=np.float64)
    costs = sums[:, 2 * reach :] - sums[:, : -2 * reach]
    best_shift, best_place = np.unravel_index(costs.argmin(), costs.shape)
    return int(earliest + best_place), shifts[best_shift]
