import json

import pytest
import torch

from lipspline.data.corpora.landmarks import read_landmarks
from lipspline.errors import BadClipsError


def format_pts(points, declared=None):
    rows = "".join(f"{x} {y}\r\n" for x, y in points.tolist())
    return f"version: 1\r\nn_points:  {declared or len(points)}\r\n{{\r\n{rows}}}"


def test_face_and_mouth_files_agree(tmp_path):
    points = 100 * torch.rand(68, 2)
    for name, content in {
        "2.pts": format_pts(points),
        "10.PTS": format_pts(points[48:]),
        "2.jpg": "x",
        "10.png": "x",
        "3.png": "x",
    }.items():
        (tmp_path / name).write_bytes(content.encode())
    images = read_landmarks(tmp_path)
    assert [image.path.name for image in images] == ["2.jpg", "10.png"]
    assert all(
        image.outer.equal(points[48:60] - 1) and image.inner.equal(points[60:] - 1) for image in images
    )


def test_bad_files_are_listed_together(tmp_path):
    points = torch.rand(68, 2)
    cases = {
        "a": format_pts(points[:30], 68),
        "b": format_pts(points[:30]),
        "c": format_pts(points).replace(".", ","),
        "d": format_pts(0 * points),
    }
    for name, content in cases.items():
        (tmp_path / f"{name}.pts").write_text(content)
        (tmp_path / f"{name}.png").write_text("x")
    (tmp_path / "e.pts").write_text(format_pts(points))
    with pytest.raises(BadClipsError, match=r"(?s)n_points is 68.*found 30.*line 4.*outline.*one image"):
        read_landmarks(tmp_path)


def test_lfpw_points_are_converted_to_zero_based_pixels(real_data):
    labels = json.loads((real_data / "lips-lfpw/lips.json").read_text())
    images = read_landmarks(real_data / "lips-lfpw")
    assert len(images) == len(labels)
    for image in images:
        for ring in ("outer", "inner"):
            torch.testing.assert_close(
                getattr(image, ring), torch.tensor(labels[image.path.name][ring]), atol=0.02, rtol=0
            )
