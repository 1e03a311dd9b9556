"""The pretraining data: chunks of a few seconds, with lip features and audio targets at 25 frames/s."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline.conventions import Progress
from lipspline.data.corpus import Entry
from lipspline.data.features import FeatureSet, FeatureSetBuilder
from lipspline.data.media.containers import iter_audio_chunks
from lipspline.data.media.encoding import AUDIO_SAMPLE_RATE
from lipspline.encoder import FRAME_SHIFT_SECONDS
from lipspline.errors import BadClipsError, InputError
from lipspline.words.sequences import FeatureSequence, interpolate_features

MEL_COUNT = 80  # Per video frame: 40 bands at each of two instants.
_MAX_CHUNK_FRAME_COUNT, _MIN_CHUNK_FRAME_COUNT = 80, 6
_SAMPLES_PER_FRAME = round(AUDIO_SAMPLE_RATE * FRAME_SHIFT_SECONDS)
_FFT_SIZE = 512
_MEL_FLOOR = 0.1  # For audio of unit variance.
_SILENCE_RMS = 3e-4  # -70 dB of full scale.
_SPEECH_RMS = 0.05  # The level at which a speech model receives each chunk.
_LAYER_FRACTION = 0.75  # The depth of the speech model's most phonetic layer.


class ChunkBatch(NamedTuple):
    lips: Tensor  # (n, T, F)
    weights: Tensor  # (n, T); 0 for padding and where tracking failed.
    mels: Tensor  # (n, T, MEL_COUNT)
    targets: Tensor  # (n, T, D): the speech model's states, or else `mels`.


def read_chunks(chunks: FeatureSet, indices: Tensor) -> ChunkBatch:
    values, _, weights = chunks.get_batch(indices)
    first_mel = chunks.feature_names.index("audio1")
    lips, mels, states = values.tensor_split([first_mel, first_mel + MEL_COUNT], 2)
    return ChunkBatch(lips, weights, mels, states if states.shape[2] else mels)


def compute_log_mels(audio: Tensor) -> Tensor:
    """`(T, MEL_COUNT)` for the samples of T frames."""
    window, band_count = torch.hann_window(_FFT_SIZE), MEL_COUNT // 2
    spectra = torch.stft(
        audio / audio.std(), _FFT_SIZE, _SAMPLES_PER_FRAME // 2, window=window, return_complex=True
    )
    mels = (torch.linspace(0, AUDIO_SAMPLE_RATE / 2, len(spectra)) / 700).log1p()
    filters = (
        1 - (mels / mels[-1] * (band_count + 1) - torch.arange(1, band_count + 1)[:, None]).abs()
    ).relu()
    return (filters @ spectra.abs().square() + _MEL_FLOOR).log().T[:-1].reshape(-1, MEL_COUNT)


class SpeechModel(nn.Module):
    """The lower layers of a Whisper encoder, by its name on the Hugging Face Hub or its directory."""

    def __init__(self, name: str) -> None:
        super().__init__()
        if find_spec("transformers") is None:
            raise InputError("speech_model needs transformers; run: pip install transformers")
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            self.extract_features = transformers.WhisperFeatureExtractor.from_pretrained(name)
            self.whisper = transformers.WhisperModel.from_pretrained(name, dtype=torch.float32).encoder.eval()
        except (OSError, ValueError) as error:
            raise InputError(
                f"not a Whisper model that can be loaded: {error}".splitlines()[0], name
            ) from error
        self.size = self.whisper.config.d_model

    @torch.no_grad()
    def forward(self, audio: Tensor) -> Tensor:
        """States `(T, size)` for the samples of T frames. Whisper's `forward` would pad them to 30 s."""
        samples, whisper = (audio * _SPEECH_RMS / audio.std()).numpy(), self.whisper
        options = {"sampling_rate": AUDIO_SAMPLE_RATE, "max_length": len(samples), "return_tensors": "pt"}
        mels = self.extract_features(samples, **options).input_features.to(whisper.device)
        states = F.gelu(whisper.conv2(F.gelu(whisper.conv1(mels)))).mT
        positions = whisper.embed_positions.weight[: states.shape[1]]
        states = states + positions
        for layer in whisper.layers[: round(_LAYER_FRACTION * len(whisper.layers))]:
            states = layer(states, None)
        return (states[0] - positions).unflatten(0, (-1, 2)).mean(1).cpu()


def make_chunks(
    features: FeatureSet, speech_model: SpeechModel | None, directory: Path, progress: Progress
) -> FeatureSet:
    """One segment for each chunk that has audio. Frames spill to `directory`.

    A chunk's `text` is the name of its video, since a saved feature set does not keep paths as given.
    Videos with no such chunk are listed in `settings["errors"]`, as pairs of cause and name.
    """
    audio_size = MEL_COUNT + (speech_model.size if speech_model else 0)
    names = (*features.feature_names, *(f"audio{index + 1}" for index in range(audio_size)))
    builder = FeatureSetBuilder(names, {}, directory)
    errors = []
    for index, entry in enumerate(features.entries):
        try:
            for lips, audio in _iter_chunks(features.get_segment(index), entry):
                targets = compute_log_mels(audio)
                targets = torch.cat([targets, speech_model(audio)], 1) if speech_model else targets
                chunk = lips._replace(features=torch.cat([lips.features, targets - targets.mean(0)], 1))
                key = f"{index}/{lips.times[0]}"
                builder.add_segment(
                    builder.add_recording(chunk, None, key), Entry(Path(), text=entry.name), key
                )
        except InputError as error:
            errors.append((error.cause, entry.name))
        progress(index + 1, len(features))
    if len(errors) == len(features):
        raise BadClipsError([InputError(*error) for error in errors])
    return replace(builder.build(), settings={"errors": errors})


def _iter_chunks(sequence: FeatureSequence, entry: Entry) -> Iterator[tuple[FeatureSequence, Tensor]]:
    """The resampled lips and the samples of each chunk that has both. The audio is decoded once, in order."""
    frame_count = int(sequence.times[-1] / FRAME_SHIFT_SECONDS + 1.01)
    bounds = torch.linspace(0, frame_count, 2 + (frame_count - 1) // _MAX_CHUNK_FRAME_COUNT).round().long()
    buffer, is_silent = np.zeros(0, np.float32), True
    with closing(iter_audio_chunks(entry.path, AUDIO_SAMPLE_RATE, entry.start or 0)) as blocks:
        for first, stop in pairwise(bounds.tolist()):
            sample_count = (stop - first) * _SAMPLES_PER_FRAME
            while len(buffer) < sample_count:
                buffer = np.concatenate([buffer, next(blocks, np.zeros(sample_count, np.float32))])
            audio, buffer = torch.from_numpy(buffer[:sample_count]), buffer[sample_count:]
            lips = _resample(sequence, torch.arange(first, stop) * FRAME_SHIFT_SECONDS)
            if lips.weights.count_nonzero() >= _MIN_CHUNK_FRAME_COUNT and audio.std() > _SILENCE_RMS:
                is_silent = False
                yield lips, audio
    if is_silent:
        raise InputError("its audio is silent wherever lips are visible")


def _resample(sequence: FeatureSequence, times: Tensor) -> FeatureSequence:
    first, last = torch.searchsorted(sequence.times, times[[0, -1]]).tolist()
    excerpt = FeatureSequence(*(tensor[None, max(first - 1, 0) : last + 1] for tensor in sequence))
    weights = np.interp(times.numpy(), excerpt.times[0].numpy(), excerpt.weights[0].numpy())
    return FeatureSequence(
        interpolate_features(excerpt, times[None])[0], times, torch.from_numpy(weights).float()
    )
