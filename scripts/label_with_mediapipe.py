"""Model-label the lips of the training faces with MediaPipe, which needs an environment of its own:

    python -m venv .venv-mediapipe && .venv-mediapipe/bin/pip install mediapipe==0.10.21 av
    .venv-mediapipe/bin/python scripts/label_with_mediapipe.py $LIPSPLINE_DATA build/labelled.npz

The output holds 224×224 `images`, their `outer` and `inner` points (20 each, from the image-left corner
over the upper lip) and the `names` of their files.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import av
import mediapipe
import numpy as np
from PIL import Image

OUTER = [61, 185, 40, 39, 37, 0, 267, 269, 270, 409, 291, 375, 321, 405, 314, 17, 84, 181, 91, 146]
INNER = [78, 191, 80, 81, 82, 13, 312, 311, 310, 415, 308, 324, 318, 402, 317, 14, 87, 178, 88, 95]
SCORING_SPEAKER = "bbaf2n"  # the speaker of grid-digits and grid-faces stays unseen
SIZE = 224


def iter_training_faces(data: Path) -> Iterator[tuple[str, np.ndarray]]:
    for directory in ("lips-london", "lips-london-smiling"):
        for path in sorted((data / directory).glob("*.jpg")):
            yield f"{directory}/{path.name}", np.asarray(Image.open(path).convert("RGB"))
    for path in sorted((data / "grid-sentences").glob("*.mpg")):
        if path.stem != SCORING_SPEAKER:
            with av.open(str(path)) as video:
                for frame in video.decode(video=0):
                    face = frame.to_ndarray(format="rgb24")[-SIZE:, 68 : 68 + SIZE]
                    yield f"grid-sentences/{path.name}", np.ascontiguousarray(face)


def main(data: Path, output: Path) -> None:
    rows = []
    with mediapipe.solutions.face_mesh.FaceMesh(static_image_mode=True, refine_landmarks=True) as mesh:
        for name, image in iter_training_faces(data):
            if faces := mesh.process(image).multi_face_landmarks:
                points = np.float32([(mark.x, mark.y) for mark in faces[0].landmark]) * SIZE - 0.5
                rows.append((name, image, points[OUTER], points[INNER]))
    names, images, outer, inner = map(np.stack, zip(*rows, strict=True))
    output.parent.mkdir(parents=True, exist_ok=True)
    np.savez(output, names=names, images=images, outer=outer, inner=inner)
    print(f"model-labelled {len(rows)} faces")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
