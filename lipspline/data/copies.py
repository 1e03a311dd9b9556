"""Detect a take that a corpus holds twice: copied, remuxed, re-encoded, rescaled or cut one frame later.

The contours of two takes differ at low temporal frequencies, and those of two encodings of one take differ by
frame-to-frame jitter. So tracked contours distinguish the two cases, and no pixels are needed.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT

if TYPE_CHECKING:
    from lipspline.data.features import FeatureSet

_MIN_CUT_OVERLAP = 0.75  # Intersection over union. Adjacent words overlap by up to 0.5.
_TRIMS = np.array([(0, 0), (1, 0), (0, 1)])  # Frames removed from a clip's start and end before comparison.
_MIN_FRAME_COUNT = 6
_BATCH_FRAME_COUNT = 1 << 14
_SKETCH_FREQUENCY_COUNT = 3
_NEIGHBOUR_COUNT = 4
_MAX_SKETCH_DISTANCE = 0.018  # Mouth widths.
_SEARCH_EPSILON = 1.0  # The approximation factor of the k-d tree's search.
_SCALE_TOLERANCE = 0.03  # The relative difference of mouth widths in a copy that was not rescaled.
_MIN_DIFFERENCE = 1e-4  # Mouth widths; smaller differences are rounding errors.
_JITTER_EXPONENT = 1 / 3  # The tolerated difference grows with this power of the jitter.
_MAX_JITTER = 0.005  # Mouth widths: typical of re-encoding. An unsteady crop adds several times more.
_MAX_LOG_DIFFERENCE = -3.1  # The closest two takes in five real corpora give -3.02.


def find_originals(features: "FeatureSet") -> np.ndarray:
    """`(N,)` int64: for each segment, the index of the first segment that shows the same take."""
    _, first_indices, inverse = np.unique(features.digests, return_index=True, return_inverse=True)
    originals = first_indices[inverse].astype(np.int64)
    pairs = [*_find_overlapping_cuts(features), *_find_matching_contours(features, np.sort(first_indices))]
    if not pairs:
        return originals
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    edges = np.concatenate([np.array(pairs), np.column_stack([np.arange(len(originals)), originals])])
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(len(originals),) * 2)
    components = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components].astype(np.int64)


def filed_under_two_words(features: "FeatureSet") -> list[str]:
    """A message for each take whose copies are labelled with different words."""
    if len(features.words) < 2:
        return []
    entries = features.entries
    conflicts = defaultdict[int, dict[str, str]](dict)
    for entry, original in zip(entries, features.originals.tolist(), strict=True):
        if entry.word and entries[original].word and entry.word != entries[original].word:
            conflicts[original].setdefault(entry.word, entry.name)
    return [
        f"{entries[original].name}: filed as {entries[original].word!r}, and the same recording "
        + " and ".join(f"as {word!r} in {name}" for word, name in copies.items())
        for original, copies in conflicts.items()
    ]


def _find_overlapping_cuts(features: "FeatureSet") -> Iterator[tuple[int, int]]:
    cuts = []
    for index, recording_index in enumerate(features.recording_indices.tolist()):
        entry, source = features.entries[index], features.recordings[recording_index].source
        if entry.end is not None:
            # Relative paths can coincide between corpora, but a clip of format 2 has no digest of its file.
            file_id = str(entry.path) if source == features.digests[index] else source
            cuts.append((file_id, entry.start or 0, entry.end, index))
    for (file_id, start, end, index), (next_id, next_start, next_end, next_index) in pairwise(sorted(cuts)):
        intersection, union = min(end, next_end) - next_start, max(end, next_end) - start
        if file_id == next_id and intersection >= _MIN_CUT_OVERLAP * union:
            yield index, next_index


def _find_matching_contours(features: "FeatureSet", indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """The pairs of `indices` whose contours match when trimmed to the same length."""
    if not features.has_contours:
        return
    lengths = features.lengths.numpy()[indices]
    trimmed_lengths = lengths[:, None] - _TRIMS.sum(1)
    length_counts = np.bincount(lengths)
    for length in np.unique(trimmed_lengths[trimmed_lengths >= _MIN_FRAME_COUNT]).tolist():
        if length_counts[length : length + 2].sum() < 2:
            continue
        positions, trims = np.nonzero(trimmed_lengths == length)
        segments = indices[positions]
        first_rows = features.starts.numpy()[segments] + _TRIMS[trims, 0]
        batch_size = max(1, _BATCH_FRAME_COUNT // length)
        batches = np.split(first_rows, range(batch_size, len(first_rows), batch_size))
        sketches = [_compute_sketches(_read_contours(features, rows, length)) for rows in batches]
        pairs = _find_near_pairs(np.concatenate(sketches))
        pairs = pairs[segments[pairs[:, 0]] != segments[pairs[:, 1]]]
        for start in range(0, len(pairs), batch_size):
            batch = pairs[start : start + batch_size]
            contours = (_read_contours(features, rows, length) for rows in first_rows[batch.T])
            yield from segments[batch[_compute_log_difference(*contours) < _MAX_LOG_DIFFERENCE]].tolist()


def _read_contours(features: "FeatureSet", first_rows: np.ndarray, length: int) -> np.ndarray:
    """`(n, length, 28)` as x + iy. A lost frame repeats a tracked one; a clip that is mostly lost is NaN."""
    is_tracked = features.read_rows("weights", first_rows[:, None] + np.arange(length)) > 0
    tracked_frames = np.where(is_tracked, np.arange(length), is_tracked.argmax(1)[:, None])
    frames = np.maximum.accumulate(tracked_frames, axis=1)
    points = features.read_rows("contours", first_rows[:, None] + frames)
    points[2 * is_tracked.sum(1) <= length] = np.nan
    return np.ascontiguousarray(points).view(np.complex64)[..., 0]


def _compute_mouth_widths(contours: np.ndarray) -> np.ndarray:
    """`(n, 1, 1)` pixels; NaN for degenerate contours."""
    widths = np.abs(contours[..., RIGHT_CORNER_INDEX] - contours[..., 0]).mean(1)
    return np.where(widths > 0, widths, np.nan)[:, None, None]


def _compute_spectrum(values: np.ndarray) -> np.ndarray:
    """The cosine transform along time, axis 1."""
    from scipy.fft import dct  # Slow to import.

    return dct(values, axis=1, norm="ortho")


def _compute_sketches(contours: np.ndarray) -> np.ndarray:
    """`(n, 13)` mouth widths: the lowest frequencies of position, width and height, and the mean height."""
    outer = contours[..., :RING_POINT_COUNT]
    width = np.abs(outer[..., RIGHT_CORNER_INDEX] - outer[..., 0])
    lower_lip = outer[..., RIGHT_CORNER_INDEX + 1 :].mean(2)
    upper_lip = outer[..., 1:RIGHT_CORNER_INDEX].mean(2)
    height = np.abs(lower_lip - upper_lip)
    centre = outer.mean(2)
    signals = np.stack([centre.real, centre.imag, width / 2, height / 2], 2)
    spectrum = _compute_spectrum(signals / _compute_mouth_widths(contours))
    spectrum /= contours.shape[1] ** 0.5
    low_frequencies = spectrum[:, 1 : _SKETCH_FREQUENCY_COUNT + 1].reshape(len(spectrum), -1)
    return np.column_stack([low_frequencies, spectrum[:, 0, -1]])


def _find_near_pairs(sketches: np.ndarray) -> np.ndarray:
    """`(pairs, 2)` rows of `sketches`: each with its nearest neighbours within `_MAX_SKETCH_DISTANCE`."""
    from scipy.spatial import KDTree  # Slow to import.

    is_moving = (np.abs(sketches[:, :-1]) > _MIN_DIFFERENCE).any(1)
    rows = np.flatnonzero(np.isfinite(sketches).all(1) & is_moving)
    if len(rows) < 2:
        return np.zeros((0, 2), np.int64)
    tree = KDTree(sketches[rows])
    radius = _MAX_SKETCH_DISTANCE * (1 + _SEARCH_EPSILON)  # The search is exact only within radius / (1 + ε).
    distances, neighbours = tree.query(
        tree.data, _NEIGHBOUR_COUNT + 1, _SEARCH_EPSILON, distance_upper_bound=radius
    )
    queries, ranks = np.nonzero(distances < _MAX_SKETCH_DISTANCE)
    pairs = np.sort(rows[np.column_stack([queries, neighbours[queries, ranks]])], 1)
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def _compute_log_difference(contours: np.ndarray, other_contours: np.ndarray) -> np.ndarray:
    """`(n,)` log of the low-frequency difference in position and shape, discounted by the jitter."""
    widths, other_widths = _compute_mouth_widths(contours), _compute_mouth_widths(other_contours)
    is_same_scale = np.abs(other_widths / widths - 1) < _SCALE_TOLERANCE
    other_widths = np.where(is_same_scale, widths, other_widths)
    difference: np.ndarray = contours * (1 / widths) - other_contours * (1 / other_widths)
    spectrum = _compute_spectrum(difference)
    position = spectrum.mean(2)
    shape_power: np.ndarray = np.abs(spectrum - position[..., None]) ** 2
    power = np.stack([np.abs(position) ** 2, shape_power.mean(2)], 1)
    length = contours.shape[1]
    size = max(3, length // 4)
    bands = power[..., :1] / length, power[..., 1:size], power[..., size : 2 * size], power[..., -size:]
    band_power = np.stack([band.mean(2) for band in bands], 2)  # (n, 2, 4)
    amplitudes: np.ndarray = np.sqrt(band_power) + _MIN_DIFFERENCE
    log_difference: np.ndarray = np.log(amplitudes[..., :3])
    log_jitter: np.ndarray = np.log(amplitudes[..., 3].clip(max=_MAX_JITTER))
    return log_difference.mean((1, 2)) - _JITTER_EXPONENT * log_jitter.mean(1)
