"""Forward plus backward of `VisualFrontend`, beside a Conv3D + ResNet-18, on 88×88 grey crops in bfloat16.

    python benchmarks/frontend.py [--clips N] [--frames N] [--compile] [--quick]

Memory is the peak allocation of one step, with the parameters and the input added. On the CPU it
comes from the profiler's record of allocations.
"""

import argparse
import sys
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch
from reporting import DEVICE, ON_GPU, print_timings, rate_row
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from lipspline import VisualFrontend
from lipspline.data.render import render_corpus
from lipspline.experiments.timing import Timing, time_function

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from resnet_frontend import ResNetFrontend

TARGET = "at least 5×, at most 50%"


def measure_peak_cpu_bytes(work: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def time_step(frontend: nn.Module, video: Tensor, compiled: bool) -> Timing:
    """Median seconds, spread and peak bytes of one training step."""
    frontend.to(DEVICE)
    forward = torch.compile(frontend, fullgraph=True) if compiled else frontend

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            output = forward(video)
        output.float().square().mean().backward()
        frontend.zero_grad()
        video.grad = None

    timing = time_function(step, DEVICE)
    resident_bytes = sum(tensor.nbytes for tensor in (video, *frontend.parameters()))
    return timing._replace(peak_bytes=timing.peak_bytes or measure_peak_cpu_bytes(step) + resident_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=int, default=32 if ON_GPU else 4)
    parser.add_argument("--frames", type=int, default=150 if ON_GPU else 50)
    parser.add_argument("--compile", action="store_true", help="compile every front end (minutes)")
    parser.add_argument("--quick", action="store_true", help="use a tiny input, as a smoke test")
    options = parser.parse_args()
    if options.quick:
        options.clips, options.frames = 1, 2
    colour = render_corpus(options.clips, 1, 1, options.frames, (88, 88), device=DEVICE).video
    video = (colour.float().mean(2, keepdim=True) / 255 - 0.421) / 0.165
    del colour

    def make_builder(train_tracker: bool) -> Callable[[], nn.Module]:
        return lambda: VisualFrontend.preset("auto_avsr", train_tracker=train_tracker)

    cases = {  # how to build it, and whether the pixels get gradients
        "Conv3D + ResNet-18": (ResNetFrontend, False),
        "VisualFrontend, frozen tracker (the default)": (make_builder(False), False),
        "VisualFrontend, trained tracker": (make_builder(True), False),
        "VisualFrontend, trained tracker, gradients to the pixels": (make_builder(True), True),
    }
    rows = []
    peer = None
    for name, (build, to_pixels) in cases.items():
        timing = time_step(build(), video.requires_grad_(to_pixels), options.compile)
        comparison = (
            (f"{peer.median / timing.median:.1f}×, {timing.peak_bytes / peer.peak_bytes:.0%}", TARGET)
            if peer
            else ()
        )
        rows.append(rate_row(name, options.clips * options.frames, timing, *comparison))
        peer = peer or timing
    print_timings(rows)


if __name__ == "__main__":
    main()
