"""Every public module and stream, cold and warm, on a small input and a large one.

    python benchmarks/modules.py [TEXT...] [--quick]

With TEXT, only the rows whose names hold it are run. Each has a fresh process; `cold_and_warm.py` says what
cold and warm mean. The video is rendered, and the features are random: only the times mean anything.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from commands import COLD_AND_WARM, duration, run
from reporting import DEVICE, machine, print_table

from lipspline.data.render import render_corpus

CLIPS, FRAMES = 64, 30
SMALL_WORD_COUNT, LARGE_WORD_COUNT = 2, 500  # words, of 5 clips each
CLASSIFIERS = {  # and their features a frame
    "WarpedSplineClassifier": 131,
    "SplineClassifier": 7,
    "MultiSplineClassifier": 7,
    "HMMClassifier": 7,
    "RDAClassifier": 7,
}
VIDEO_MODULES = {  # how each is made, and its input
    "LipTracker": ("LipTracker()", "video"),
    "LipFeatures": ("LipFeatures()", "video"),
    "LipFeatures, wang2008": ("LipFeatures('wang2008')", "video"),
    "LipFeatures, luettin1996": ("LipFeatures('luettin1996')", "video"),
    "VisualFrontend": ("VisualFrontend()", "video"),
    "VisualFrontend, causal": ("VisualFrontend(causal=True)", "video"),
    "FCMS": ("FCMS()", "video / 255"),
    "ActiveShapeModel": ("ActiveShapeModel()", "video[:, :, 0] / 255"),
    "SplinePooling": ("SplinePooling()", "torch.randn(*video.shape[:2], 512, device=video.device)"),
    "SplineResampling": ("SplineResampling()", "torch.randn(*video.shape[:2], 512, device=video.device)"),
}

Case = tuple[str, str]  # setup and statement


def make_video_case(module: str, inputs: str, file: Path, index: str) -> Case:
    setup = f"""
torch.set_grad_enabled(False)
video = torch.load({str(file)!r}, "{DEVICE}", mmap=True)[{index}]
module, inputs = lipspline.{module}.to("{DEVICE}"), {inputs}
"""
    return setup, "module(inputs)"


def make_classifier_case(classifier: str, features: int, words: int) -> Case:
    setup = f"""
torch.set_grad_enabled(False)
clips = torch.randn({5 * words}, {FRAMES}, {features}, device="{DEVICE}").cumsum(1)
labels = torch.arange({words}).repeat(5)
"""
    return setup, f"lipspline.{classifier}().fit(clips, labels)(clips[:100])"


def make_sklearn_case(words: int) -> Case:
    setup = f"""
from lipspline.sklearn import LipClassifier
clips = list(torch.randn({5 * words}, {FRAMES}, 131).cumsum(1).numpy())
labels = 5 * list(range({words}))
"""
    return setup, "LipClassifier().fit(clips, labels).predict(clips[:100])"


def make_stream_case(file: Path, frames: int) -> Case:
    setup = f"""
torch.set_grad_enabled(False)
video = torch.load({str(file)!r}, "{DEVICE}", mmap=True)[:1]
module = lipspline.VisualFrontend(causal=True).to("{DEVICE}")
_, state = module.step(video)
"""
    return setup, f"module.step(video[:, :{frames}], state)"


def make_cases(file: Path) -> dict[str, tuple[Case, Case]]:
    """The small and the large case of each row."""
    return {
        **{
            f"{name}: a frame; {CLIPS} clips of {FRAMES}": (
                make_video_case(*expressions, file, ":1, :1"),
                make_video_case(*expressions, file, ":"),
            )
            for name, expressions in VIDEO_MODULES.items()
        },
        f"VisualFrontend.step: a frame; {FRAMES}": (
            make_stream_case(file, 1),
            make_stream_case(file, FRAMES),
        ),
        **{
            f"{name}, fit and score: {SMALL_WORD_COUNT} words; {LARGE_WORD_COUNT}": (
                make_classifier_case(name, width, SMALL_WORD_COUNT),
                make_classifier_case(name, width, LARGE_WORD_COUNT),
            )
            for name, width in CLASSIFIERS.items()
        },
        f"LipClassifier, fit and predict: {SMALL_WORD_COUNT} words; {LARGE_WORD_COUNT}": (
            make_sklearn_case(SMALL_WORD_COUNT),
            make_sklearn_case(LARGE_WORD_COUNT),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="parts of the names of the rows to run")
    parser.add_argument("--quick", action="store_true", help="a smoke test: by default, one cheap row")
    options = parser.parse_args()
    texts, rows = options.texts or ["SplinePooling" if options.quick else ""], []
    with TemporaryDirectory() as directory:
        file = Path(directory, "video.pt")
        torch.save(render_corpus(4, 2, 1, FRAMES).video.repeat(CLIPS // 8, 1, 1, 1, 1), file)
        for name, pair in make_cases(file).items():
            if any(text in name for text in texts):
                print(name, file=sys.stderr)
                times = [json.loads(run(COLD_AND_WARM, *case).output) for case in pair]
                rows.append(
                    [name, *(duration(result[kind]) for result in times for kind in ("cold", "warm"))]
                )
    print_table(machine(), ("Work", "Small, cold", "Small, warm", "Large, cold", "Large, warm"), rows)


if __name__ == "__main__":
    main()
