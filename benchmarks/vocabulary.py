"""Time and memory of vocabularies that change, and of large ones.

    LIPSPLINE_DATA=... python benchmarks/vocabulary.py [growth] [long] [large] [--quick]

`large` trains on synthetic features of LRW's size. It needs 16 GB of disk, in TMPDIR.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from corpora import get_corpus_directory, load_corpus_features, parse_take_numbers
from reporting import print_table

from lipspline import Extractor, LipReader, bspline_basis
from lipspline.data.corpus import Entry, list_corpus
from lipspline.data.features import FeatureSetBuilder
from lipspline.data.video import read_clip, write_video
from lipspline.words.sequences import FeatureSequence

FRAME_COUNT = 29


def compute_accuracy(reader, features):
    predictions = reader.predict(features, refuse=False)
    return np.mean([p.word == entry.word for p, entry in zip(predictions, features.entries, strict=True)])


def measure_growth():
    features = load_corpus_features("names")
    for take_count in (5, 25):
        train_mask, new_mask = (
            parse_take_numbers(features) <= take_count,
            features.labels >= len(features.words) - 2,
        )
        reader = LipReader().fit(features.select(train_mask & ~new_mask))
        start = time.perf_counter()
        reader.add(features.select(train_mask & new_mask))
        yield f"Two words added to eight, {take_count} clips each", f"{time.perf_counter() - start:.2f} s"
        for name, model in (
            ("after add", reader),
            ("after train", LipReader().fit(features.select(train_mask))),
        ):
            yield f"  accuracy {name}", f"{compute_accuracy(model, features.select(~train_mask)):.1%}"


def run_train(*arguments):
    """The command's peak memory and CPU time."""
    command = [sys.executable, "-m", "lipspline", "train", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return f"{usage.ru_maxrss / 2**20:.1f} GB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"


def measure_long_clip():
    entries = list_corpus(get_corpus_directory("names"))
    frames = read_clip(entries[0].path).frames
    rows = ["path,word", *(f"{entry.path},{entry.word}" for entry in entries)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_video(directory / "long.mp4", [frames, *[frames[-1:].expand(30, -1, -1, -1)] * 119], 30)
        for title, extra_rows in (
            ("340 short clips", []),
            ("and one of 120 s", [f"long.mp4,{entries[0].word}"]),
        ):
            (directory / "clips.csv").write_text("\n".join(rows + extra_rows))
            yield f"train on {title}", run_train(directory / "clips.csv", "-o", directory / "model")


def make_synthetic_corpus(word_count, take_count, seed):
    """Each clip is its word's smooth curve, plus a smooth deviation three times as large."""
    extractor = Extractor()
    names = extractor.module.feature_names
    shapes = torch.randn(word_count, 10, len(names), generator=torch.Generator().manual_seed(0))
    basis, times = bspline_basis(torch.linspace(0, 1, FRAME_COUNT), 4, 6), torch.arange(FRAME_COUNT) / 25
    builder, generator = FeatureSetBuilder(names, extractor.settings), torch.Generator().manual_seed(seed)
    for word_index, shape in enumerate(shapes):
        curves = 50 + basis @ (shape + 3 * torch.randn(take_count, *shape.shape, generator=generator))
        for take_index, curve in enumerate(curves):
            entry = Entry(Path(f"{word_index}-{take_index}.mp4"), f"word{word_index}")
            sequence = FeatureSequence(curve, times, torch.ones_like(times))
            builder.add_segment(builder.add_recording(sequence, None, entry.name), entry, entry.name)
    return builder.build()


def measure_large_corpus(word_count=500, take_count=1000):
    with tempfile.TemporaryDirectory() as name:
        features_path, model_path = Path(name) / "features", Path(name) / "model"
        make_synthetic_corpus(word_count, take_count, seed=1).save(features_path)
        title = f"train on {word_count * take_count:,} synthetic clips of {word_count} words"
        yield title, run_train(features_path, "-o", model_path)
        accuracy = compute_accuracy(LipReader.load(model_path), make_synthetic_corpus(word_count, 1, seed=2))
        yield "  accuracy on new synthetic clips", f"{accuracy:.1%}"


if __name__ == "__main__":
    cases = {"growth": measure_growth, "long": measure_long_clip, "large": measure_large_corpus}
    cases["--quick"] = lambda: measure_large_corpus(3, 3)
    for case in sys.argv[1:] or list(cases)[:-1]:
        print_table(case, ("Case", "Measured"), cases[case]())
