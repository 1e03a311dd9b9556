"""A plot of a shape model's modes, as in Luettin's Figures 2 and 3."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from lipspline.conventions import RING_POINT_COUNT
from lipspline.data.storage.outputs import check_output, open_output
from lipspline.errors import InputError
from lipspline.vision.shapes import ShapeModels

_STYLES = (("#1f5fa8", 1.4, "minus"), ("#9aa3ad", 0.8, "mean"), ("#d9622b", 1.4, "plus"))
_COLUMN_COUNT = 5
_MIN_DISPLACEMENT = 0.03  # mouth widths; a mode that moves the lips less is exaggerated


def plot_modes(path: str | Path, shape_models: ShapeModels, overwrite: bool = False) -> None:
    """Draw the modes of the single and the double contour model to a .png, .svg or .pdf."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError("the plot's name must end in .png, .svg or .pdf", path)
    check_output(path, "plot", overwrite=overwrite)
    models = {
        "Single contour": shape_models.single_points.make_mode_shapes(1).cpu(),
        "Double contour": shape_models.double_points.make_mode_shapes(1).cpu(),
    }
    row_counts = [-(-len(shapes) // _COLUMN_COUNT) for shapes in models.values()]
    heights = [1.35 * count + 0.4 for count in row_counts]
    figure = Figure(figsize=(2 * _COLUMN_COUNT, sum(heights) + 0.3), layout="constrained")
    panels = figure.subfigures(len(models), height_ratios=heights, squeeze=False).flat
    for panel, row_count, (name, shapes) in zip(panels, row_counts, models.items(), strict=True):
        panel.suptitle(name, fontweight="bold")
        cells = panel.subplots(row_count, _COLUMN_COUNT, sharex=True, sharey=True, squeeze=False).ravel()
        for axes in cells:
            axes.set_axis_off()
        for number, (axes, mode) in enumerate(zip(cells, shapes, strict=False), 1):
            mean, change = mode[1], mode - mode[1]
            deviations = max(2, round(_MIN_DISPLACEMENT / float(change.abs().max().clamp_min(1e-4))))
            axes.set_aspect("equal")
            axes.set_title(f"mode {number}, ±{deviations} s.d.", fontsize=10)
            for shape, (colour, width, label) in zip(mean + deviations * change, _STYLES, strict=True):
                for ring in shape.split(RING_POINT_COUNT):
                    x, y = torch.cat([ring, ring[:1]]).T.numpy()
                    axes.plot(x, -y, color=colour, linewidth=width, label=label)
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    with open_output(path, "plot", overwrite) as temporary:
        figure.savefig(temporary, dpi=120)
