"""A visual front end for audio-visual speech models, in place of their Conv3D + ResNet-18."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline.checks import check_count, check_shape
from lipspline.conventions import DEFAULT_FPS, WANG_FEATURES
from lipspline.errors import InputError
from lipspline.precision import promote_to_float32
from lipspline.vision.contours import compute_mouth_pose
from lipspline.vision.features import (
    MIN_FRAME_WEIGHT,
    LipFeatures,
    Lips,
    TrackerState,
    track_causally,
    track_chunk,
)
from lipspline.vision.measure.luettin import LuettinFeatures
from lipspline.vision.measure.mouth import compute_outline_features
from lipspline.vision.pretrained import PretrainedModule
from lipspline.vision.sampling import make_valid_mask
from lipspline.vision.shapes import ShapeModels
from lipspline.vision.tracker import sanitise_pose
from lipspline.words.normalising import normalise_word

if TYPE_CHECKING:
    from lipspline.encoder import LipEncoder

PRESETS: dict[str, dict[str, Any]] = {
    "auto_avsr": {"mean": 0.421, "std": 0.165},
    "av_hubert": {"mean": 0.421, "std": 0.165, "channels_first": True},
}
_CONTEXT_FRAMES, _HIDDEN_SIZE = 5, 128  # of the temporal layer; the usual Conv3D also spans 5 frames
_MIN_DEVIATION = 0.01  # a feature that varies less in a clip is not amplified to unit variance
_SPEECH_DEVIATION = 0.02  # mouth widths: the standard deviation of the lips' outline in quiet speech
_CONFIDENCE_THRESHOLD = 0.5  # frames of lower tracking confidence are attenuated
_CAUSAL_WINDOW_FRAMES = 75  # 3 s, over which a causal front end standardises
_LEFT_CONTEXT_FRAMES = _CAUSAL_WINDOW_FRAMES + _CONTEXT_FRAMES - 2  # on which a causal output depends


class FrontendState(NamedTuple):
    """The state that `VisualFrontend.step` carries between chunks. Its size is bounded."""

    tracker: TrackerState
    lips: Lips  # of the left context
    valid_mask: Tensor  # (B, frames) of the left context


class VisualFrontend(PretrainedModule):
    """Mouth crops `(B, T, 1 or 3, H, W)` of any size to `(B, T, out_dim)`, which is zero at the padding.

    `LipFeatures` tracks and measures the lips. The output is a projection of those features, standardised
    within the clip, plus a small temporal network. Nothing is computed across clips. Lips that hardly move
    give a small output, and frames in which no lips are detected, such as whole faces, give nearly zero.

    Args:
        recipe, shape_models: those of `LipFeatures`. The recipe's FCMS and shape models are trainable.
        mean, std: float video is `(x - mean) / std` of `x` in [0, 1]; one value, or one for each of R, G, B.
            uint8 video is always 0 to 255.
        channels_first: take `(B, C, T, H, W)` and return `(B, out_dim, T)`.
        train_tracker: whether the tracker's networks train too. Gradients reach the pixels either way.
        causal: a frame's output depends on no later frame, and `step` takes a stream chunk by chunk.
        encoder: a `LipEncoder` or its file. Its embeddings join the features. One from a file is frozen.

    >>> VisualFrontend(out_dim=256)(torch.rand(2, 10, 3, 90, 110), torch.tensor([10, 7])).shape
    torch.Size([2, 10, 256])
    """

    mean: Tensor
    std: Tensor
    is_size: Tensor

    def __init__(
        self,
        out_dim: int = 512,
        recipe: str = "default",
        *,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        channels_first: bool = False,
        train_tracker: bool = False,
        shape_models: ShapeModels | None = None,
        causal: bool = False,
        encoder: "LipEncoder | str | Path | None" = None,
    ) -> None:
        super().__init__()
        check_count("out_dim", out_dim, 1, torch.inf)
        self.out_dim, self.channels_first, self.causal = out_dim, channels_first, causal
        self.backend_out = out_dim  # the name that AV-HuBERT reads
        self._is_first_batch = True
        for name, values in zip(("mean", "std"), _check_normalisation(mean, std), strict=True):
            self.register_buffer(name, values[:, None, None], persistent=False)

        self.lips = LipFeatures(recipe, shape_models)
        self.lips.tracker.requires_grad_(train_tracker)
        if isinstance(self.lips.measure, LuettinFeatures):
            self.lips.measure.search = "gradient"  # the same features in training and in inference
        self.feature_names = self.lips.feature_names
        is_size = torch.tensor([name in WANG_FEATURES[:2] for name in self.feature_names])
        self.register_buffer("is_size", is_size, persistent=False)

        self.encoder, size = None, len(self.feature_names)
        if encoder is not None:
            from lipspline.encoder import EMBEDDING_SIZE, load_encoder  # imports the file formats

            self.encoder, size = load_encoder(encoder), size + EMBEDDING_SIZE
            if causal:
                raise InputError("encoder: it reads later frames, so causal=True cannot use it")
            if self.encoder and self.encoder.input_names != self.feature_names:
                raise InputError(f"encoder: it was not trained on the features of the recipe {recipe}")
        self.project = nn.Linear(size, out_dim, bias=False)
        self.context = nn.Linear(_CONTEXT_FRAMES * (2 * size + 1), _HIDDEN_SIZE)
        self.mix = nn.Linear(_HIDDEN_SIZE, out_dim)
        # Untrained, the output is mostly a rotation of the features, which a word model can use directly.
        rotation = promote_to_float32(self.project.weight.data)  # QR has no half-precision kernel
        self.project.weight.data.copy_(nn.init.orthogonal_(rotation, gain=max(out_dim / size, 1) ** 0.5))

    @classmethod
    def preset(cls, name: str, **options: Any) -> Self:
        """Build with the conventions of "auto_avsr" or "av_hubert"; `options` are the constructor's."""
        if name not in PRESETS:
            raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
        return cls(**PRESETS[name] | options)

    def forward(
        self,
        video: Tensor,
        lengths: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_lips: bool = False,
    ) -> Tensor | tuple[Tensor, Lips]:
        """With no `lengths` `(B,)` and no mask, the all-zero frames at the end of a clip are its padding.

        Args:
            padding_mask: `(B, T)` bool, True after each clip's end.
            attention_mask: `(B, T)`, 1 up to each clip's end and 0 after it, as in transformers.
            return_lips: also return the raw features, contours and confidence, `(B, T, ...)` in any layout.
        """
        pixels, valid_mask = self._prepare_video(video, lengths, padding_mask, attention_mask)
        if self.causal:
            lips = track_causally(self.lips, pixels, valid_mask)
        else:
            lips = self.lips(pixels, valid_mask.sum(1))
        self._check_first_batch(lips)
        output = self._apply_layout(self._embed(lips, valid_mask))
        return (output, lips) if return_lips else output

    def step(
        self,
        chunk: Tensor,
        state: FrontendState | None = None,
        lengths: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, FrontendState]:
        """Return the output for the next frames of B streams, and the state to pass with the next chunk.

        The chunks may have any lengths. Their concatenated outputs equal `forward`'s for the whole clip.
        `lengths` and the masks are for this chunk, and mark where a stream ends.
        """
        if not self.causal:
            raise InputError("step needs a front end that was built with causal=True")
        pixels, valid_mask = self._prepare_video(chunk, lengths, padding_mask, attention_mask)
        lips, tracker = track_chunk(self.lips, pixels, valid_mask, None if state is None else state.tracker)
        self._check_first_batch(lips)
        if state is not None:
            lips = Lips(*(torch.cat(fields, 1) for fields in zip(state.lips, lips, strict=True)))
            valid_mask = torch.cat([state.valid_mask, valid_mask], 1)
        output = self._embed(lips, valid_mask)[:, -pixels.shape[1] :]
        context = slice(-_LEFT_CONTEXT_FRAMES, None)
        context_lips = cast(Lips, lips[:, context])
        return self._apply_layout(output), FrontendState(tracker, context_lips, valid_mask[:, context])

    def embed(self, lips: Lips, lengths: Tensor | None = None) -> Tensor:
        """Return the output for `lips` that `forward` returned earlier, without tracking them again.

        Tracking is nearly all of the work, so a frozen tracker need process each clip only once.
        """
        check_shape("lips.features", lips.features, (*lips.confidence.shape, len(self.feature_names)))
        check_shape("lengths", lengths, lips.confidence.shape[:1])
        valid_mask = lips.features.any(2)
        if lengths is not None:
            device = valid_mask.device
            valid_mask = torch.arange(valid_mask.shape[1], device=device) < lengths.to(device)[:, None]
        return self._apply_layout(self._embed(lips, valid_mask))

    def _prepare_video(
        self, video: Tensor, lengths: Tensor | None, padding: Tensor | None, attention: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return `video` as `(B, T, C, H, W)`, uint8 or from 0 to 1, and its valid mask `(B, T)`."""
        if self.channels_first:
            if video.ndim != 5 or video.shape[1] not in (1, 3):
                raise InputError(f"video: expected shape (B, 1 or 3, T, H, W), received {tuple(video.shape)}")
            video = video.transpose(1, 2)
        if sum([value is not None for value in (lengths, padding, attention)]) > 1:
            raise InputError("expected at most one of lengths, padding_mask and attention_mask")
        valid_mask = make_valid_mask(video, lengths)
        check_shape("padding_mask", padding, video.shape[:2])
        check_shape("attention_mask", attention, video.shape[:2])
        if padding is not None:
            if padding.dtype != torch.bool:
                hint = "pass a mask with 1 at valid frames as attention_mask"
                raise InputError(f"padding_mask: expected torch.bool, received {padding.dtype}; {hint}")
            attention = ~padding
        if lengths is None:
            nonzero = (video.flatten(2).any(2) if attention is None else attention.to(video.device)) != 0
            # A causal front end cannot know whether a nonzero frame follows.
            valid_mask = nonzero if self.causal else nonzero.flip(1).cumsum(1).flip(1) > 0
        if not video.is_floating_point():
            return video, valid_mask
        if self.mean.shape[0] > video.shape[2]:
            raise InputError("video: mean and std are for 3 channels, but it has 1")
        return torch.addcmul(self.mean, promote_to_float32(video), self.std), valid_mask

    def _apply_layout(self, output: Tensor) -> Tensor:
        return output.mT if self.channels_first else output

    def _check_first_batch(self, lips: Lips) -> None:
        """Warn if the output is zero. Only once, since reading a value synchronises with the GPU."""
        if torch.compiler.is_compiling() or not self._is_first_batch or lips.confidence.is_meta:
            return
        self._is_first_batch = False
        if not torch._C._are_functorch_transforms_active() and lips.confidence.max() < _CONFIDENCE_THRESHOLD:
            warnings.warn(
                "VisualFrontend found no lips in its first batch, so its output is nearly zero. "
                "It takes mouth crops, which `lipspline crop` cuts from whole faces, "
                "and float video must be normalised as its `mean` and `std` specify",
                stacklevel=2,
            )

    def _embed(self, lips: Lips, valid_mask: Tensor) -> Tensor:
        """Return `(B, T, out_dim)` for `lips` and their `valid_mask` `(B, T)`."""
        valid_mask, confidence = valid_mask[..., None], lips.confidence[..., None]
        weights = (confidence + MIN_FRAME_WEIGHT) * valid_mask
        features = lips.features
        if self.encoder is not None:
            times = torch.arange(features.shape[1], device=features.device).expand_as(lips.confidence)
            embeddings = self.encoder(features, times / DEFAULT_FPS, weights[..., 0])
            features = torch.cat([features, embeddings], -1)
        features, standardised = self._standardise(features, weights)

        # Standardising would amplify a resting mouth's jitter to the level of speech, so that is undone.
        pose = sanitise_pose(compute_mouth_pose(lips.outer))
        outline = compute_outline_features(lips.outer, lips.inner, pose)
        movement = self._compute_moments(outline, weights)[1].mean(2, keepdim=True)
        standardised = standardised * (movement / _SPEECH_DEVIATION**2).clamp(MIN_FRAME_WEIGHT, 1).sqrt()

        gate = (confidence / _CONFIDENCE_THRESHOLD).square().clamp(MIN_FRAME_WEIGHT, 1) * valid_mask
        inputs = (gate * torch.cat([standardised, features, confidence], -1)).to(self.mix.weight.dtype)
        context = self.mix(F.gelu(self.context(self._stack_context(inputs))))
        context_gate = self._stack_context(gate).amax(2, keepdim=True).to(context.dtype)  # gates the biases
        output = self.project(inputs[..., : standardised.shape[-1]]) + context_gate * context
        return output.where(valid_mask, 0)

    def _standardise(self, features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return `features` `(B, T, F)` with scale-invariant sizes, and those features standardised."""
        if not self.causal:
            features = normalise_word(features, weights[..., 0], self.feature_names)
        mean, variance = self._compute_moments(features, weights)
        if self.causal:
            scale = mean.clamp_min(1).where(self.is_size, 1)
            features, mean, variance = features / scale, mean / scale, variance / scale.square()
        return features, (features - mean) * (variance + _MIN_DEVIATION**2).rsqrt()

    def _compute_moments(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of `values` `(B, T, K)` under `weights` `(B, T, 1)`.

        They are `(B, 1, K)`, over the clip; or if causal `(B, T, K)`, over each frame's causal window.
        """
        if not self.causal:
            weights = weights / weights.sum(1, keepdim=True).clamp_min(MIN_FRAME_WEIGHT)
            mean = (weights * values).sum(1, keepdim=True)
            return mean, (weights * (values - mean).square()).sum(1, keepdim=True)
        total = _sum_causal_window(weights).clamp_min(MIN_FRAME_WEIGHT)
        mean = _sum_causal_window(weights * values) / total
        mean_square = _sum_causal_window(weights * values.square()) / total
        return mean, (mean_square - mean.square()).clamp_min(0)

    def _stack_context(self, values: Tensor) -> Tensor:
        """Concatenate each frame of `values` `(B, T, K)` with its neighbours: `(B, T, 5 × K)`."""
        # Conv1d would select its algorithm by size, and so recompile.
        look_ahead = 0 if self.causal else _CONTEXT_FRAMES // 2
        padded = F.pad(values, (0, 0, _CONTEXT_FRAMES - 1 - look_ahead, look_ahead))
        return torch.cat([padded.narrow(1, lag, values.shape[1]) for lag in range(_CONTEXT_FRAMES)], -1)


def _sum_causal_window(values: Tensor) -> Tensor:
    """Sum `values` `(B, T, K)` over the `_CAUSAL_WINDOW_FRAMES` frames that end at each frame."""
    return F.pad(values, (0, 0, _CAUSAL_WINDOW_FRAMES - 1, 0)).unfold(1, _CAUSAL_WINDOW_FRAMES, 1).sum(3)


def _check_normalisation(mean: float | Sequence[float], std: float | Sequence[float]) -> Sequence[Tensor]:
    means, stds = (torch.as_tensor(values, dtype=torch.float32).flatten() for values in (mean, std))
    if len(means) not in (1, 3) or not means.isfinite().all():
        raise InputError(f"mean: expected 1 or 3 finite numbers, got {mean!r}")
    if len(stds) not in (1, 3) or not (stds.isfinite() & (stds > 0)).all():
        raise InputError(f"std: expected 1 or 3 numbers above 0, got {std!r}")
    return [values.clone() for values in torch.broadcast_tensors(means, stds)]
