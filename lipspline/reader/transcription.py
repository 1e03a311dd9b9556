"""Transcription: from files, features or live frames, through a decoder, to transcripts and overlays."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import Progress
from lipspline.data.corpora.entry import Entry
from lipspline.data.features import FeatureSet
from lipspline.data.media.streams import PIPE_NAME, iter_camera_frames, iter_pipe_frames
from lipspline.data.storage.outputs import check_output
from lipspline.data.transcripts import (
    MANIFEST_SUFFIXES,
    Transcript,
    Word,
    check_transcript_name,
    write_transcripts,
)
from lipspline.encoder import EncoderStream
from lipspline.errors import InputError
from lipspline.pipeline.driver import Measured
from lipspline.pipeline.extractor import Extractor, Piece
from lipspline.pipeline.overlay import write_overlay
from lipspline.pipeline.sources import AnyLength
from lipspline.pipeline.tracking import make_overlay_stems
from lipspline.reader.inputs import NO_VIDEO, Input, attribute_error, collect_results, split_inputs
from lipspline.reader.recognizer import Decoder
from lipspline.words.sequences import FeatureSequence

if TYPE_CHECKING:
    from lipspline.reader.lip_reader import LipReader

_MIN_GAP_SECONDS = 0.5  # A shorter interval without a mouth is not reported.


class _TranscriptBuilder:
    """The words of one recording, its duration and its intervals without a mouth, in constant memory."""

    def __init__(self, name: str, words: Sequence[Word] = ()) -> None:
        self.name, self.words = name, list(words)
        self._gaps: list[tuple[float, float]] = []
        self._frame_count, self._last_time, self._last_visible_time = 0, 0.0, 0.0

    def add_frames(self, frames: FeatureSequence) -> None:
        times, weights = frames.times.numpy(force=True), frames.weights.numpy(force=True)
        self._frame_count += len(times)
        self._last_time = float(times.max(initial=self._last_time))
        visible_times = np.append(self._last_visible_time, times[weights > 0].astype(float)).round(3)
        gap_indices = np.flatnonzero(np.diff(visible_times) > _MIN_GAP_SECONDS)
        starts, ends = visible_times[gap_indices].tolist(), visible_times[gap_indices + 1].tolist()
        self._gaps += zip(starts, ends, strict=True)
        self._last_visible_time = visible_times[-1].item()

    def build(self) -> Transcript:
        duration = round(self._last_time * self._frame_count / max(self._frame_count - 1, 1), 3)
        ends_in_gap = self._last_time - self._last_visible_time > _MIN_GAP_SECONDS
        final_gaps = [(self._last_visible_time, duration)] if ends_in_gap else []
        return Transcript(self.name, tuple(self.words), duration, (*self._gaps, *final_gaps))


class _RecordingDecoder(_TranscriptBuilder):
    """Passes the measurements of one recording through the model's encoder and `decoder`, chunk by chunk."""

    def __init__(self, reader: "LipReader", decoder: Decoder, name: str) -> None:
        super().__init__(name)
        self._device = reader.device
        self._encoder = reader.active_encoder and EncoderStream(reader.active_encoder)
        self._decoder = decoder.open_stream(name)
        self._columns = torch.tensor(reader.column_indices, device=reader.device)

    def accept_lips(self, lips: Measured, is_last: bool) -> list[Word]:
        """The words that become final."""
        chunk = lips.to_sequence(self._device)
        self.add_frames(chunk)
        if self._encoder:
            chunk = self._encoder.push(chunk)
            if is_last:
                chunk = FeatureSequence(*map(torch.cat, zip(chunk, self._encoder.finish(), strict=True)))
        if not (is_last or len(chunk.times)):
            return []
        chunk = chunk._replace(features=chunk.features[:, self._columns])
        words = self._decoder.accept_features(chunk, is_last)
        self.words += words
        return words


def transcribe_inputs(
    reader: "LipReader",
    decoder: Decoder,
    inputs: Sequence[Input],
    output: str | Path | None,
    overlay: str | Path | None,
    overwrite: bool,
    errors: list[InputError] | None,
    progress: Progress | None,
) -> list[Transcript]:
    """The body of `LipReader.transcribe`."""
    names = [item.name for item in inputs]
    overlay_paths = _check_outputs(inputs, output, overlay, overwrite)
    outcomes: dict[int, list[Transcript] | InputError] = {}
    recordings: dict[int, _RecordingDecoder] = {}
    contours = defaultdict[int, list[Tensor]](list)
    for index, content, is_last, error in _iter_pieces(reader.extractor, inputs):
        if index in outcomes:
            continue
        try:
            if error:
                raise error
            if isinstance(content, FeatureSet):
                outcomes[index] = _transcribe_features(decoder, reader.prepare_features(content))
            elif content:
                recordings[index] = recordings.get(index) or _RecordingDecoder(reader, decoder, names[index])
                recordings[index].accept_lips(content, is_last)
                if overlay:
                    is_visible = content.confidence[:, None, None] > 0
                    contours[index].append(content.contours.where(is_visible, torch.nan))
                if is_last:
                    outcomes[index] = [recordings.pop(index).build()]
        except InputError as input_error:
            outcomes[index] = attribute_error(input_error, names[index])
        if progress:
            progress(len(outcomes), len(inputs))

    new_errors: list[InputError] = []
    transcripts = collect_results(outcomes, new_errors)
    if output and transcripts:
        with _append_errors(new_errors):
            write_transcripts(output, transcripts, overwrite, is_partial=bool(new_errors))
    for index, path in enumerate(overlay_paths):
        if isinstance(outcome := outcomes[index], list):
            with _append_errors(new_errors):
                write_overlay(names[index], torch.cat(contours[index]), path, outcome[0].words, overwrite)
    collect_results(dict(enumerate(new_errors)), errors)
    return transcripts


