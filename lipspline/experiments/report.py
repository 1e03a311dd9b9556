"""Results as plots, and as HTML pages that need no other file, no script and no network."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from lipspline.conventions import IGNORE_LABEL, WANG_FEATURES
from lipspline.data.corpora.entry import compute_clip_digest
from lipspline.data.features import FeatureSet
from lipspline.data.storage.outputs import write_output
from lipspline.data.video import read_chunks
from lipspline.errors import InputError
from lipspline.experiments.table_formats import CellResult, Table, Tables, format_grid
from lipspline.pipeline.overlay import make_contact_sheet, select_spaced_frames
from lipspline.reader.batching import iter_batches
from lipspline.words.sequences import get_time_span, interpolate_features

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from lipspline.experiments.detection import ModelEvaluation
    from lipspline.experiments.evaluation import Evaluation

SHOWN_CLIP_COUNT = 8  # of the worst-tracked clips, and of the misread ones
SHOWN_FRAME_COUNT = 6
CURVE_POINT_COUNT = 25
_MAX_CURVE_COUNT = 7
_MAX_MATRIX_SIZE = 40  # words; a larger confusion matrix is drawn as an image
_BLUE = (31, 95, 168)
_MARKERS = "os^Dv<>"


def write_report(
    path: str | Path, evaluation: "Evaluation", features: FeatureSet, overwrite: bool = False
) -> None:
    """Write the page for an `evaluation` of `features`. The few clips that it shows are decoded again."""
    curve_names = sorted(evaluation.features, key=lambda name: name not in WANG_FEATURES)[:_MAX_CURVE_COUNT]
    confidence = torch.zeros(len(features))
    for indices in features.iter_batch_indices():
        confidence[indices] = features.read_padded("weights", indices).sum(1) / features.lengths[indices]
    misread = evaluation.rank_misread_clips()[:SHOWN_CLIP_COUNT]
    worst_tracked = (
        confidence.argsort(stable=True)[:SHOWN_CLIP_COUNT].tolist() if features.has_contours else []
    )
    heat_map = None
    if len(evaluation.words) > _MAX_MATRIX_SIZE:
        colours = 255 + evaluation.confusion_rates.sqrt()[..., None] * (torch.tensor(_BLUE) - 255)
        heat_map = _encode_image(Image.fromarray(colours.byte().numpy()), "png")
    page = _render(
        "evaluation.html",
        result=evaluation,
        entries=features.entries,
        confidence=confidence.tolist(),
        blue=_BLUE,
        heat_map=heat_map,
        curve_names=curve_names,
        curve_width=CURVE_POINT_COUNT - 1,
        curves=_make_curve_polygons(features.split_off_word(IGNORE_LABEL)[0].select_columns(curve_names)),
        misread=misread,
        worst_tracked=worst_tracked,
        images={
            index: _draw_clip(features, index) for index in misread + worst_tracked if features.has_contours
        },
    )
    write_output(path, "report", page, overwrite)


def write_comparison_report(path: str | Path, result: Tables, overwrite: bool = False) -> None:
    (table,) = result.tables
    lines = [table.caption, *result.notes]
    content = {"title": "Comparison", "grid": format_grid(table), "plot": plot_comparison(table)}
    write_output(path, "report", _render("plot.html", result=result, lines=lines, **content), overwrite)


def write_model_report(path: str | Path, result: "ModelEvaluation", overwrite: bool = False) -> None:
    curve_axes, threshold_axes = _make_axes(2)
    precision, recall, f1, false_alarms = zip(*result.curve.values(), strict=True)
    curve_axes.plot(false_alarms, recall, ".-")
    curve_axes.plot(result.score.false_alarms_per_hour, result.score.recall, "o", label="as evaluated")
    curve_axes.set(xlabel="False alarms an hour", ylabel="Recall", ylim=(0, 1.02))
    threshold_axes.plot(
        list(result.curve), np.transpose([precision, recall, f1]), label=["Precision", "Recall", "F1"]
    )
    threshold_axes.set(xlabel="Threshold", xlim=(0, 1), ylim=(0, 1.02))
    grid = [["Threshold", "Precision", "Recall", "F1", "False alarms an hour"]]
    for threshold, score in list(result.curve.items())[4::5]:
        grid.append([f"{threshold:.1f}", *(f"{value:.3f}" for value in score[:3]), f"{score[3]:,.1f}"])
    title, *lines = result.summarise()
    page = _render(
        "plot.html", result=result, title=title, lines=lines, grid=grid, plot=_encode_plot(curve_axes)
    )
    write_output(path, "report", page, overwrite)


def plot_comparison(table: Table[CellResult]) -> bytes:
    """Plot each method's accuracy and its interval against the training clips a word, as a PNG."""
    (axes,) = _make_axes(1)
    points = defaultdict(list)
    for (size, recipe, classifier), (cell,) in table.rows.items():
        points[f"{recipe}, {classifier}"].append((size or 0, *cell[:3]))
    for index, (label, rows) in enumerate(points.items()):
        sizes, accuracy, low, high = np.transpose(sorted(rows)) * [[1], [100], [100], [100]]
        offset = 0.012 * (index - (len(points) - 1) / 2) * max(np.ptp(sizes), 1)  # separates the error bars
        style = _MARKERS[index % len(_MARKERS)] + "-"
        axes.errorbar(
            sizes + offset,
            accuracy,
            [accuracy - low, high - accuracy],
            fmt=style,
            elinewidth=0.8,
            label=label.replace("$", r"\$"),
        )
    axes.set(xticks=sizes[sizes > 0], xlabel="Training clips a word" if sizes.any() else "")
    axes.set(ylabel="Word accuracy, %", ylim=(0, 101))
    return _encode_plot(axes)


