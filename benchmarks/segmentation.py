"""Throughput of FCMS, the region fit and the papers' features on rendered 110×90 crops, beside scikit-fuzzy.

    python benchmarks/segmentation.py [--compile] [--quick]

scikit-fuzzy runs 10 iterations of plain c-means over all pixels of the same two colour ratios. Ours read 512
samples, and only the last memberships are computed for all pixels; that is much of the difference.
A kernel's roofline is the time to move its inputs and outputs once, at the rate of a copy in the same run.
"""

import argparse
from functools import partial

import torch
from reporting import DEVICE, ON_GPU, measure_definition, print_timings, rate_row
from torch import Tensor, nn

from lipspline.conventions import RING_POINT_COUNT
from lipspline.data.render import render_corpus
from lipspline.experiments.timing import Timing, time_function
from lipspline.kernels import can_use_kernels
from lipspline.vision.contours import compute_contour_error
from lipspline.vision.crops import Crops
from lipspline.vision.fcms import FCMS, compute_log_colour_ratios
from lipspline.vision.measure.interface import TracedFrames
from lipspline.vision.measure.luettin import LuettinFeatures
from lipspline.vision.measure.wang import WangFeatures
from lipspline.vision.region_fit import ActiveShapeModel
from lipspline.vision.timeline import Timeline

COPIES = 16 if ON_GPU else 1  # of 960 frames
PEER_FRAMES = 8


def run_scikit_fuzzy(images: Tensor) -> None:
    from skfuzzy import cmeans

    for colours in torch.stack(compute_log_colour_ratios(images), 1).flatten(2).numpy():
        cmeans(colours, c=2, m=2, error=0, maxiter=10, seed=0)


def time_paths(
    rows: list, name: str, module: nn.Module, inputs: Tensor, moved_bytes: int, compiled: bool, target: str
) -> Timing:
    """Rows for the eager definition, the compiled one and the kernel. Returns the time that users get."""
    frames, run = len(inputs), partial(module, inputs)
    timings = {"eager": measure_definition(run)}
    if compiled:
        timings["compiled"] = time_function(partial(torch.compile(module, fullgraph=True), inputs), DEVICE)
    for path, timing in timings.items():
        rows.append(rate_row(f"{name}, {path}", frames, timing))
    if not can_use_kernels(inputs):
        return timings["eager"]
    kernel = time_function(run, DEVICE)
    roofline = time_function(inputs.clone, DEVICE).median * moved_bytes / (2 * inputs.nbytes)
    ratios = [f"{timing.median / kernel.median:.1f}× {path}" for path, timing in timings.items()]
    result = ", ".join([*ratios, f"{roofline / kernel.median:.0%} of roofline"])
    rows.append(rate_row(f"{name}, kernel", frames, kernel, result, target))
    return kernel


def time_features(rows: list, video: Tensor, contours: Tensor) -> None:
    """The papers' features from contours that are a pixel off, as a tracker's would be."""
    start = contours + torch.randn_like(contours[:, :1, :1])
    weights = torch.ones_like(start[..., 0, 0])
    modules = {
        "Wang's features of given contours": WangFeatures(),
        "Wang's features, with FCMS and the fit": WangFeatures(refine=True),
        "Luettin's features, simplex": LuettinFeatures(search="simplex"),
        "Luettin's features, gradient": LuettinFeatures(search="gradient"),
    }

    def compute_features(module):
        crops = Crops.whole(video.flatten(0, 1))
        return module(
            TracedFrames(crops, *start.split(RING_POINT_COUNT, 2), weights, Timeline.regular(weights))
        )

    for name, module in modules.items():
        run = partial(compute_features, module.to(DEVICE))
        error = compute_contour_error(run()[1], contours[:, :, :RING_POINT_COUNT]).mean()
        timing = time_function(run, DEVICE, repeats=3)
        rows.append(rate_row(name, video.shape[:2].numel(), timing, f"outer error {error:.2%}"))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile", action="store_true", help="time torch.compile on the CPU too (minutes)")
    parser.add_argument("--quick", action="store_true", help="a smoke test: a tiny input, and no peer")
    options = parser.parse_args()
    compiled = options.compile or (ON_GPU and not options.quick)
    torch.manual_seed(0)
    speaker_count, word_count, frame_count = (1, 1, PEER_FRAMES) if options.quick else (8, 4, 30)
    corpus = render_corpus(speaker_count, word_count, 1, frame_count, device=DEVICE)
    video, contours = torch.cat([corpus.video / 255] * COPIES), torch.cat([corpus.contours] * COPIES)
    images = video.flatten(0, 1)
    rows: list[list[str]] = []

    fcms, fit = FCMS().to(DEVICE), ActiveShapeModel().to(DEVICE)
    maps = fcms(images).membership
    target = "H100: 2,000,000, 20× eager, 3× compiled"
    timing = time_paths(rows, "Colour + FCMS", fcms, images, images.nbytes + maps.nbytes, compiled, target)
    if not options.quick:
        peer = time_function(partial(run_scikit_fuzzy, images[:PEER_FRAMES].cpu()))
        ratio = (peer.median / PEER_FRAMES) / (timing.median / len(images))
        rows.append(
            rate_row("scikit-fuzzy (CPU)", PEER_FRAMES, peer, f"ours is {ratio:,.0f}×", "2 cores: 50×")
        )
    time_paths(rows, "Region fit", fit, maps, maps.nbytes, compiled, "")
    time_features(rows, video, contours)
    print_timings(rows)


if __name__ == "__main__":
    main()