@contextmanager
def _append_errors(errors: list[InputError]) -> Iterator[None]:
    """One output that cannot be written must not cost the others, or hide the errors of inputs."""
    try:
        yield
    except InputError as error:
        errors.append(error)


def _check_outputs(
    inputs: Sequence[Input], output: str | Path | None, overlay: str | Path | None, overwrite: bool
) -> list[Path]:
    """Raise if an output cannot be written. Returns the path of each input's overlay, if there are any."""
    names = [item.name for item in inputs]
    if output:
        check_transcript_name(Path(output), len(inputs))
        check_output(output, "transcript", names, overwrite)
    is_manifest = Path(output or "").suffix.lower() in MANIFEST_SUFFIXES
    for name, content in inputs:
        if isinstance(content, InputError) or (isinstance(content, Entry) and _is_whole_file(content)):
            continue
        # Features can be listed in a manifest if their videos are still at their paths.
        entries = content.entries if isinstance(content, FeatureSet) else ()
        is_listable = entries and all(_is_whole_file(entry) and entry.path.exists() for entry in entries)
        if overlay or (is_manifest and not is_listable):
            raise InputError("an overlay or a manifest needs a whole video file; give that file", name)
    if not overlay:
        return []
    paths = [Path(overlay)]
    if paths[0].suffix.lower() != ".mp4":
        paths = [Path(f"{stem}.mp4") for stem in make_overlay_stems(names, paths[0])]
    for path in paths:
        check_output(path, "overlay", [*names, output], overwrite)
    if len(paths) < len(inputs):
        raise InputError("for several recordings, the overlay must be a directory", overlay)
    return paths


def _is_whole_file(entry: Entry) -> bool:
    return not (entry.start or entry.end)


def _iter_pieces(extractor: Extractor, inputs: Sequence[Input]) -> Iterator[Piece]:
    """Videos in chunks, as they are tracked, and each other input as one chunk."""
    videos, others = split_inputs(inputs)
    for index, content in others.items():
        yield Piece(index, content, True, content if isinstance(content, InputError) else None)
    indices = list(videos)
    sources = [AnyLength(**vars(video)) if isinstance(video, Entry) else video for video in videos.values()]
    yield from (piece._replace(clip=indices[piece.clip]) for piece in extractor.pieces(sources))


def _transcribe_features(decoder: Decoder, features: FeatureSet) -> list[Transcript]:
    transcripts = []
    for index, words in enumerate(decoder.decode(features)):
        builder = _TranscriptBuilder(features.entries[index].name, words)
        builder.add_frames(features.get_segment(index))
        transcripts.append(builder.build())
    return transcripts


class WordStream:
    """Takes a camera's frames as they come, and returns words as they end: the same ones as `transcribe`."""

    def __init__(self, reader: "LipReader", decoder: Decoder, fps: float | None = None) -> None:
        if not reader.reads_video:
            raise InputError(NO_VIDEO)
        self._recording = _RecordingDecoder(reader, decoder, "stream")
        self._lips = reader.extractor.live(fps)
        self._is_finished = False

    def push(self, frame: np.ndarray | Tensor, time: np.ndarray | Tensor | float | None = None) -> list[Word]:
        """Take a uint8 RGB frame `(H, W, 3)`, or several, and return the words that have ended.

        `time` is in seconds on any clock. The words' times count from the first frame.
        """
        return self._recording.accept_lips(self._lips.push(frame, time), is_last=False)

    def finish(self) -> list[Word]:
        """The words that were still waiting for later frames."""
        was_finished, self._is_finished = self._is_finished, True
        return [] if was_finished else self._recording.accept_lips(self._lips.finish(), is_last=True)

    def transcript(self) -> Transcript:
        """All the words so far."""
        return self._recording.build()

    def read(
        self,
        source: int | IO[bytes],
        output: str | Path | None = None,
        overwrite: bool = False,
        stop: threading.Event | None = None,
    ) -> Generator[Word, None, None]:
        """Yield the words of a camera, by number, or of an unbuffered pipe, until it ends or `stop` is set.

        A stream cannot be read again, so `output` is written whatever ends it.
        """
        if output:
            check_transcript_name(Path(output), 1)
            if Path(output).suffix.lower() in MANIFEST_SUFFIXES:
                raise InputError(
                    "a stream is not stored, so it can have no manifest; record it first", output
                )
            check_output(output, "transcript", overwrite=overwrite)
        self._recording.name = f"camera {source}" if isinstance(source, int) else PIPE_NAME
        frames = (
            iter_camera_frames(source, stop) if isinstance(source, int) else iter_pipe_frames(source, stop)
        )
        try:
            with closing(frames):
                for frame in frames:
                    yield from self._recording.accept_lips(self._lips.push_decoded(frame), is_last=False)
            yield from self.finish()
        finally:
            if output and self.transcript().duration:
                write_transcripts(output, [self.transcript()], overwrite)
        if cause := self._lips.problem:
            raise InputError(cause, self._recording.name)
