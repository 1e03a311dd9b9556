"""auto_avsr's preparation step with MediaPipe, written anew. It runs where `mediapipe_worker.py` does.

Each frame's eyes, nose and mouth are detected, missed frames are interpolated, and the points are averaged
over 13 frames and moved back to the frame's own centroid. The frame is warped onto a mean face, and 96 by 96
pixels around the mouth are saved as H.264, with the sound as a 16 kHz WAV file.

It reads `{"paths": [...], "directory": ...}` on stdin. It prints the `"seconds"` and the `"cpu_seconds"` from
file to file and, for each clip, the `"maps"` `(T, 2, 3)` from a crop's pixels to the frame's, or null.
"""

import json
import sys
import time
import wave
from pathlib import Path

import av
import cv2
import mediapipe
import numpy as np
from mediapipe_worker import with_pyav

MEAN_FACE = np.array([(102.074, 94.272), (156.361, 93.578), (129.004, 135.903), (129.313, 157.823)])
FACE_SIDE, CROP_SIDE = 256, 96
SMOOTHING_RADIUS = 6  # frames on each side that are averaged
AUDIO_SAMPLE_RATE = 16000


def detect_landmarks(detector: object, frames: list[np.ndarray]) -> np.ndarray:
    """`(T, 4, 2)` whole pixels of the largest face's eyes, nose and mouth; NaN where there is none."""
    points = np.full((len(frames), 4, 2), np.nan)
    for values, frame in zip(points, frames, strict=True):
        if faces := detector.process(frame).detections:
            locations = [face.location_data for face in faces]
            largest = max(locations, key=lambda location: location.relative_bounding_box.width)
            values[:] = [(point.x, point.y) for point in largest.relative_keypoints[:4]]
    return np.trunc(points * frames[0].shape[1::-1])


def smooth_landmarks(points: np.ndarray) -> np.ndarray:
    frames, detected_mask = np.arange(len(points)), np.isfinite(points[:, 0, 0])
    columns = points.reshape(len(points), -1).T
    points = np.stack(
        [np.interp(frames, frames[detected_mask], values[detected_mask]) for values in columns], 1
    ).reshape(-1, 4, 2)
    radii = np.minimum(SMOOTHING_RADIUS, np.minimum(frames, frames[::-1]))
    means = np.stack(
        [points[index - radius : index + radius + 1].mean(0) for index, radius in enumerate(radii)]
    )
    return means + (points - means).mean(1, keepdims=True)


def crop_frame(frame: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The crop, and the map from its pixels to the frame's."""
    warp = cv2.estimateAffinePartial2D(points, MEAN_FACE, method=cv2.LMEDS)[0]
    face = cv2.warpAffine(frame, warp, (FACE_SIDE, FACE_SIDE))
    corner = np.round(warp @ [*points[3], 1] - CROP_SIDE / 2).clip(0, FACE_SIDE - CROP_SIDE)
    left, top = corner.astype(int)
    warp[:, 2] -= corner
    return face[top : top + CROP_SIDE, left : left + CROP_SIDE], cv2.invertAffineTransform(warp)


def save_crops(source: str, crops: list[np.ndarray], target: Path) -> None:
    """With FFmpeg's default settings, as torchvision's `write_video` has them."""
    with av.open(target, "w") as video:
        stream = video.add_stream("libx264", 25)
        stream.width = stream.height = CROP_SIDE
        for crop in crops:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(crop), "rgb24")))
        video.mux(stream.encode())
    with av.open(source) as video:
        if video.streams.audio:
            resampler = av.AudioResampler("s16", "mono", AUDIO_SAMPLE_RATE)
            with wave.open(str(target.with_suffix(".wav")), "wb") as audio:
                audio.setparams((1, 2, AUDIO_SAMPLE_RATE, 0, "NONE", ""))
                for frame in video.decode(audio=0):
                    for piece in resampler.resample(frame):
                        audio.writeframesraw(piece.to_ndarray().tobytes())


def crop_clip(detectors: list[object], source: str, target: Path) -> np.ndarray | None:
    frames = list(with_pyav(source))
    for detector in detectors:
        if np.isfinite(points := detect_landmarks(detector, frames)).any():
            crops, maps = zip(*map(crop_frame, frames, smooth_landmarks(points)), strict=True)
            save_crops(source, list(crops), target)
            return np.stack(maps)
    return None


def main(paths: list[str], directory: str) -> None:
    far_then_near = (1, 0)
    detectors = [mediapipe.solutions.face_detection.FaceDetection(0.5, model) for model in far_then_near]
    crop_clip(detectors, paths[0], Path(directory) / "warm-up.mp4")
    start, cpu_start = time.perf_counter(), time.process_time()
    maps = [crop_clip(detectors, path, Path(directory) / f"{Path(path).stem}.mp4") for path in paths]
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    json.dump(times | {"maps": [None if values is None else values.tolist() for values in maps]}, sys.stdout)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
