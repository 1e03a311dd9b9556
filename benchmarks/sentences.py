"""Word errors and calibration under a grammar, with decision weights that were fitted without the corpus.

LIPSPLINE_DATA=... python benchmarks/sentences.py [running] [untimed] [isolated] [--quick]
"""

import time

import decision_tasks as tasks
import torch

from lipspline import FeatureSet
from lipspline.experiments.detection import match_detections
from lipspline.experiments.scoring import compute_calibration_error
from lipspline.experiments.sentences import Reading, word_error_rate


def measure_grammar(title, corpus, segments, test, slots):
    """Yield one row. A word of `slots` that `segments` lack is an error."""
    start = time.process_time()
    recognizer = tasks.train_recognizer(segments, corpus)
    middle = time.process_time()
    decoder = recognizer.make_decoder(
        [[[word for word in slot if word in recognizer.words] for slot in slots]]
    )
    pairs = list(zip(decoder.decode(test.features), test.references, strict=True))
    cost = (
        f"training {middle - start:.0f} s, search {1000 * (time.process_time() - middle) / len(pairs):.0f} ms"
    )
    readings = [Reading("", *(" ".join(x.word for x in words) for words in pair[::-1])) for pair in pairs]
    probabilities = torch.tensor([word.probability for words, _ in pairs for word in words])
    hits = torch.tensor([hit for pair in pairs for hit in match_detections(*pair)])
    error = compute_calibration_error(probabilities, hits)
    yield title, f"word errors {word_error_rate(readings):.1%}, calibration error {error:.2f}; {cost}"


def running():
    for count in (100, 50):
        training, test = tasks.load_grid("test", count, 150)
        yield from measure_grammar(
            f"GRID, {count} timed sentences", "grid", training.label(), test, tasks.GRID_SLOTS
        )


def untimed():
    training, test = tasks.load_grid("test", 100, 150)
    mixed = FeatureSet.join(
        [training.select(range(20)).label(), training.select(range(20, 100)).transcribe()]
    )
    yield from measure_grammar("GRID, 20 timed and 80 untimed", "grid", mixed, test, tasks.GRID_SLOTS)
    yield from measure_grammar("GRID, 100 untimed", "grid", training.transcribe(), test, tasks.GRID_SLOTS)


def isolated():
    """Each recording is a sentence of 20 names with pauses, and the grammar allows any name anywhere."""
    for task in tasks.iter_name_tasks("test", 2, (20,)):
        yield from measure_grammar(
            f"20 names, {task.title}", "names", task.training.label(), task.test, [tasks.NAMES] * 20
        )
    for task in tasks.iter_name_tasks("test", 2, (10,)):
        title, clips = (
            f"One of 10 names, a third unknown, {task.title}",
            tasks.select_clips(task.test, task.words),
        )
        yield from measure_grammar(title, "names", task.training.label(task.words), clips, [task.words])


def quick():
    task = tasks.make_quick_task()
    yield from measure_grammar(
        "20 names, 2 takes", "names", task.training.label(), task.test, [tasks.NAMES] * 20
    )


if __name__ == "__main__":
    tasks.run_sections([running, untimed, isolated], quick)