def _make_axes(count: int) -> list["Axes"]:
    from matplotlib.figure import Figure  # slow to import

    panels = Figure(figsize=(4 + 3 * count, 4), layout="constrained").subplots(1, count, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    return list(panels)


def _encode_plot(axes: Any) -> bytes:
    for panel in axes.figure.axes:
        panel.legend(frameon=False)
    axes.figure.savefig(encoded := io.BytesIO(), format="png", dpi=150)
    return encoded.getvalue()


def _encode_image(image: Image.Image, image_format: str) -> bytes:
    image.save(encoded := io.BytesIO(), image_format, quality=88, subsampling=0)
    return encoded.getvalue()


def _render(template: str, **content: Any) -> bytes:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("lipspline.experiments")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(template).render(**content).encode(errors="replace")


def compute_word_curves(features: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and standard deviation `(C, CURVE_POINT_COUNT, F)` of each word's resampled clips."""
    shape = len(features.words), CURVE_POINT_COUNT, len(features.feature_names)
    sums = torch.zeros(3, *shape, dtype=torch.float64)
    for indices, sequences in iter_batches(features, torch.device("cpu")):
        times = torch.lerp(*get_time_span(sequences), torch.linspace(0, 1, CURVE_POINT_COUNT))
        curves = interpolate_features(sequences, times).double()
        is_usable = (sequences.weights > 0).any(1)[:, None, None].expand_as(curves)
        sums.index_add_(1, features.labels[indices], torch.stack([is_usable, curves, curves.square()]))
    mean, mean_square = sums[1:] / sums[0].clamp_min(1)
    return mean.numpy(), (mean_square - mean.square()).clamp_min(0).sqrt().numpy()


def _make_curve_polygons(features: FeatureSet) -> list[list[list[list[int]]]]:
    """Return the SVG y coordinates `(C, F, 3, points)` of the mean minus, and plus, one deviation."""
    mean, deviation = compute_word_curves(features)
    lines = np.stack([mean - deviation, mean, mean + deviation])
    heights = (lines - lines.min((0, 1, 2))) / np.maximum(np.ptp(lines, (0, 1, 2)), 1e-12)
    return (195 - 190 * heights).round().astype(int).transpose(1, 3, 0, 2).tolist()


def _draw_clip(features: FeatureSet, index: int) -> bytes | None:
    """Draw some frames with their contours, as a JPEG; None if the clip is missing or has changed."""
    entry, contours = (
        features.entries[index],
        torch.from_numpy(features.read("contours", slice(index, index + 1))),
    )
    frame_indices = select_spaced_frames(len(contours), SHOWN_FRAME_COUNT)
    try:
        if compute_clip_digest(entry) != features.digests[index]:
            return None
        frames = (
            frame for chunk in read_chunks(entry.path, entry.start, entry.end) for frame in chunk.frames
        )
        selected = [frame.clone() for frame_index, frame in enumerate(frames) if frame_index in frame_indices]
    except InputError:
        return None
    if len(selected) < len(frame_indices):
        return None
    return _encode_image(
        make_contact_sheet([(torch.stack(selected), contours[frame_indices])], SHOWN_FRAME_COUNT), "jpeg"
    )
