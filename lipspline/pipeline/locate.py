"""Following each mouth through a recording, and searching for faces when a track is lost or the shot changes.

A track's search pose stays fixed until the mouth drifts from it, so that many frames can be tracked in one
batch. The frames after the first that needs another pose or a search are tracked again. The result equals
that of taking one frame at a time, however the frames are grouped.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lipspline.errors import InputError
from lipspline.pipeline.detector import DetectorUnavailableError
from lipspline.pipeline.frames import SMALL_FRAME_PIXELS, FrameBatch, Roi, detect_cuts, detect_shot_change
from lipspline.pipeline.inference import (
    FACE_NUMBER,
    FRAME_TIME,
    HAS_DRIFTED,
    MAX_FACE_COUNT,
    SEARCH_CONFIDENCE,
    VISIBLE_THRESHOLD,
    Networks,
    Pose,
    Request,
    TrackResult,
)
from lipspline.vision.tracker import get_full_view_pose

Framing = Literal["auto", "crop", "face"]
FaceChoice = Literal["speaker", "largest", "left", "right", "centre"]
type Coroutine[Result] = Generator[Sequence[Request], list[Any], Result]  # It is sent its requests' results.

NO_MOUTH = "no mouth was found in it"
FAINT_THRESHOLD = 0.005  # The confidence from which a certain face may have a mouth.
EYE_HEIGHT = 1.4  # Mouth widths from the mouth to the eyes of an average face.
_DETECTION_THRESHOLD, _CERTAIN_DETECTION_THRESHOLD = 0.4, 0.9
_DETECTOR_AREAS = (128 * 96, 448 * 336)  # Pixels of the detector's input, coarse and then fine.
_MIN_COARSE_FACE_SIZE = 8  # Detector pixels. Beside a smaller face, the coarse input may miss others.
# The eyes' distance over their height is 0.95 in a frontal view, 0.7 at 45 degrees and 0.3 in profile.
_PROFILE_EYE_RATIO, _OBLIQUE_EYE_RATIO = 0.4, 0.6
# The confidences from which a frame is a mouth crop if no face is detected, and without running the detector.
_SMALL_CROP_THRESHOLDS, _LARGE_CROP_THRESHOLDS = (VISIBLE_THRESHOLD, 0.9), (0.7, 0.97)
_MIN_CROP_MOUTH_WIDTH = 0.45  # Relative to the pose that views the whole frame.
_MIN_CORNERNESS = 0.01  # Lips measure 0.03 or more, and straight edges about 0.001.
_SAME_FACE_SIZE_RATIO, _RIVAL_SIZE_RATIO = 1.3, 1.6
_MIN_SEARCH_INTERVAL_SECONDS, _MAX_SEARCH_INTERVAL_SECONDS = 0.03, 0.5  # It doubles while nothing changes.
_LOST_TRACK_TIMEOUT_SECONDS = 1.0  # After that, a lost track yields to faces that were not followed.
_MAX_RETRY_COUNT = 2  # New search poses for one frame.
_BLANK_RANGE = 8  # Grey levels. A frame with a smaller range is not searched.
_INITIAL_SPAN_FRAMES, _MAX_SPAN_FRAMES = 64, 256


class _Mouth(NamedTuple):
    pose: Pose
    face_size: float  # Pixels from the mouth to the eyes, which speech does not change.

    def overlaps(self, pose: Pose) -> bool:
        width = max(abs(self.pose.corner_vector), abs(pose.corner_vector))
        return abs(self.pose.centre - pose.centre) < width


@dataclass(eq=False)
class _Track:
    search_pose: Pose
    face_size: float
    seen_time: float
    is_confirmed: bool = True  # False for the best guess in a small frame that was not clearly a mouth crop.
    is_lost: bool = False
    number: int = 0
    history: np.ndarray | None = None  # The placements of the last two frames.

    @property
    def was_visible(self) -> bool:
        return self.history is not None and self.history[-1, SEARCH_CONFIDENCE] > VISIBLE_THRESHOLD

    def predict_pose(self, time: float, extrapolate: bool) -> Pose:
        """Return the last pose or, with `extrapolate`, that pose moved on at its velocity."""
        assert self.history is not None
        earlier, last = self.history[0], self.history[-1]
        centre, corner_vector = Pose.from_table(last)
        if extrapolate and len(self.history) > 1 and earlier[SEARCH_CONFIDENCE] > VISIBLE_THRESHOLD:
            velocity = (centre - Pose.from_table(earlier).centre) / (last[FRAME_TIME] - earlier[FRAME_TIME])
            centre += velocity * (time - last[FRAME_TIME])
        return Pose(centre, corner_vector)

    def observe(self, placement: np.ndarray, time: float, retry_count: int) -> None:
        """Update the state from a frame that was not accepted, and choose the pose for its next attempt."""
        self.is_lost = placement[SEARCH_CONFIDENCE] <= VISIBLE_THRESHOLD
        if placement[HAS_DRIFTED]:
            self.search_pose = Pose.from_table(placement)
        elif self.is_lost and self.was_visible:
            self.search_pose = self.predict_pose(time, extrapolate=retry_count == 0)

    def accept(self, result: TrackResult, times: np.ndarray) -> TrackResult:
        """Return the first frames of `result`, which have these `times`, labelled with this track."""
        if len(times) < len(result.placements):
            result = TrackResult(result.placements[: len(times)], result.crops[: len(times)])
        placements = result.placements
        placements[:, FRAME_TIME] = times
        placements[:, FACE_NUMBER] = self.number
        self.is_lost = placements[-1, SEARCH_CONFIDENCE] <= VISIBLE_THRESHOLD
        visible_times = times[placements[:, SEARCH_CONFIDENCE] > VISIBLE_THRESHOLD] if self.is_lost else times
        self.seen_time = visible_times[-1] if len(visible_times) else self.seen_time
        history = placements if self.history is None else np.concatenate([self.history, placements[-2:]])
        self.history = history[-2:]
        return result


def _find_events(
    tracked: list[tuple[_Track, TrackResult]], may_search: np.ndarray, has_content: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return which frames `(n,)` need another search pose, and which need a search of the whole frame."""
    needs_retry, needs_search = np.zeros((2, len(may_search)), bool)
    for track, (placements, _) in tracked:
        is_visible = placements[:, SEARCH_CONFIDENCE] > VISIBLE_THRESHOLD
        needs_retry |= placements[:, HAS_DRIFTED] > 0
        if not (track.is_confirmed and is_visible.all()):
            is_new_loss = np.append(track.was_visible, is_visible[:-1]) & ~is_visible & has_content
            needs_retry |= is_new_loss
            needs_search |= is_new_loss | (may_search & ~(is_visible & track.is_confirmed))
    return needs_retry, needs_search


