"""Random vocabularies and training takes of the real corpora, for the decision's benchmarks and its fit.

`scripts/fit_decision.py` uses the "development" tasks. The benchmarks report the "test" tasks, which have
other vocabularies and test recordings, with weights that were fitted without the corpus in question.
With `--shipped` they use the package's weights, which were fitted to the development tasks of all corpora.
"""

import functools
import json
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple
from unittest.mock import patch

import torch
from corpora import CACHE, get_corpus_directory, load_corpus_features
from reporting import print_table

from lipspline import Extractor, FeatureSet
from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.entry import Entry
from lipspline.data.corpus import list_corpus
from lipspline.reader.recognizer import Recognizer
from lipspline.reader.segments import move_segments
from lipspline.recipes import get_recipe

HELD_OUT_WEIGHTS_PATH = Path(__file__).with_name("decision_weights.json")
GRID_SLOTS = [
    slot.split("|")
    for slot in (
        *(
            "bin|lay|place|set",
            "blue|green|red|white",
            "at|by|in|with",
            "|".join("abcdefghijklmnopqrstuvxyz"),
        ),
        *("zero|one|two|three|four|five|six|seven|eight|nine", "again|now|please|soon"),
    )
]
NAMES = [f"w{number:02}" for number in range(1, 21)]
_GRID_MARGIN_SECONDS = 0.08  # which `list_corpus` adds to the aligned times

Split = Literal["development", "test"]
Section = Callable[[], Iterator[tuple[str, object]]]


class Recordings(NamedTuple):
    features: FeatureSet  # One unlabelled segment for each file.
    references: list[list[Entry]]  # The words of each, at the times of their sound.

    def select(self, indices: Sequence[int]) -> "Recordings":
        return Recordings(self.features.select(indices), [self.references[index] for index in indices])

    def label(self, words: Sequence[str] | None = None, max_error: float = 0.0) -> FeatureSet:
        """The segments of `words`, with each time wrong by half to all of `max_error` seconds."""
        generator, cuts = random.Random(0), []
        for index, rows in enumerate(self.references):
            for row in rows:
                errors = [generator.choice((-1, 1)) * generator.uniform(0.5, 1) * max_error for _ in range(2)]
                start = max(0, row.start + errors[0])
                if words is None or row.word in words:
                    cuts.append((index, start, max(row.end + errors[1], start + 0.05), row))
        return self.features.cut_segments(cuts)

    def transcribe(self) -> FeatureSet:
        """The recordings with a text and no times."""
        texts = (" ".join(row.word for row in rows) for rows in self.references)
        entries = (
            replace(entry, text=text) for entry, text in zip(self.features.entries, texts, strict=True)
        )
        return replace(self.features, entries=tuple(entries))


class Task(NamedTuple):
    corpus: str  # The recordings and clips of one speaker count as one corpus.
    title: str
    words: Sequence[str]
    training: Recordings
    test: Recordings


@functools.cache
def read_references(name: str) -> dict[Path, list[Entry]]:
    manifests = sorted(get_corpus_directory(name).glob("*words.csv"))  # all-words.csv comes before words.csv.
    margin, references = 0 if manifests else _GRID_MARGIN_SECONDS, defaultdict(list)
    for row in sorted(
        list_corpus(manifests[0] if manifests else get_corpus_directory(name)), key=lambda row: row.start
    ):
        references[row.path].append(replace(row, start=row.start + margin, end=row.end - margin))
    return dict(sorted(references.items()))


@functools.cache
def extract_file(path: Path) -> FeatureSet:
    return Extractor().extract([Entry(path)], cache=CACHE / "recordings")


def load_recordings(name: str, indices: Sequence[int]) -> Recordings:
    """The files of the corpus `name` at `indices`: by take for names-recordings, else shuffled."""
    references = list(read_references(name).items())
    if name != "names-recordings":
        random.Random(0).shuffle(references)
    paths, rows = zip(*(references[index] for index in indices), strict=True)
    return Recordings(FeatureSet.join([extract_file(path) for path in paths]), list(rows))


