"""Tracking in hard scenes, and the words that are read in them.

    LIPSPLINE_DATA=... python benchmarks/following.py [--quick]

Scenes are composed from the ten faces of grid-sentences. A frame counts as found if it has weight and its
contours lie within 15% of the mouth's width of those in the undisturbed clip. For words, a default model is
trained on the first ten takes of grid-faces, and reads the next four after each change.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scenes
import torch
from corpora import get_corpus_directory
from PIL import Image
from reporting import print_table

from lipspline import Extractor, InputError, LipReader
from lipspline.data.video import read_clip
from lipspline.parallel.forks import keep_freed_memory

TRAINING_TAKE_COUNT, TEST_TAKE_COUNT = 10, 4
SENSOR_NOISE = 2  # Grey levels.


def add_listener(frames, listener, is_left):
    """Put `listener`, repeated forward and backward with noise, beside `frames`."""
    listener = torch.cat([listener, listener.flip(0)] * len(frames))[: len(frames)]
    listener = (listener + SENSOR_NOISE * torch.randn(listener.shape)).clamp(0, 255).byte()
    shift = torch.tensor([is_left * frames.shape[3], 0.0]).expand(len(frames), 2)
    pair = [listener, frames] if is_left else [frames, listener]
    return scenes.Scene(torch.cat(pair, -1), torch.ones(len(frames)), shift)


def measure_found_fraction(extractor, frames, expected):
    ((_, lips),) = extractor.stream([frames])
    return 0.0 if isinstance(lips, InputError) else scenes.compute_found_fraction(lips, expected)


def iter_scene_rows(extractor, faces):
    def nod(index, amplitude, hertz, listener=None):
        still = faces[listener or index - 3][0][:1].expand_as(faces[index][0])
        return add_listener(faces[index][0], scenes.shake(still, amplitude, hertz).frames, index % 2)

    def apply(function, *arguments):
        return lambda index: function(faces[index][0], *arguments)

    cases = {
        "A listener nods by ±14 px at 1.5 Hz": (partial(nod, amplitude=(0, 14), hertz=1.5, listener=-1), 0.9),
        "A listener sways by ±20 px at 2.2 Hz": (partial(nod, amplitude=(18, 9), hertz=2.2), 0.9),
        "Cuts to a shot at 0.6, every 1.5 s": (apply(scenes.cut_between_shots, 0.6, (110, 30), 1.5), 0.95),
        "Cuts to a shot at 0.4, every 0.5 s": (apply(scenes.cut_between_shots, 0.4, (200, 9), 0.5), 0.95),
        "Blur of ±30 px up and down at 3 Hz": (apply(scenes.shake, (0, 30), 3, 0.5), 0.97),
        "Blur of ±24 px, diagonal, at 4 Hz": (apply(scenes.shake, (12, 21), 4, 0.6), 0.97),
    }
    for name, (compose, target) in cases.items():
        fractions = []
        for index, (_, contours) in enumerate(faces):
            scene = compose(index)
            fractions.append(measure_found_fraction(extractor, scene.frames, scene.map_points(contours)))
        yield name, f"{np.mean(fractions):.1%}", f"{min(fractions):.1%}", f"{target:.0%}"

    turns = []
    for index, (frames, contours) in enumerate(faces):
        other_frames, other_contours = faces[index - 3]
        speech = torch.arange(len(frames) // 5, 2 * len(frames) // 3)  # Without the sentence's pauses.
        first, second = (
            torch.cat([speech, speech[-1].expand_as(speech)]),
            torch.cat([speech[0].expand_as(speech), speech]),
        )
        expected = torch.cat([contours[speech], other_contours[speech] + torch.tensor([frames.shape[3], 0])])
        turns.append(
            measure_found_fraction(extractor, torch.cat([frames[first], other_frames[second]], -1), expected)
        )
    yield "Two speakers take turns", f"{np.mean(turns):.1%}", f"{min(turns):.1%}", "90%"


def count_tight_crops(extractor, faces):
    """Return how many 12-frame clips of tight grey crops are usable, and their total."""
    with TemporaryDirectory() as root:
        for index, (frames, contours) in enumerate(faces):
            for margin in (0, 2, 4):
                for number, crop in enumerate(
                    scenes.cut_tight_crops(frames[:72], contours[:72], margin, jitter=1)
                ):
                    directory = Path(root, f"{index}-{margin}-{number // 12}")
                    directory.mkdir(exist_ok=True)
                    Image.fromarray(crop[0].numpy()).save(directory / f"{number}.png")
        outcomes = dict(extractor.stream(list(Path(root).iterdir()))).values()
    return sum(not isinstance(outcome, InputError) for outcome in outcomes), len(outcomes)


def iter_word_rows(faces, word_count, training_count, test_count):
    takes = [
        sorted(directory.iterdir())
        for directory in sorted(get_corpus_directory("grid-faces/s1").iterdir())[:word_count]
    ]
    training = [path for paths in takes for path in paths[:training_count]]
    tests = [path for paths in takes for path in paths[training_count:][:test_count]]
    reader = LipReader().fit(training, [path.parent.name for path in training])
    clips = [read_clip(path).frames for path in tests]
    listeners = [frames[:10] for frames, _ in faces[1:]]  # The silence before a sentence; some draw breath.
    changes = {
        "As recorded": lambda frames, _: frames,
        "Shaken sideways by ±30 px at 2 Hz": lambda frames, _: scenes.shake(frames, (30, 0), 2).frames,
        "Blur of ±30 px up and down at 3 Hz": lambda frames, _: scenes.shake(frames, (0, 30), 3, 0.5).frames,
        "A black frame added at each end": lambda frames, _: torch.cat(
            [0 * frames[:1], frames, 0 * frames[:1]]
        ),
        "Fading in from black": lambda frames, _: (
            frames * torch.linspace(0, 1, len(frames))[:, None, None, None]
        ).byte(),
        "Beside a silent face": lambda frames, n: (
            add_listener(frames, listeners[n % len(listeners)], n % 2).frames
        ),
    }
    for name, change in changes.items():
        predictions = reader.predict(
            [change(frames, index) for index, frames in enumerate(clips)], refuse=False
        )
        correct_count = sum(
            prediction.word == path.parent.name for prediction, path in zip(predictions, tests, strict=True)
        )
        yield name, f"{correct_count} of {len(tests)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few frames, to check that it runs")
    is_quick = parser.parse_args().quick
    torch.manual_seed(0)
    keep_freed_memory()  # As the command line does.
    extractor = Extractor()
    paths = sorted(get_corpus_directory("grid-sentences").glob("*.mpg"))[: 3 if is_quick else None]
    clips = [read_clip(path, end=0.15 if is_quick else None).frames for path in paths]
    faces = [(frames, lips.contours) for frames, lips in zip(clips, extractor.measure(clips), strict=True)]
    print_table(
        "Frames on the speaker's lips",
        ("Scene", "Mean", "Worst face", "Target"),
        iter_scene_rows(extractor, faces),
    )
    print(
        "\nTight grey crops: {} of {} clips are usable (target 98%)".format(
            *count_tight_crops(extractor, faces)
        )
    )
    sizes = (2, 2, 1) if is_quick else (10, TRAINING_TAKE_COUNT, TEST_TAKE_COUNT)
    print_table("Words of grid-faces", ("Clips", "Read right"), iter_word_rows(faces, *sizes))


if __name__ == "__main__":
    main()
