"""The spans of the training recordings that are no word, and the unlabelled words that recur among them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.search.frames import Frames, Lattice, Spans, list_spans, sum_over_spans
from lipspline.search.spans import Points
from lipspline.words.chunks import index_fields, make_batch_slices

_MAX_IOU = 0.55  # with a labelled window
_MIN_VISIBLE_FRACTION = 0.85
_ANCHOR_COUNT, _NEIGHBOUR_COUNT = 600, 4
_CONFUSABILITY_WEIGHT = 0.5


def _compute_overlaps(spans: Spans, others: Spans) -> Tensor:
    """`(N, M)` frames in common; negative for disjoint spans."""
    return spans.stop[:, None].minimum(others.stop) - spans.start[:, None].maximum(others.start)


def sample_background(
    frames: Frames, labelled: Spans, lattice: Lattice, max_count: int, generator: torch.Generator
) -> Spans:
    """Random visible windows of the lattice that are not aligned with any of the `labelled` windows."""
    device = frames.features.device
    stops = torch.randperm(frames.features.shape[1], generator=generator)[:max_count].to(device)
    windows = list_spans(frames, lattice, stops)[0].extend(lattice.margin)
    is_visible = sum_over_spans(frames.visible_mask, windows) >= _MIN_VISIBLE_FRACTION * (
        windows.stop - windows.start
    )
    order = torch.randperm(len(is_visible), generator=generator).to(device)
    windows = index_fields(windows, order[is_visible[order]][: 2 * max_count])
    masks = []
    for batch in make_batch_slices(len(windows.start), len(labelled.start), stops):
        candidates = index_fields(windows, batch)
        overlaps = _compute_overlaps(candidates, labelled)
        unions = (candidates.stop - candidates.start)[:, None] + labelled.stop - labelled.start - overlaps
        masks.append((overlaps < _MAX_IOU * unions).all(1))
    return index_fields(windows, torch.cat(masks).nonzero()[:max_count, 0])


def compute_held_out_means(points: Points, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each word's mean direction `(C, D)`, and for each point that of its word's other points `(N, D)`."""
    sums = F.one_hot(labels).to(points.directions).T @ points.directions
    return F.normalize(sums, dim=1), F.normalize(sums[labels] - points.directions, dim=1, eps=1e-4)


def find_unlabelled_examples(windows: Spans, points: Points, examples: Points, labels: Tensor) -> Tensor:
    """A mask `(N,)` of the `windows` at a word of the vocabulary that the user did not label."""
    means, held_out_means = compute_held_out_means(examples, labels)
    similarities = (examples.directions * held_out_means).sum(1)
    similarities = similarities[similarities != 0]
    threshold = float(similarities.median()) if len(similarities) else 1.0
    matches = index_fields(windows, (points.directions @ means.T).amax(1) > threshold)
    overlaps = _compute_overlaps(windows, matches)
    unions = (windows.stop - windows.start)[:, None] + matches.stop - matches.start - overlaps
    return (overlaps > _MAX_IOU * unions).any(1)


def find_clusters(windows: Spans, points: Points, word_means: Tensor, max_count: int) -> Tensor:
    """Indices `(K, n)` of groups of similar, disjoint `windows`, preferably near `word_means` `(C, D)`.

    Such a group is mostly one word outside the vocabulary. It shows how speech varies, and in which
    directions the vocabulary differs from other speech, which a few words alone cannot.
    """
    anchors = torch.arange(min(_ANCHOR_COUNT, len(windows.start)), device=word_means.device)
    similarities = points.directions[anchors] @ points.directions.T
    similarities -= (points.log_duration[anchors, None] - points.log_duration).square() / 2
    qualities = _CONFUSABILITY_WEIGHT * (points.directions[anchors] @ word_means.T).amax(1)
    columns = [anchors]
    for _ in range(_NEIGHBOUR_COUNT):
        similarities.masked_fill_(
            _compute_overlaps(index_fields(windows, columns[-1]), windows) > 0, -torch.inf
        )
        similarity, neighbours = similarities.max(1)
        qualities += similarity / _NEIGHBOUR_COUNT
        columns.append(neighbours)
    groups = torch.stack(columns, 1)
    chosen: list[int] = []
    while len(chosen) < max_count and qualities.max() > -torch.inf:
        chosen.append(int(qualities.argmax()))
        is_used = (_compute_overlaps(index_fields(windows, groups[chosen[-1]]), windows) > 0).any(0)
        qualities.masked_fill_(is_used[groups].sum(1) > _NEIGHBOUR_COUNT // 2, -torch.inf)
    return groups[chosen]
