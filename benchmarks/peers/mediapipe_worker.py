"""MediaPipe's side of the benchmarks. It runs in an environment of its own, without lipspline:

    python -m venv .venv-mediapipe && .venv-mediapipe/bin/pip install mediapipe==0.10.21 av

It reads `{"paths": [...], "predecode": bool, "repeats": int, "decoder": "PyAV" or "OpenCV"}` on stdin. It
prints the `"seconds"` and `"cpu_seconds"` of each repeat and, for each clip, the `"points"` `(T, 40, 2)` of
the lips in pixels, NaN where there was no face.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import islice

import av
import cv2
import mediapipe
import numpy as np

LIPS = sorted({point for edge in mediapipe.solutions.face_mesh.FACEMESH_LIPS for point in edge})


def with_pyav(path: str) -> Iterator[np.ndarray]:
    """With FFmpeg's threads on large frames, and one converter for all, as OpenCV does."""
    reformatter = av.video.reformatter.VideoReformatter()
    with av.open(path) as video:
        if video.streams.video[0].height > 480:
            video.streams.video[0].thread_type = "AUTO"
        for frame in video.decode(video=0):
            yield reformatter.reformat(frame, format="rgb24").to_ndarray()


def with_opencv(path: str) -> Iterator[np.ndarray]:
    """As MediaPipe's own examples read video."""
    video = cv2.VideoCapture(path)
    while (frame := video.read()[1]) is not None:
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def lip_points(mesh: mediapipe.solutions.face_mesh.FaceMesh, frames: Iterable[np.ndarray]) -> np.ndarray:
    points = []
    for frame in frames:
        points.append(np.full((len(LIPS), 2), np.nan))
        if faces := mesh.process(frame).multi_face_landmarks:
            marks = faces[0].landmark
            points[-1][:] = [(marks[point].x, marks[point].y) for point in LIPS]
    return np.array(points) * frame.shape[1::-1] - 0.5


def main(paths: list[str], predecode: bool, repeats: int, decoder: str) -> None:
    decode = {"PyAV": with_pyav, "OpenCV": with_opencv}[decoder]
    decoded = [list(decode(path)) for path in paths] if predecode else None
    seconds, cpu_seconds = [], []
    # One mesh tracks through all the clips, as if they were one video: its fastest use.
    with mediapipe.solutions.face_mesh.FaceMesh(refine_landmarks=True) as mesh:
        lip_points(mesh, islice(decode(paths[0]), 30))
        for _ in range(repeats):
            start, cpu_start = time.perf_counter(), time.process_time()
            points = [lip_points(mesh, frames) for frames in decoded or map(decode, paths)]
            seconds.append(time.perf_counter() - start)
            cpu_seconds.append(time.process_time() - cpu_start)
    clips = [clip.tolist() for clip in points]
    json.dump({"seconds": seconds, "cpu_seconds": cpu_seconds, "points": clips}, sys.stdout)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
