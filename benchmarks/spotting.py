"""`transcribe` on uncut recordings: random vocabularies, changed video, two peers, and the live stream.

    LIPSPLINE_DATA=... python benchmarks/spotting.py [names|clips|keywords|labels|changes|live|peers ...]

A hit is the right word with its midpoint within 0.1 s of its labelled span, once. Most words in a recording
are not in the vocabulary. Our model runs at its default threshold, with decision weights fitted without the
corpus; the peers run at their best threshold, which is chosen on the test recordings.
"""

import functools
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import decision_tasks as tasks
import numpy as np
import torch
from corpora import get_corpus_directory
from kornia.filters import gaussian_blur2d
from torch.nn import functional as F

from lipspline import Extractor, LipReader
from lipspline.data.corpora.entry import Entry
from lipspline.data.media.encoding import write_video
from lipspline.data.transcripts import Word
from lipspline.data.video import read_clip
from lipspline.experiments.detection import match_detections, score_detections
from lipspline.experiments.scoring import compute_calibration_error

FPS = 30  # of names-recordings
SPREAD_TAKES, CHANGED_TAKES = range(1, 17, 3)[:5], (5, 9, 15)  # indices into the 17 recordings


def spot_words(recognizer, test, threshold=None):
    """The probability of each detection, whether it is a hit, and the number of words to find."""
    transcripts = recognizer.make_decoder(threshold=threshold).decode(test.features)
    hits = [hit for pair in zip(transcripts, test.references, strict=True) for hit in match_detections(*pair)]
    reference_count = sum(row.word in recognizer.words for rows in test.references for row in rows)
    return [word.probability for words in transcripts for word in words], hits, reference_count


def measure_tasks(title, task_list, make_segments=lambda task: task.training.label(task.words)):
    """Yield a row for each kind of task, and one for all."""
    scores, probabilities, hits, seconds, frame_count = defaultdict(list), [], [], np.zeros(2), 0
    for task in task_list:
        segments, start = make_segments(task), time.process_time()
        recognizer = tasks.train_recognizer(segments, task.corpus)
        middle = time.process_time()
        task_probabilities, task_hits, reference_count = spot_words(recognizer, task.test)
        seconds += middle - start, time.process_time() - middle
        frame_count += int(task.test.features.lengths.sum())
        probabilities, hits = probabilities + task_probabilities, hits + task_hits
        scores[task.title].append(score_detections(task_hits, reference_count, 1).f1)
    all_scores = [score for values in scores.values() for score in values]
    error = compute_calibration_error(torch.tensor(probabilities), torch.tensor(hits))
    cost = f"training {seconds[0] / len(all_scores):.1f} s, search {frame_count / seconds[1]:,.0f} frames/s"
    yield title, f"F1 {np.mean(all_scores):.2f}, worst {min(all_scores):.2f} of {len(all_scores)}"
    yield from (
        (f"  {kind}", f"F1 {np.mean(values):.2f}, worst {min(values):.2f}") for kind, values in scores.items()
    )
    yield "  calibration error; CPU time", f"{error:.2f}; {cost}"


def names():
    yield from measure_tasks("5 to 10 names, 5 takes", tasks.iter_name_tasks("test", 12))
    yield from measure_tasks("One name, 5 takes", tasks.iter_name_tasks("test", 10, (1,)))


def clips():
    """Models of the clips of `names`, which have seen no recording."""
    pairs = list(tasks.iter_clip_tasks("test", 6))
    training_clips = iter(clips for clips, _ in pairs)
    yield from measure_tasks(
        "5 to 10 names, 5 clips", (task for _, task in pairs), lambda _: next(training_clips)
    )


def keywords():
    yield from measure_tasks("GRID keywords, 50 sentences", tasks.iter_grid_tasks("test", 4))


def labels():
    """Training from rough times, from cut clips, and from transcripts without times."""
    name_tasks = list(tasks.iter_name_tasks("test", 4))
    yield from measure_tasks(
        "Times wrong by 0.1 to 0.2 s", name_tasks, lambda x: x.training.label(x.words, 0.2)
    )
    all_names = list(tasks.iter_name_tasks("test", 2, (20,)))
    yield from measure_tasks("20 names, without times", all_names, lambda task: task.training.transcribe())


