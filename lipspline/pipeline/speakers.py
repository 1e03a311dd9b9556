"""Active speaker selection: of several faces, the one whose lips change shape most often at the time."""

import numpy as np

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT
from lipspline.pipeline.measure import CONFIDENCE, CONTOURS, FACE, TIME

WINDOW_SECONDS = 1.0  # Activity counts this far before and after a frame, so the choice is delayed by it.
_DECAY_SECONDS, _MIN_WEIGHT = 0.4, 0.4  # Its weight decays exponentially with the distance, down to a floor.
_LAG_SECONDS = 0.04  # Shapes are compared over this interval at any frame rate.
# Mouth widths. Activity rises from 0 to 1 over this range of change, so that frequent changes outweigh one
# large one, such as a listener's breath.
_MIN_CHANGE, _CHANGE_RANGE = 0.012, 0.02
_MOTION_JITTER, _MAX_MOTION_JITTER = 0.3, 0.03  # A moving head shakes the contours by this times its step.
# A rival's score must exceed this multiple of the speaker's, plus this fraction of the speaker's peak. So a
# pause does not hand the turn to a listener's jitter.
_SWITCH_RATIO, _SWITCH_MARGIN = 1.3, 0.12
_UPPER_POINTS, _LOWER_POINTS = [3, 4], [10, 11]  # The middle of each ring.


def compute_lip_activity(table: np.ndarray) -> np.ndarray:
    """`(T,)` the seconds of each frame of one track in which the mouth changes its opening or its width."""
    times = table[:, TIME].astype(np.float64)
    rings = table[:, CONTOURS].view(np.complex64).reshape(len(table), 2, RING_POINT_COUNT)
    left, right = rings[:, 0, 0], rings[:, 0, RIGHT_CORNER_INDEX]
    width = np.maximum(abs(right - left), 1)
    gaps = rings[..., _LOWER_POINTS] - rings[..., _UPPER_POINTS]
    opening = abs(gaps.mean((1, 2))) / width

    def compute_step(values: np.ndarray) -> np.ndarray:
        return abs(values - np.interp(times - _LAG_SECONDS, times, values))

    change = np.hypot(compute_step(opening), compute_step(width) / width)
    head_step = compute_step((left + right) / 2) / width
    threshold = _MIN_CHANGE + np.minimum(_MOTION_JITTER * head_step, _MAX_MOTION_JITTER)
    activity = ((change - threshold) / _CHANGE_RANGE).clip(0, 1)
    confidence = np.minimum(table[:, CONFIDENCE], np.roll(table[:, CONFIDENCE], 1))
    periods = np.diff(times, prepend=times[0]).clip(max=_DECAY_SECONDS)
    return activity * confidence**2 * periods


class SpeakerSelector:
    """Merges the tracks of one recording into one measurement table. Only frames with several faces wait."""

    def __init__(self, column_count: int) -> None:
        self._speaker = self._peak_score = 0.0
        self._times = np.zeros(0, np.float32)  # Of the frames that wait.
        self._table = np.zeros((0, column_count), np.float32)  # Their rows, and recent rows before them.

    def select(self, times: np.ndarray, tracks: list[np.ndarray], is_last: bool) -> np.ndarray:
        """Take the next frames' `times` and each track's rows, and return the rows of the frames decided."""
        if len(tracks) == 1 and len(tracks[0]) == len(times) > 0 and not len(self._times):
            if self._speaker != tracks[0][0, FACE]:
                self._speaker, self._peak_score = tracks[0][0, FACE], 0.0
            return tracks[0]
        times, table = np.concatenate([self._times, times]), np.concatenate([self._table, *tracks])
        if not len(times):
            return table[:0]
        row_times, face_counts = np.unique(table[:, TIME], return_counts=True)
        contested_times = row_times[face_counts > 1]
        is_waiting = np.isin(times, contested_times) & (times > times[-1] - WINDOW_SECONDS) & (not is_last)
        count = int(np.append(is_waiting, True).argmax())
        self._table = table[table[:, TIME] > times[max(0, count - 1)] - 2 * WINDOW_SECONDS]
        times, self._times = times[:count], times[count:]

        candidates: list[dict[float, tuple[float, np.ndarray]]] = [
            {} for _ in times
        ]  # Score and row by face.
        for face in np.unique(table[:, FACE]):
            track = table[table[:, FACE] == face]
            rows, evidence = (track[np.isin(track[:, TIME], subset)] for subset in (times, contested_times))
            lags = abs(rows[:, TIME, None] - evidence[:, TIME])
            kernel = np.exp(-lags / _DECAY_SECONDS).clip(min=_MIN_WEIGHT) * (lags < WINDOW_SECONDS)
            scores = kernel @ compute_lip_activity(evidence) if len(evidence) else np.zeros(len(rows))
            for index, score, row in zip(np.searchsorted(times, rows[:, TIME]), scores, rows, strict=True):
                candidates[index][face] = score, row
        selected = np.zeros((count, table.shape[1]), np.float32)
        selected[:, TIME] = times
        for index, faces in enumerate(candidates):
            if not faces:
                continue
            best = max(faces, key=lambda face: faces[face][0])
            score = faces[self._speaker][0] if self._speaker in faces else -np.inf
            if faces[best][0] > _SWITCH_RATIO * score + _SWITCH_MARGIN * self._peak_score:
                self._speaker, self._peak_score = best, 0.0
            score, selected[index] = faces[self._speaker]
            self._peak_score = max(self._peak_score, score)
        return selected
