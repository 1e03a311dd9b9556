"""The inputs of `commands.py`. Each is made on first use, and cached in `build/benchmarks/`.

The videos show another speaker than those of `pipeline.py`, at other bit rates.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from corpora import CACHE, get_corpus_directory
from full_size import FPS, Form, looped, recording

from lipspline import Extractor, LipReader
from lipspline.data.corpora.synthetic.articulation import get_word_name
from lipspline.data.corpus import list_corpus
from lipspline.data.render import render_recording, write_corpus
from lipspline.data.video import write_video

SENTENCE = "swiz3n"
FRAMES = 150  # that are encoded; longer videos repeat them
FORMS = {
    "480p": Form(854, 480, FRAMES, 1e6),
    "1080p": Form(1920, 1080, FRAMES, 10e6),
    "portrait": Form(1080, 1920, FRAMES, 6e6, "libx265"),
    "hdr": Form(1920, 1080, FRAMES, 9e6, "libx265", hdr=True),
    "4k": Form(3840, 2160, FRAMES, 25e6, "libx265"),
}
TAKES = 3
CUTS, CUT_SECONDS, CUT_EVERY = 30, 0.8, 2.0


def make_video(form: str, seconds: int) -> Path:
    return looped(recording(FORMS[form], SENTENCE), seconds * FPS // FRAMES)


def get_cached(name: str, write: Callable[[Path], object]) -> Path:
    path = CACHE / name
    if not path.exists():
        partial_path = path.with_name(f"partial-{name}")
        write(partial_path)
        partial_path.rename(path)
    return path


def make_corpus(words: int) -> Path:
    return get_cached(f"{words}-words", partial(write_corpus, speakers=1, words=words, takes=TAKES))


def make_features(corpus: Path) -> Path:
    return get_cached(f"{corpus.name}.features", lambda path: Extractor().extract(corpus).save(path))


def make_model(corpus: Path) -> Path:
    return get_cached(f"{corpus.name}.model", lambda path: LipReader().fit(make_features(corpus)).save(path))


def make_recording() -> Path:
    """A minute of crops at 25 frames/s, with 50 of the 500 words."""
    words = [get_word_name(number) for number in range(0, 500, 10)]
    return get_cached("50-words.mp4", lambda path: write_video(path, render_recording(words)))


def make_manifest() -> Path:
    """Cuts from one recording, as a phone makes it. Their words are made up."""
    source = make_video("1080p", round(CUTS * CUT_EVERY))
    starts = [1 + CUT_EVERY * cut for cut in range(CUTS)]
    rows = [f"{source.name},word{cut % 5},{start},{start + CUT_SECONDS}" for cut, start in enumerate(starts)]
    return get_cached("cuts.csv", lambda path: path.write_text("\n".join(["path,word,start,end", *rows])))


INPUTS: dict[str, Callable[[], Path]] = {
    **{form: partial(make_video, form, 10) for form in FORMS},
    "minute": partial(make_video, "480p", 60),
    "hour": partial(make_video, "480p", 3600),
    "frame": lambda: recording(FORMS["1080p"]._replace(frames=1), SENTENCE),
    "crop": lambda: list_corpus(get_corpus_directory("names"))[0].path,
    "face": lambda: list_corpus(get_corpus_directory("grid-faces"))[0].path,
    "cuts": make_manifest,
    "words_2": partial(make_corpus, 2),
    "words_500": partial(make_corpus, 500),
    "recording": make_recording,
    "names": partial(get_corpus_directory, "names"),
    "faces": partial(get_corpus_directory, "grid-faces"),
    "photos": partial(get_corpus_directory, "lips-lfpw"),
    "features": lambda: make_features(get_corpus_directory("names")),
    "features_2": lambda: make_features(make_corpus(2)),
    "features_500": lambda: make_features(make_corpus(500)),
    "model": lambda: make_model(get_corpus_directory("grid-digits")),
    "model_names": lambda: make_model(get_corpus_directory("names")),
    "model_2": lambda: make_model(make_corpus(2)),
    "model_500": lambda: make_model(make_corpus(500)),
}
