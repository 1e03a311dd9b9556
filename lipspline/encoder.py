"""An encoder of lip features, which `lipspline pretrain` trains on unlabelled video with audio."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline.checks import check_shape
from lipspline.conventions import WANG_FEATURES
from lipspline.data.features import FeatureSet
from lipspline.data.storage import files
from lipspline.errors import InputError
from lipspline.vision.pretrained import PretrainedModule
from lipspline.words.sequences import FeatureSequence

KIND = "encoder"
EMBEDDING_SIZE = 64
ENCODER_FEATURE_NAMES = tuple(f"encoder{index + 1}" for index in range(EMBEDDING_SIZE))
# A frame's embedding depends only on the frames strictly inside these bounds.
LOOK_BACK_SECONDS, LOOK_AHEAD_SECONDS = 0.8, 0.2
FRAME_SHIFT_SECONDS = 0.04  # The spacing of the taps of the temporal convolution.

_TAPS = range(-6, 5)  # In frame shifts. A tap reads frames less than one shift from its centre.
_MIN_TAP_WEIGHT = 0.25  # A tap with this total weight is complete, which holds from 15 frames/s upward.
_PROJECTION_SIZE, _HIDDEN_SIZE, _RESIDUAL_LAYER_COUNT = 48, 256, 2
_BLOCK_FRAME_COUNT = 128  # Frames that are encoded at once, which keeps memory linear in the length.
_CONTEXT_FRAME_COUNT = 256  # On each side of a block: `LOOK_BACK_SECONDS` at 320 frames/s.
_BATCH_FRAME_COUNT = 4096  # Padded frames of short recordings that are encoded at once.
_PIXEL_SIZE_NAMES = WANG_FEATURES[:2]


class LipEncoder(PretrainedModule):
    """Maps each frame of lip features, with its context, to a unit vector that predicts the audio.

    A temporal convolution of the features, less their moving mean, feeds a residual network. Its taps are
    placed in seconds and interpolated, so any frame rate gives nearly the same embeddings.

    Args:
        input_names: the names of the F input features.

    >>> times = torch.arange(30).expand(2, -1) / 30
    >>> LipEncoder(["a", "b", "c"])(torch.rand(2, 30, 3), times, torch.ones(2, 30)).shape
    torch.Size([2, 30, 64])
    """

    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, input_names: Sequence[str]) -> None:
        super().__init__()
        self.input_names = tuple(input_names)
        # Sizes in pixels depend on the crop, so their scale is 0.
        scale = torch.tensor([float(name not in _PIXEL_SIZE_NAMES) for name in self.input_names])
        self.register_buffer("input_mean", torch.zeros_like(scale))
        self.register_buffer("input_scale", scale)
        self.projection = nn.Linear(len(self.input_names), _PROJECTION_SIZE, bias=False)
        self.convolution = nn.Linear(len(_TAPS) * (_PROJECTION_SIZE + 1), _HIDDEN_SIZE)
        self.residual_layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(_HIDDEN_SIZE), nn.GELU(), nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE))
            for _ in range(_RESIDUAL_LAYER_COUNT)
        )
        self.output = nn.Linear(_HIDDEN_SIZE, EMBEDDING_SIZE)

    def forward(self, features: Tensor, times: Tensor, weights: Tensor) -> Tensor:
        """Embeddings `(B, T, 64)` of `features` `(B, T, F)`, zero where `weights` `(B, T)` are.

        `times` `(B, T)` are ascending seconds. Frames of weight 0 are ignored.
        """
        check_shape("features", features, (*times.shape[:2], len(self.input_names)))
        check_shape("weights", weights, times.shape)
        valid_mask = weights[..., None] > 0
        standardised = ((features - self.input_mean) * self.input_scale).where(valid_mask, 0)
        projected = self.projection(standardised.to(self.input_scale.dtype))
        blocks = [
            self._convolve(
                FeatureSequence(projected[:, keys], times[:, keys], weights[:, keys]), times[:, queries]
            )
            for queries, keys in _make_block_slices(times.shape[1])
        ]
        hidden = torch.cat(blocks, 1)
        for layer in self.residual_layers:
            hidden = hidden + layer(hidden)
        return F.normalize(self.output(hidden).to(features.dtype), dim=-1).where(valid_mask, 0)

    def _convolve(self, context: FeatureSequence, query_times: Tensor) -> Tensor:
        """The temporal convolution `(B, Q, hidden)` of `context` `(B, T, P)` at `query_times` `(B, Q)`."""
        values, times, weights = context
        lags = (times[:, None] - query_times[..., None]).to(weights.dtype)  # (B, Q, T)
        window = 1 - (lags / -LOOK_BACK_SECONDS).maximum(lags / LOOK_AHEAD_SECONDS).square()
        window = window.relu() * weights[:, None]
        moving_mean = F.normalize(window, p=1, dim=-1).to(values.dtype) @ values

        centres = torch.arange(_TAPS.start, _TAPS.stop, device=lags.device)[:, None]
        taps = (1 - (lags[:, :, None] / FRAME_SHIFT_SECONDS - centres).abs()).relu()  # (B, Q, K, T)
        taps = F.normalize(taps * (weights[:, None, None] > 0), p=1, dim=-1, eps=_MIN_TAP_WEIGHT)
        taps = taps.to(values.dtype)
        coverage = taps.sum(-1, keepdim=True)  # 0 beyond the ends of a clip, which the network may use
        samples = (taps.flatten(1, 2) @ values).unflatten(1, (-1, len(_TAPS)))
        centred = samples - coverage * moving_mean[:, :, None]
        return self.convolution(torch.cat([centred, coverage], -1).flatten(2))

    def append_features(self, sequence: FeatureSequence) -> FeatureSequence:
        """`sequence`, `(B, T, F)` or `(T, F)`, with the embeddings as 64 more features, on its device."""
        is_batch = sequence.features.ndim == 3
        batch = (tensor if is_batch else tensor[None] for tensor in sequence)
        embeddings = self(*(tensor.to(self.input_scale.device) for tensor in batch)).to(sequence.features)
        features = torch.cat([sequence.features, embeddings if is_batch else embeddings[0]], -1)
        return sequence._replace(features=features)

    def compute_digest(self) -> str:
        """A hash of the weights, which identifies the encoder in a features file."""
        tensors = (tensor.float().numpy(force=True) for _, tensor in sorted(self.state_dict().items()))
        return hashlib.sha256(b"".join(array.tobytes() for array in tensors)).hexdigest()[:16]

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        files.save_tensors(path, KIND, self.state_dict(), {"input_names": self.input_names}, overwrite)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """The saved encoder, frozen, on the CPU."""
        tensors, settings = files.load_tensors(path, KIND)
        encoder = cls(settings["input_names"])
        encoder.load_state_dict(tensors)
        return encoder.eval().requires_grad_(False)


def _make_block_slices(frame_count: int) -> list[tuple[slice, slice]]:
    """The frames of each block, and of the block with its context."""
    if torch.compiler.is_compiling():  # A loop would fix the length of a traced graph.
        return [(slice(None), slice(None))]
    return [
        (
            slice(first, first + _BLOCK_FRAME_COUNT),
            slice(max(0, first - _CONTEXT_FRAME_COUNT), first + _BLOCK_FRAME_COUNT + _CONTEXT_FRAME_COUNT),
        )
        for first in range(0, max(frame_count, 1), _BLOCK_FRAME_COUNT)
    ]


class EncoderStream:
    """`LipEncoder.append_features` for one recording that arrives in chunks of any length, in flat memory.

    A frame is returned once a frame at least `LOOK_AHEAD_SECONDS` later has been pushed.
    """

    def __init__(self, encoder: LipEncoder) -> None:
        self._encoder = encoder
        empty = encoder.input_scale.new_zeros(0)
        self._buffer = FeatureSequence(empty.reshape(0, len(encoder.input_names)), empty, empty)
        self._emitted_count = 0  # The buffer starts with frames that are kept only as context.

    def push(self, chunk: FeatureSequence) -> FeatureSequence:
        """Take the next frames `(T, F)`, and return the frames that became final, `(n, F + 64)`."""
        pairs = zip(self._buffer, chunk, strict=True)
        self._buffer = FeatureSequence(*(torch.cat([old.to(new), new]) for old, new in pairs))
        times = self._buffer.times
        return self._emit_frames(int((times[-1:] - times >= LOOK_AHEAD_SECONDS).sum()))

    def finish(self) -> FeatureSequence:
        """The frames that were still waiting for their look-ahead."""
        return self._emit_frames(len(self._buffer.times))

    @torch.no_grad()
    def _emit_frames(self, stop: int) -> FeatureSequence:
        encoded = self._encoder.append_features(self._buffer)
        final_frames = FeatureSequence(*(tensor[self._emitted_count : stop] for tensor in encoded))
        times = self._buffer.times
        first = int((times[stop] - times >= LOOK_BACK_SECONDS).sum()) if stop < len(times) else stop
        self._buffer = FeatureSequence(*(tensor[first:] for tensor in self._buffer))
        self._emitted_count = stop - first
        return final_frames


def load_encoder(encoder: LipEncoder | str | Path | None) -> LipEncoder | None:
    """The value of an `encoder` parameter as a module, or None."""
    return LipEncoder.load(encoder) if isinstance(encoder, str | Path) else encoder


def append_encoder_features(features: FeatureSet, encoder: LipEncoder) -> FeatureSet:
    """`features` with the embeddings of its whole recordings as 64 more columns, in place of earlier ones.

    Segments are cut afterwards, so their first and last frames have context.
    """
    digest = encoder.compute_digest()
    base_names = [name for name in features.feature_names if name not in ENCODER_FEATURE_NAMES]
    if features.settings.get("encoder") == digest and len(base_names) < len(features.feature_names):
        return features
    if missing_names := [name for name in encoder.input_names if name not in features.stored_names]:
        raise InputError(f"the encoder needs the default recipe's features; {missing_names[0]!r} is missing")
    recordings = replace(features.whole_recordings, feature_names=encoder.input_names)
    embeddings = _iter_embeddings(recordings, encoder)
    encoded = features.select_columns(base_names).append_columns(ENCODER_FEATURE_NAMES, embeddings)
    return replace(encoded, settings=features.settings | {"encoder": digest})


@torch.no_grad()
def _iter_embeddings(recordings: FeatureSet, encoder: LipEncoder) -> Iterator[Tensor]:
    """The embeddings `(T, 64)` of each segment."""
    batch_size = max(1, _BATCH_FRAME_COUNT // int(recordings.lengths.max()))
    for indices in torch.arange(len(recordings)).split(batch_size):
        encoded = encoder.append_features(recordings.get_batch(indices)).features
        for rows, length in zip(encoded, recordings.lengths[indices].tolist(), strict=True):
            yield rows[:length, -EMBEDDING_SIZE:]
