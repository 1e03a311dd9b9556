"""Constants and types that all layers share. It imports no large library, so `--help` can read it."""

from collections.abc import Callable

DEFAULT_FPS = 25.0  # of frames that carry no times
RING_POINT_COUNT = (
    14  # points of the outer lip contour, and of the inner; `vision/contours.py` has their layout
)
RIGHT_CORNER_INDEX = RING_POINT_COUNT // 2
IGNORE_LABEL = "_ignore"  # the label of examples that are not words of the vocabulary
WANG_FEATURES = ("width", "height", "shape1", "shape2", "shape3", "teeth", "opening")
FEATURE_SETS = {"I": WANG_FEATURES[:2], "II": WANG_FEATURES[:5], "III": WANG_FEATURES}  # of his Tables I-III

Progress = Callable[[int, int], None]  # called with the completed count and the total count


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
