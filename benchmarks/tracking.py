"""Contour error on labelled faces that nothing was fitted on, and the mouth's opening in running speech.

    LIPSPLINE_DATA=... python benchmarks/tracking.py --mediapipe .venv-mediapipe/bin/python

An image in which no mouth is found counts with an error of 100%, and such a frame as a closed mouth.
The opening is compared with MediaPipe's, so it is model-labelled; without `--mediapipe` it is left out.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

from lipspline import Extractor, InputError
from lipspline.conventions import RING_POINT_COUNT
from lipspline.data.video import read_clip
from lipspline.vision.contours import compute_contour_error

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from training_faces import compute_opening, list_held_out_people

DATA = Path(os.environ["LIPSPLINE_DATA"])
CASTS = [(1, 0.8, 0.5), (0.6, 0.85, 1), (0.7, 1, 0.7), (1, 0.65, 0.9)]  # tungsten, shade, neon, magenta
# Indices among MediaPipe's lip points of its landmarks 13 and 14, and 61 and 291
INNER_MIDDLES, CORNERS = [1, 2], [7, 25]
CLOSED, OPEN, WELL_OPEN, WIDE_OPEN = 0.02, 0.05, 0.1, 0.2  # gaps between the lips, in mouth widths


def load_labelled_images(directory, max_count, names=None):
    """Images `(3, H, W)` uint8, and their labelled outer and inner rings."""
    labels = json.loads((DATA / directory / "lips.json").read_text())
    names = sorted(names or labels)[:max_count]
    outer, inner = (torch.tensor([labels[name][ring] for name in names]) for ring in ("outer", "inner"))
    return [read_clip(DATA / directory / name).frames[0] for name in names], outer, inner


def track_images(extractor, images):
    contours = torch.full((len(images), 28, 2), torch.nan)
    for index, result in extractor.stream([image[None] for image in images]):
        if not isinstance(result, InputError):
            contours[index] = result.contours[0]
    return contours[:, :14], contours[:, 14:]


def compute_errors(fitted, labelled, outer=None):
    return 100 * compute_contour_error(fitted, labelled, outer).nan_to_num(1).clamp_max(1)


def rasterise_ring(ring, size, scale=4):
    mask = Image.new("L", (size[1] * scale, size[0] * scale))
    ImageDraw.Draw(mask).polygon(
        [tuple(point) for point in ((ring.nan_to_num() + 0.5) * scale).tolist()], 255
    )
    return mask


def compute_iou(fitted, labelled, size):
    one, other = (np.asarray(rasterise_ring(ring, size)) > 0 for ring in (fitted, labelled))
    return (one & other).sum() / (one | other).sum()


def add_colour_cast(image, outer, index):
    return (image * torch.tensor(CASTS[index % len(CASTS)])[:, None, None]).byte()


def dim_light(image, outer, index):
    return (0.25 * image + 2 * torch.randn(image.shape)).round().clamp(0, 255).byte()


def add_moustache(image, outer, index):
    """Painted by other code than the moustaches that the tracker was trained with."""
    width = (outer[6] - outer[0]).norm()
    edge = outer[:7] + width * torch.tensor([[-0.12, 0.05]] + [[0, 0]] * 5 + [[0.12, 0.05]])
    top = outer[1:6].flip(0) - torch.tensor([0, 0.2 * width])
    mask = (
        rasterise_ring(torch.cat([edge, top]), image.shape[1:]).filter(ImageFilter.GaussianBlur(3)).reduce(4)
    )
    hair = torch.tensor([45.0, 32, 25])[:, None, None] * (1 + 0.35 * torch.randn(image.shape[1:]))
    return torch.lerp(image.float(), hair, 0.9 * torch.tensor(np.asarray(mask)) / 255).clamp(0, 255).byte()


def convert_to_grey(image, outer, index):
    return image.float().mean(0, keepdim=True).byte()


def add_grey_moustache(image, outer, index):
    return convert_to_grey(add_moustache(image, outer, index), outer, index)


def measure_cheek_brightness(image, outer):
    width = (outer[6] - outer[0]).norm()
    cheeks = (outer[[0, 6]] + width * torch.tensor([[-0.2, -0.5], [0.2, -0.5]])).long().tolist()
    return sum(float(image[:, y - 4 : y + 5, x - 4 : x + 5].float().mean()) for x, y in cheeks)


def print_row(name, value, target=""):
    print(f"| {name} | {value} | {target} |", flush=True)


def print_opening_rows(extractor, python):
    """Our gap between the middles of the lips against MediaPipe's, on every frame of `news`."""
    from peers.features import run_mediapipe

    paths = sorted((DATA / "news").glob("*.mp4"))
    points = np.concatenate(run_mediapipe(python, paths)["points"])
    gap, width = (
        np.linalg.norm(points[:, one] - points[:, other], axis=1) for one, other in (INNER_MIDDLES, CORNERS)
    )
    measured = extractor.measure(paths)
    inner = torch.cat([lips.contours[:, RING_POINT_COUNT:] for lips in measured])
    actual, expected = compute_opening(inner).norm(dim=1).numpy() / width, gap / width
    for threshold, target in ((OPEN, "2%"), (WELL_OPEN, ""), (WIDE_OPEN, "")):
        missed = (actual < expected / 2)[expected > threshold]
        print_row(
            f"news, {len(missed)} frames open by over {threshold:g}: under half found",
            f"{missed.mean():.1%}",
            target,
        )
    false_open = (actual > WELL_OPEN)[expected < CLOSED]
    print_row(
        f"{len(false_open)} closed frames: found open by over {WELL_OPEN:g}", f"{false_open.mean():.1%}"
    )
    dropped = torch.cat([lips.weights == 0 for lips in measured])
    print_row(f"of all {len(dropped)} frames, dropped for low confidence", int(dropped.sum()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--london", action="store_true", help="only the held-out people of the training set")
    parser.add_argument("--mediapipe", metavar="PYTHON", help="an interpreter with mediapipe 0.10.21 and av")
    parser.add_argument("--quick", action="store_true", help="a smoke test: four images of each set")
    options = parser.parse_args()
    max_count = 4 if options.quick else None
    torch.manual_seed(0)
    extractor = Extractor()
    print("| Measure | Measured | Target |\n|---|---|---|")
    images, outer, inner = load_labelled_images("lips-london", max_count, list_held_out_people(DATA))
    clean = compute_errors(track_images(extractor, images)[0], outer)
    print_row(f"lips-london, {len(images)} held-out people, outer", f"{clean.mean():.2f}%", "1.7%")
    darkest = torch.tensor(list(map(measure_cheek_brightness, images, outer))).argsort()[: len(images) // 4]
    print_row("darkest quarter, over the mean", f"{clean[darkest].mean() / clean.mean():.2f}×", "1.25×")
    for name, change in (
        ("colour casts", add_colour_cast),
        ("dim light", dim_light),
        ("moustaches", add_moustache),
        ("grey", convert_to_grey),
        ("moustaches in grey", add_grey_moustache),
    ):
        changed = list(map(change, images, outer, range(len(images))))
        print_row(
            name,
            f"{compute_errors(track_images(extractor, changed)[0], outer).mean():.2f}%",
            "2.5%" * ("grey" not in name),
        )
    for recipe, target in (("wang2008", "2.5%"), ("luettin1996", "")):
        print_row(
            f"recipe {recipe}",
            f"{compute_errors(track_images(Extractor(recipe), images)[0], outer).mean():.2f}%",
            target,
        )

    if options.london:
        return
    images, outer, inner = load_labelled_images("lips-lfpw", max_count)
    fitted_outer, fitted_inner = track_images(extractor, images)
    outer_errors = compute_errors(fitted_outer, outer)
    print_row(f"lips-lfpw, {len(images)} photos, outer", f"{outer_errors.mean():.2f}%", "2.56%")
    print_row("median", f"{outer_errors.median():.2f}%")
    print_row("inner", f"{compute_errors(fitted_inner, inner, outer).mean():.2f}%", "3.0%")
    sizes = [image.shape[1:] for image in images]
    print_row(
        "outer region IoU", f"{np.mean(list(map(compute_iou, fitted_outer, outer, sizes))):.3f}", "0.80"
    )
    print_row("photos above 8%", f"{(outer_errors > 8).float().mean():.1%}", "3%")
    print_row("photos with no mouth found", int(fitted_outer[:, 0, 0].isnan().sum()))
    if options.mediapipe:
        print_opening_rows(extractor, options.mediapipe)


if __name__ == "__main__":
    main()