def changes():
    """Ten names from five spread takes, in three other recordings that are encoded again."""
    training, test = (tasks.load_recordings("names-recordings", x) for x in (SPREAD_TAKES, CHANGED_TAKES))
    recognizer = tasks.train_recognizer(training.label(tasks.NAMES[::2]), "names")
    cases = {"Unchanged": (1, 0, 15), "Speed 0.7": (0.7, 0, 15), "Speed 1.4": (1.4, 0, 15)}
    cases |= {"Gaussian blur of 2 px": (1, 2, 15), "CRF 35": (1, 0, 35)}
    for title, (speed, sigma, crf) in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, entry.path.name) for entry in test.features.entries]
            for path, entry in zip(paths, test.features.entries, strict=True):
                frames = read_clip(entry.path).frames
                frames = frames[torch.arange(0, len(frames) - 1, speed).round().long()]
                if sigma:
                    frames = gaussian_blur2d(frames.float(), 4 * sigma + 1, (sigma, sigma)).round().byte()
                write_video(path, frames, FPS, options={"crf": str(crf), "preset": "medium"})
            features = Extractor().extract([Entry(path) for path in paths])
        references = [
            [replace(x, start=x.start / speed, end=x.end / speed) for x in rows] for rows in test.references
        ]
        _, hits, reference_count = spot_words(recognizer, tasks.Recordings(features, references))
        yield title, f"{sum(hits)} of {reference_count} found, {len(hits) - sum(hits)} false alarms"


def suppress_overlaps(candidates):
    """The best of the (score, word, start, end) `candidates` that overlap by less than a third, as words."""
    words = []
    for score, word, start, end in sorted(candidates, reverse=True):
        if all(min(end, x.end) - max(start, x.start) < min(end - start, x.end - x.start) / 3 for x in words):
            words.append(Word(word, start, end, score))
    return words


def peers():
    from peers.spotters import SPOTTERS, compute_frame_features

    read_features, scores = functools.cache(compute_frame_features), defaultdict(list)
    for task in tasks.iter_name_tasks("test", 4):
        rows = [row for rows in task.training.references for row in rows if row.word in task.words]
        clips = [
            read_features(x.path)[round(FPS * (x.start - 0.2)) : round(FPS * (x.end + 0.2))] for x in rows
        ]
        reference_count = sum(row.word in task.words for rows in task.test.references for row in rows)
        for name, train_spotter in SPOTTERS.items():
            spot, detections = train_spotter(clips, [row.word for row in rows]), []
            for references in task.test.references:
                words = suppress_overlaps(spot(read_features(references[0].path)))
                detections += zip(
                    (x.probability for x in words), match_detections(words, references), strict=True
                )
            hit_counts = np.cumsum([hit for _, hit in sorted(detections, reverse=True)])
            scores[name].append((2 * hit_counts / (np.arange(len(hit_counts)) + 1 + reference_count)).max())
    yield from (
        (name, f"F1 {np.mean(values):.2f}, worst {min(values):.2f}") for name, values in scores.items()
    )


def live():
    training, test = (tasks.load_recordings("names-recordings", x) for x in (SPREAD_TAKES, CHANGED_TAKES[:1]))
    reader, (references,) = LipReader().fit(training.label(tasks.NAMES[::2])), test.references
    clip, stream, delays = read_clip(references[0].path), reader.live(), []
    for frame, frame_time in zip(clip.frames.permute(0, 2, 3, 1).numpy(), clip.times.tolist(), strict=True):
        for word in stream.push(frame, frame_time):
            reference = min(references, key=lambda row: abs(row.start + row.end - word.start - word.end))
            delays.append(frame_time - reference.end)
    stream.finish()
    actual, expected = (
        [(x.word, x.start, x.end) for x in y.words] for y in (stream.transcript(), *reader.transcribe(clip))
    )
    yield "The same words and times as `transcribe`", actual == expected
    yield (
        "Delay after the end of a word's sound",
        f"median {np.median(delays):.2f} s, at most {max(delays):.2f} s",
    )

    reader = LipReader().fit(tasks.load_grid("test", 50, 1)[0].label(tasks.GRID_SLOTS[4]))
    frames = read_clip(get_corpus_directory("grid-sentences") / "bbaf2n.mpg").frames
    frames = F.interpolate(frames[(torch.arange(3 * FPS) * 25 / FPS).long()], (720, 900), mode="bilinear")
    frames, stream = F.pad(frames, (190, 190)).permute(0, 2, 3, 1).contiguous().numpy(), reader.live(FPS)
    stream.push(frames[0])
    start = time.process_time()
    for frame in [*frames] * 3:
        stream.push(frame)
    yield "720p at 30 frames/s: fraction of a core", f"{(time.process_time() - start) / 9:.0%}"


def quick():
    yield from measure_tasks("3 names, 2 takes", [tasks.make_quick_task()])


if __name__ == "__main__":
    tasks.run_sections([names, clips, keywords, labels, changes, live], quick, [peers])