def iter_name_tasks(
    split: Split, count: int, sizes: Sequence[int] = (5, 10, 7, 8), take_count: int = 5
) -> Iterator[Task]:
    """Vocabularies of `sizes` from 20 names, alternately trained on spread and on consecutive takes."""
    generator = random.Random(f"{split}{sizes}")
    for number in range(count):
        step, title = (1, "consecutive takes") if number % 2 else (3, "spread takes")
        first = generator.randrange(17 - step * (take_count - 1))
        takes = [first + step * index for index in range(take_count)]
        test_takes = [take for take in range(split == "test", 17, 2) if take not in takes]
        words = sorted(generator.sample(NAMES, sizes[number // 2 % len(sizes)]))
        yield Task(
            "names", title, words, *(load_recordings("names-recordings", x) for x in (takes, test_takes))
        )


def iter_clip_tasks(split: Split, count: int) -> Iterator[tuple[FeatureSet, Task]]:
    """Each task's takes as the clips of `names`, which have uneven rests and ten of the twenty words."""
    clips, generator = load_corpus_features("names"), random.Random(split)
    for number, task in enumerate(iter_name_tasks(split, count, (10,))):
        words = sorted(generator.sample(clips.words, (5, 10, 7)[number % 3]))
        takes = {entry.path.name for entry in task.training.features.entries}
        indices = [
            i for i, entry in enumerate(clips.entries) if entry.word in words and entry.path.name in takes
        ]
        yield clips.select(indices), task._replace(words=words)


def load_grid(
    split: Split, training_count: int, test_count: int, first: int = 0
) -> tuple[Recordings, Recordings]:
    """Training sentences from the first 200, and test sentences from 200 (development) or from 350 (test)."""
    first_test = 350 if split == "test" else 200
    ranges = range(first, first + training_count), range(first_test, first_test + test_count)
    return load_recordings("grid-s1", ranges[0]), load_recordings("grid-s1", ranges[1])


def iter_grid_tasks(
    split: Split, count: int, training_count: int = 50, test_count: int = 100
) -> Iterator[Task]:
    """Keywords in running speech: the digits, the colours, then random words of the longer ones."""
    generator = random.Random(split)
    keywords = [word for index in (0, 1, 4, 5) for word in GRID_SLOTS[index]]
    for number in range(count):
        title, words = (
            [("digits", GRID_SLOTS[4]), ("colours", GRID_SLOTS[1])][number] if number < 2 else ("random", [])
        )
        first = generator.randrange(200 - training_count)
        words = words or sorted(generator.sample(keywords, generator.randint(3, 8)))
        yield Task("grid", title, words, *load_grid(split, training_count, test_count, first))


def iter_clip_splits(
    name: str, split: Split, count: int, sizes: Sequence[int] = (5,), take_counts: Sequence[int] = (5,)
) -> Iterator[tuple[FeatureSet, FeatureSet]]:
    """Consecutive takes of random words of a corpus of clips, and the test clips of all its words."""
    features, generator = load_corpus_features(name), random.Random(f"{split}{name}")
    takes = (features.labels[:, None] == features.labels).tril(-1).sum(1)
    for number in range(count):
        take_count = take_counts[number % len(take_counts)]
        first = generator.randrange(int(features.labels.bincount().min()) - take_count)
        word_ids = generator.sample(range(len(features.words)), generator.choice(sizes))
        is_take = (takes >= first) & (takes < first + take_count)
        is_test = ~is_take & (takes % 2 == (split == "test"))
        yield (
            features.select(is_take & torch.isin(features.labels, torch.tensor(word_ids))),
            features.select(is_test),
        )


def train_recognizer(features: FeatureSet, without_corpus: str | None = None) -> Recognizer:
    """With default settings, but decision weights that were fitted without `without_corpus`, if given."""
    train = functools.partial(Recognizer.train, get_recipe(), features, torch.device("cpu"))
    if without_corpus is None or "--shipped" in sys.argv:
        return train()[0]
    weights = json.loads(HELD_OUT_WEIGHTS_PATH.read_text())[without_corpus]
    with patch("lipspline.reader.fitting.load_weights", return_value=weights):
        return train()[0]


def cut_clips(segments: FeatureSet, margin: float) -> FeatureSet:
    """`segments` with `margin` seconds more at each end, as clips without their recordings."""
    windows = move_segments(segments, -margin, margin)
    features, times, weights = zip(*map(windows.get_segment, range(len(windows))), strict=True)
    details = {
        "feature_names": windows.feature_names,
        "entries": windows.entries,
        "settings": windows.settings,
    }
    return FeatureSet.from_sequences(features, None, None, times, weights, **details)


def add_ignored_clips(training: FeatureSet, test: FeatureSet, count: int) -> tuple[FeatureSet, FeatureSet]:
    """Move `count` random test clips of unknown words to the training set, labelled `_ignore`."""
    unknown = [index for index, entry in enumerate(test.entries) if entry.word not in training.words]
    indices = random.Random(0).sample(unknown, count)
    ignored = test.select(indices)
    ignored = replace(ignored, entries=tuple(replace(entry, word=IGNORE_LABEL) for entry in ignored.entries))
    return FeatureSet.join([training, ignored]), test.select(sorted(set(range(len(test))) - set(indices)))


def select_clips(recordings: Recordings, words: Sequence[str]) -> Recordings:
    """Single words with 0.25 s of context as recordings of their own; a third of them are not `words`."""
    known = [
        (index, row) for index, rows in enumerate(recordings.references) for row in rows if row.word in words
    ]
    others = [
        (index, row)
        for index, rows in enumerate(recordings.references)
        for row in rows
        if row.word not in words
    ]
    pairs = known + random.Random(0).sample(others, len(known) // 2)
    clips = recordings.features.cut_segments(
        [(index, row.start - 0.25, row.end + 0.25, row) for index, row in pairs]
    )
    return Recordings(clips, [[replace(row, start=0.25, end=row.end - row.start + 0.25)] for _, row in pairs])


def make_quick_task() -> Task:
    return Task(
        "names", "quick", NAMES[:3], *(load_recordings("names-recordings", x) for x in ((0, 1), (2,)))
    )


def run_sections(sections: Sequence[Section], quick: Section, optional: Sequence[Section] = ()) -> None:
    """Print a table for each section that the command line names; by default, for all of `sections`."""
    torch.set_num_threads(1)
    named = [section for section in (*sections, *optional) if section.__name__ in sys.argv]
    for section in [quick] if "--quick" in sys.argv else named or sections:
        print_table(section.__name__, ("Case", "Measured"), section())