def _find_first(mask: np.ndarray) -> int:
    """Return the index of the first True, or the length."""
    index = int(mask.argmax())
    return index if mask[index] else len(mask)


def _make_request(task: Any, frames: FrameBatch, span: slice, pose: Pose) -> Request:
    roi = Roi.around_mouth(complex(pose.centre), float(abs(pose.corner_vector)), frames.size)
    return Request(task, frames, span, roi, pose)


class MouthTracker:
    """Follows the mouths of one recording.

    Attributes:
        has_confirmed_track: whether a search has been confident of a mouth.
        failure: the error to report if too few frames show a mouth.
    """

    def __init__(self, framing: Framing, choice: FaceChoice) -> None:
        self.has_confirmed_track = False
        self.failure: InputError | None = None
        self._framing = framing
        self._choice = choice
        self._tracks: list[_Track] = []
        self._track_count = 0
        self._known_mouths: list[_Mouth] = []  # Those of the last search that found any.
        self._span_frames = _INITIAL_SPAN_FRAMES
        self._next_search_time = -math.inf
        self._search_interval = _MIN_SEARCH_INTERVAL_SECONDS
        self._last_samples: np.ndarray | None = None
        self._searched_samples: np.ndarray | None = None  # None while the recording is a mouth crop.

    def track(self, frames: FrameBatch, times: np.ndarray) -> Coroutine[list[TrackResult]]:
        """Locate and crop the mouths in the next frames. Each result is a run of frames of one face."""
        samples = frames.sample_pixels()
        has_content = samples.max(1) - samples.min(1) > _BLANK_RANGE
        is_cut = detect_cuts(samples, self._last_samples) & has_content
        self._last_samples = samples
        times = times.astype(np.float64)
        runs: list[TrackResult] = []
        index, retry_count, searched_index = 0, 0, -1
        while index < len(times):
            span = slice(index, index + self._span_frames)
            may_search = has_content[span] & (times[span] >= self._next_search_time)
            is_due = may_search & (not self._tracks)
            if self._searched_samples is not None:  # The shot may be new, or someone may have entered.
                is_due |= is_cut[span] | (
                    may_search & detect_shot_change(samples[span], self._searched_samples)
                )
            is_due[0] &= searched_index != index
            length = _find_first(is_due)
            if length:
                span = slice(index, index + length)
                requests = [_make_request("track", frames, span, track.search_pose) for track in self._tracks]
                tracked = list(zip(self._tracks, (yield requests) if requests else [], strict=True))
                needs_retry, needs_search = _find_events(tracked, may_search[:length], has_content[span])
                needs_retry[0] &= retry_count < _MAX_RETRY_COUNT
                needs_search[0] &= searched_index != index
                count = _find_first(needs_retry | needs_search)
                if count:
                    runs += [track.accept(result, times[index : index + count]) for track, result in tracked]
                    index, retry_count = index + count, 0
                if count == length:
                    self._span_frames = min(2 * self._span_frames, _MAX_SPAN_FRAMES)
                    continue
                self._span_frames = 2 * max(1, count)
                for track, result in tracked:
                    track.observe(result.placements[count], times[index], retry_count)
                if needs_retry[count]:
                    retry_count += 1
                    continue
            is_new_shot = self._searched_samples is not None and is_cut[index]
            yield from self._search(frames, index, times[index], samples[index], is_new_shot)
            searched_index = index
        return runs

    def _search(
        self, frames: FrameBatch, index: int, time: float, samples: np.ndarray, is_new_shot: bool
    ) -> Coroutine[None]:
        """Read one frame as a mouth crop and then, unless it clearly is one, as whole faces."""
        span = slice(index, index + 1)
        is_small = math.prod(frames.size) <= SMALL_FRAME_PIXELS or self._framing == "crop"
        crop_threshold, certain_threshold = _SMALL_CROP_THRESHOLDS if is_small else _LARGE_CROP_THRESHOLDS
        is_tracking = self._tracks and all(track.is_confirmed and not track.is_lost for track in self._tracks)
        guess, confidence = None, 0.0
        if self._framing != "face" and (is_new_shot or not is_tracking):
            guess, confidence = yield from self._read_as_crop(frames, span)
        mouths: list[_Mouth] = []
        face_sizes: list[float] = []
        if self._framing != "crop" and confidence <= certain_threshold:
            mouths, face_sizes = yield from self._read_as_faces(frames, span)
        # The detector also sees a face in most mouth crops, but not one that is smaller than the mouth.
        if guess and (mouths or min(face_sizes, default=math.inf) < abs(guess.pose.corner_vector) / 2):
            guess = None
        is_crop = guess is not None and confidence > crop_threshold
        if guess and is_crop:
            mouths = [guess]

        previous = [(track, track.search_pose) for track in self._tracks]
        self._update_tracks(mouths, time, is_new_shot, frames.size)
        if guess and is_small and not self._tracks:
            self._tracks = [_Track(*guess, time, is_confirmed=False)]
        for track in self._tracks:
            if not track.number:
                track.number = self._track_count = self._track_count + 1
        self.has_confirmed_track |= bool(mouths)
        self._searched_samples = None if is_crop or (guess and is_small) else samples
        has_changed = previous != [(track, track.search_pose) for track in self._tracks]
        if has_changed or time > self._next_search_time + _MAX_SEARCH_INTERVAL_SECONDS:
            self._search_interval = _MIN_SEARCH_INTERVAL_SECONDS
        else:
            self._search_interval = min(2 * self._search_interval, _MAX_SEARCH_INTERVAL_SECONDS)
        self._next_search_time = time + self._search_interval

    def _read_as_crop(self, frames: FrameBatch, span: slice) -> Coroutine[tuple[_Mouth, float]]:
        """Return the mouth that fills the frame, and its confidence."""
        x, y, full_width, _ = get_full_view_pose(*frames.size)
        full_view = Pose(complex(x, y), full_width)
        ((row,),) = yield [Request("verify", frames, span, Roi.whole_frame(frames.size), full_view)]
        pose, (confidence, cornerness) = Pose.from_table(row), row[5:]
        width = abs(pose.corner_vector)
        if self._framing == "auto" and (
            width < _MIN_CROP_MOUTH_WIDTH * full_width or cornerness < _MIN_CORNERNESS
        ):
            confidence = 0.0
        return _Mouth(pose, EYE_HEIGHT * width), confidence

    def _read_as_faces(self, frames: FrameBatch, span: slice) -> Coroutine[tuple[list[_Mouth], list[float]]]:
        """Return the readable mouths of the frame's faces, and the sizes of all certain faces."""
        mouths: list[_Mouth] = []
        face_sizes = []
        for scale in dict.fromkeys(
            max(1.0, math.sqrt(math.prod(frames.size) / area)) for area in _DETECTOR_AREAS
        ):
            (table,) = yield [Request("detect", frames, span, Roi.whole_frame(frames.size, scale))]
            if isinstance(table, InputError):
                self.failure = DetectorUnavailableError(f"no mouth fills the frame, and {table}")
                break
            faces = []
            for row in table[0, table[0, :, -1] > _DETECTION_THRESHOLD]:
                left_eye, right_eye, _, left, right = row[:-1].view(np.complex64).tolist()
                axis = (left + right - left_eye - right_eye) / 2
                if abs(axis) > 1 and abs(right - left) > 1:
                    eye_ratio = ((left_eye - right_eye) / axis).imag
                    faces.append(
                        (_Mouth(Pose((left + right) / 2, right - left), abs(axis)), row[-1], eye_ratio)
                    )
            tables = (
                (yield [_make_request("verify", frames, span, face.pose) for face, *_ in faces])
                if faces
                else []
            )
            readable = []
            for (face, score, eye_ratio), (row,) in zip(faces, tables, strict=True):
                is_certain = score > _CERTAIN_DETECTION_THRESHOLD
                is_located, is_traced = row[4:6] > VISIBLE_THRESHOLD
                face_sizes += [face.face_size] if is_certain else []
                if eye_ratio < (_PROFILE_EYE_RATIO if is_traced else _OBLIQUE_EYE_RATIO):
                    self.failure = InputError("the face is turned too far to read its lips")
                elif is_traced:
                    readable.append(face._replace(pose=Pose.from_table(row)))
                elif is_certain and (is_located or row[5] > FAINT_THRESHOLD):  # Blurred, or partly covered.
                    readable.append(face)
            mouths = readable or mouths
            if any(mouth.face_size > _MIN_COARSE_FACE_SIZE * scale for mouth in mouths):
                break
        return mouths, face_sizes

    def _update_tracks(
        self, mouths: list[_Mouth], time: float, is_new_shot: bool, size: tuple[int, int]
    ) -> None:
        """Match `mouths` to tracks or start new ones, drop stale tracks, and keep those worth following."""
        unmatched = list(self._tracks)
        tracks: list[_Track] = []
        for mouth in sorted(mouths, key=lambda mouth: -mouth.face_size):
            if any(mouth.overlaps(track.search_pose) for track in tracks):  # One face, detected twice.
                continue
            track = next((track for track in unmatched if mouth.overlaps(track.search_pose)), None)
            unmatched = [other for other in unmatched if other is not track]
            if track is None or abs(math.log(mouth.face_size / track.face_size)) > math.log(
                _SAME_FACE_SIZE_RATIO
            ):
                track = _Track(*mouth, time)
            elif track.is_lost or not track.is_confirmed or mouth.pose.has_drifted_from(track.search_pose):
                track.search_pose = mouth.pose
            track.face_size, track.seen_time, track.is_confirmed = mouth.face_size, time, True
            tracks.append(track)
        # A mouth that appears as another is lost replaces it at once: the face jumped, or the shot is new.
        has_newcomer = any(
            not any(mouth.overlaps(known.pose) for known in self._known_mouths) for mouth in mouths
        )
        for track in unmatched:
            is_stale = track.is_lost and (
                has_newcomer or time - track.seen_time > _LOST_TRACK_TIMEOUT_SECONDS
            )
            if not (is_new_shot or (mouths and (is_stale or not track.is_confirmed))):
                tracks.append(track)
        self._known_mouths = mouths or self._known_mouths
        self._tracks = self._select_tracks(tracks, size) if len(tracks) > 1 else tracks

    def _select_tracks(self, tracks: list[_Track], size: tuple[int, int]) -> list[_Track]:
        """Return the track at the chosen position or, to find the speaker, all near the largest size."""

        def rank_track(track: _Track) -> float:
            centre = track.search_pose.centre
            ranks = {
                "left": centre.real,
                "right": -centre.real,
                "centre": abs(centre - complex(*size[::-1]) / 2),
            }
            return ranks.get(self._choice, -track.face_size)

        ranked = sorted(tracks, key=rank_track)[: MAX_FACE_COUNT if self._choice == "speaker" else 1]
        rivals = [track for track in ranked if _RIVAL_SIZE_RATIO * track.face_size > ranked[0].face_size]
        return sorted(rivals, key=lambda track: -abs(track.search_pose.corner_vector))  # For ties.


def run_coroutines[Result](coroutines: Sequence[Coroutine[Result]], networks: Networks) -> list[Result]:
    """Run `coroutines` to their ends in lockstep, so that their requests share batches."""
    returned: dict[int, Result] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(coroutines)))
    while replies:
        pending = {}
        for index, reply in replies.items():
            try:
                pending[index] = coroutines[index].send(reply)
            except StopIteration as stop:
                returned[index] = stop.value
        results = iter(
            networks.run_requests([request for requests in pending.values() for request in requests])
        )
        replies = {index: [next(results) for _ in requests] for index, requests in pending.items()}
    return [returned[index] for index in range(len(coroutines))]
