"""Keep sound within 20 ms of frames that are taken unevenly.

A frame that is resampled to another rate appears a little early or late. Mostly one offset of the sound suits all of
a window's frames. Where none does, the sound is spliced between two frames, as in WSOLA: a short piece is dropped or
repeated where the waveform matches best, so that the pitch stays and no beat is lost.
"""

import numpy as np

MARGIN_S = 0.01925
"""How far the sound may be from a frame. Files round their times too. Taking 24 of 25 frames a second stays within."""
_SEARCH_S = 0.01  # for waveforms that match: the period of 100 Hz
_LEAST_SEARCH_S = 0.004  # which leaves the cadence of 29.97 frames a second unspliced
_FADE_S = 0.004
_LONGEST_SEARCH_S = 0.1  # for a splice's place, before the frame that needs it


def synchronised(track: np.ndarray, rate: int, appears: np.ndarray, offsets: np.ndarray, length: int) -> np.ndarray:
    """`length` samples of a track [channels, N], in which each frame's sound is heard as the frame appears.

    A frame `appears` that many seconds into the result, and its sound lies its offset later in the track. The track
    must have `MARGIN_S` to spare beyond the least and the greatest offset.
    """
    if np.ptp(offsets) <= 2 * MARGIN_S:
        shift = round(rate * (offsets.min() + offsets.max()) / 2)
        return track[:, shift : shift + length]

    starts = min(_stretch_starts(offsets, _SEARCH_S), _stretch_starts(offsets, _LEAST_SEARCH_S), key=len)
    stretches = np.split(offsets, starts[1:])
    onsets = np.rint(rate * (appears + offsets)).astype(int)
    shift = int(_nearest_shifts(stretches[0], rate * stretches[1][0], rate)[0])
    samples = track[:, shift : shift + length]
    for first, stretch in zip(starts[1:], stretches[1:], strict=True):
        shifts = _nearest_shifts(stretch, shift, rate)
        place, shift = _best_splice(track, rate, onsets[first - 1 : first + 1], shift, shifts)
        weights = np.clip((np.arange(length) - place) / (_FADE_S * rate) + 0.5, 0, 1, dtype=np.float32)
        samples = (1 - weights) * samples + weights * track[:, shift : shift + length]
    return samples


def _stretch_starts(offsets: np.ndarray, search_s: float) -> list[int]:
    """The first frame of each stretch that one offset serves, with that much room to choose it."""
    starts = [0]
    for frame in range(1, len(offsets)):
        if np.ptp(offsets[starts[-1] : frame + 1]) > 2 * MARGIN_S - search_s:
            starts.append(frame)
    return starts


def _nearest_shifts(stretch: np.ndarray, other: float, rate: int) -> np.ndarray:
    """Of the shifts in samples that suit a stretch, those nearest to another, since a short splice is heard least."""
    shifts = np.arange(np.ceil(rate * (stretch.max() - MARGIN_S)), rate * (stretch.min() + MARGIN_S)).astype(int)
    return shifts[np.argsort(abs(shifts - other))][: round(_SEARCH_S * rate)]


def _best_splice(track: np.ndarray, rate: int, onsets: np.ndarray, shift: int, shifts: np.ndarray) -> tuple[int, int]:
    """The place in the result, and the one of `shifts`, at which leaving `shift` is heard least. All are samples.

    As far as there is room, the sounds of the two frames around it, at `onsets` in the track, are each heard once.
    """
    fade = round(_FADE_S * rate)
    longest = round(_LONGEST_SEARCH_S * rate)
    earliest = onsets[0] - np.minimum(shift, shifts) + fade
    latest = onsets[1] - np.maximum(shift, shifts) - fade
    places = np.arange(latest.min() - longest, latest.max() + round(MARGIN_S * rate))
    intrusions = np.maximum(0, np.maximum(earliest[:, None] - places, places - latest[:, None]))

    # The comparison covers all that is dropped or repeated, so that a beat in there counts against the place.
    reach = min(abs(shifts - shift).max(), longest) + fade
    around = np.arange(places[0] - reach, places[-1] + reach + 1)
    before = track.take(around + shift, axis=1, mode="clip")
    differences = [np.square(track.take(around + each, axis=1, mode="clip") - before).sum(0) for each in shifts]
    sums = np.cumsum(differences, axis=1, dtype=np.float64)
    costs = np.where(intrusions == intrusions.min(), sums[:, 2 * reach :] - sums[:, : -2 * reach], np.inf)
    best_shift, best_place = np.unravel_index(costs.argmin(), costs.shape)
    return int(places[best_place]), int(shifts[best_shift])
