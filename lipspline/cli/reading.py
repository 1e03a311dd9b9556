"""The commands that read video with a model."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from lipspline.cli.options import GrammarFile, Json, ModelFile, Overwrite, VideoOptions
from lipspline.cli.output import exit_on_errors, print_json, print_lines, print_table, show_progress
from lipspline.errors import InputError

if TYPE_CHECKING:
    from lipspline.data.transcripts import Transcript, Word
    from lipspline.reader.lip_reader import LipReader, Prediction
    from lipspline.reader.transcription import WordStream

Words = Annotated[list[str] | None, Option(metavar="WORD,WORD", help="Only these words. Repeatable.")]
Threshold = Annotated[
    float | None, Option(metavar="P", help="The lowest probability, from 0 to 1, at which a word is given.")
]


def predict(
    model: ModelFile,
    clips: Annotated[
        list[str],
        Argument(metavar="CLIP...", help="Videos, directories of frames, arrays or features files."),
    ],
    video: VideoOptions,
    always: Annotated[bool, Option("--always", help='Give the best word, never "no match".')] = False,
    words: Words = None,
    threshold: Threshold = None,
    as_json: Json = False,
) -> None:
    """Name the one word in each clip."""
    from lipspline.reader.lip_reader import LipReader

    reader = LipReader.load(model, **vars(video))
    errors: list[InputError] = []
    with show_progress("Reading") as progress:
        predictions = reader.predict(
            clips, not always, progress, _parse_words(reader, words), threshold, errors
        )
    if as_json:
        print_json([prediction.to_json() for prediction in predictions])
    else:
        print_table([_format_prediction(prediction) for prediction in predictions], left=4)
    exit_on_errors(errors)


def transcribe(
    model: ModelFile,
    video: VideoOptions,
    recordings: Annotated[
        list[str] | None,
        Argument(metavar="VIDEO...", help="Recordings of any length, features files, or - for a pipe."),
    ] = None,
    camera: Annotated[
        int | None, Option(min=0, metavar="N", help="Read this camera, counted from 0, until Ctrl-C.")
    ] = None,
    grammar: GrammarFile = None,
    text: Annotated[str | None, Option(metavar="WORDS", help="What is said: find only the times.")] = None,
    words: Words = None,
    threshold: Threshold = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .srt, .vtt, .TextGrid, .json or .csv manifest."),
    ] = None,
    overlay: Annotated[
        Path | None,
        Option(metavar="FILE.mp4|DIR", help="Write the video with contours and captions; several go in DIR."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Find the words in recordings, a camera or a pipe."""
    recordings = recordings or []
    if bool(recordings) == (camera is not None):
        raise BadParameter("give recordings, or - for a pipe, or --camera N", param_hint="VIDEO...")
    from lipspline.reader.lip_reader import LipReader

    reader = LipReader.load(model, **vars(video))
    words = _parse_words(reader, words)
    if camera is not None or "-" in recordings:
        if overlay or len(recordings) > 1:
            raise InputError(
                "a stream is read alone and is not stored, so it has no overlay; record it first"
            )
        _print_stream(reader.live(None, grammar, words, threshold, text), camera, output, overwrite, as_json)
        return
    errors: list[InputError] = []
    with show_progress("Transcribing") as progress:
        transcripts = reader.transcribe(
            recordings, grammar, text, progress, words, threshold, output, overlay, overwrite, errors
        )
    if as_json:
        print_json([transcript.to_json() for transcript in transcripts])
    else:
        print_lines(*(line for transcript in transcripts for line in _format_transcript(transcript)))
    exit_on_errors(errors)


def _print_stream(
    stream: "WordStream", camera: int | None, output: Path | None, overwrite: bool, as_json: bool
) -> None:
    import torch

    if camera is None and sys.stdin.isatty():
        raise InputError("there is no pipe; send video, as in: ffmpeg ... -f matroska - | lipspline ...", "-")
    torch.set_num_threads(1)  # One frame is too little work to divide, and idle threads spin.
    # A buffered pipe would block until its buffer is full.
    source = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if camera is None else camera
    with _catch_stop_signals() as stop, closing(stream.read(source, output, overwrite, stop)) as words:
        for word in words:
            if as_json:
                print_json(vars(word))
            else:
                print_lines(_format_word(word))


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C, SIGTERM or SIGHUP sets the event. A repeated signal has its usual effect."""
    stop = threading.Event()

    def handle_signal(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, handlers[number])

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # nohup ignores SIGHUP, and that must stay so.
    handlers = {n: signal.signal(n, handle_signal) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _parse_words(reader: "LipReader", values: list[str] | None) -> list[str] | None:
    """Split the values of `--words` at commas, except where a value is one of the model's words."""
    parts = (
        part for value in values or [] for part in ([value] if value in reader.words else value.split(","))
    )
    return [part for part in parts if part.strip()] if values else None


def _format_prediction(prediction: "Prediction") -> list[str]:
    runners_up = ", ".join(f"{word} {probability:.0%}" for word, probability in prediction.runners_up)
    runners_up = runners_up and f"({runners_up})"
    if prediction.word is None:
        return [prediction.clip, f"no match: {prediction.reason}", "", runners_up]
    return [prediction.clip, prediction.word, f"{prediction.probability:4.0%}", runners_up]


def _format_word(word: "Word") -> str:
    return f"{word.start:8.2f} {word.end:8.2f}  {word.probability:4.0%}  {word.word}"


def _format_transcript(transcript: "Transcript") -> list[str]:
    lines = [(word.start, _format_word(word)) for word in transcript.words] or [(-1.0, "  no words")]
    lines += [(start, f"{start:8.2f} {end:8.2f}        (no mouth)") for start, end in transcript.gaps]
    return [transcript.clip, *(line for _, line in sorted(lines))]
