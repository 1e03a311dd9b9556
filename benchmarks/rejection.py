"""`predict` on later takes and on unknown words: rejections and calibration.

    LIPSPLINE_DATA=... python benchmarks/rejection.py [clips] [recordings] [ignored] [--quick]

Each model has five words and five takes of each, and decision weights fitted without the corpus. The
calibration error is that of the best word's probability, with one unknown word to two known ones.
"""

import random

import decision_tasks as tasks
import numpy as np
import torch

from lipspline.experiments.scoring import compute_calibration_error

CLIP_CORPORA = {"names": "names", "grid-digits": "grid", "news": "news"}


def measure_splits(title, corpus, splits):
    """Yield one row for the pairs of training and test clips in `splits`."""
    rates, answers = [], []
    for training, test in splits:
        recognizer = tasks.train_recognizer(training, corpus)
        known, unknown = [], []
        for entry, prediction in zip(test.entries, recognizer.predict(test), strict=True):
            word, probability = (
                (prediction.word, prediction.probability) if prediction.word else prediction.runners_up[0]
            )
            (known if entry.word in recognizer.words else unknown).append(
                (probability, word == entry.word, not prediction.word)
            )
        _, is_correct, is_rejected = np.array(known, bool).T
        unknown_rate = np.mean([rejected for *_, rejected in unknown])
        rates.append(
            [is_correct.mean(), (is_correct & ~is_rejected).mean(), is_rejected.mean(), unknown_rate]
        )
        answers += known + random.Random(0).choices(unknown, k=len(known) // 2)
    closed_set, named, rejected, unknown_rejected = np.mean(rates, 0)
    max_rejected = np.max(rates, 0)[2]
    error = compute_calibration_error(*torch.tensor(answers).T[:2])
    yield (
        title,
        (
            f"best word right {closed_set:.1%}, named {named:.1%}; rejected: good {rejected:.1%} "
            f"(worst {max_rejected:.0%}), unknown {unknown_rejected:.0%}; calibration error {error:.2f}"
        ),
    )


def clips():
    for name, corpus in CLIP_CORPORA.items():
        yield from measure_splits(
            f"`{name}`, consecutive takes", corpus, tasks.iter_clip_splits(name, "test", 10)
        )


def recordings():
    """Models from the manifest of five recordings, which contain the unknown words too."""
    splits = [(x.training.label(x.words), x.test.label()) for x in tasks.iter_name_tasks("test", 8, (5,))]
    yield from measure_splits("`names-recordings`, spread takes", "names", splits[::2])
    yield from measure_splits("`names-recordings`, consecutive takes", "names", splits[1::2])


def ignored():
    for count in (3, 20):
        splits = (
            tasks.add_ignored_clips(*pair, count) for pair in tasks.iter_clip_splits("names", "test", 10)
        )
        yield from measure_splits(f"`names`, with {count} clips of `_ignore`", "names", splits)


def quick():
    task = tasks.make_quick_task()
    yield from measure_splits(
        "3 names, 2 takes", "names", [(task.training.label(task.words), task.test.label())]
    )


if __name__ == "__main__":
    tasks.run_sections([clips, recordings, ignored], quick)
