"""The interface that all word classifiers share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from lipspline.checks import check_shape
from lipspline.errors import InputError
from lipspline.precision import disable_autocast
from lipspline.words.sequences import FeatureSequence, make_sequences
from lipspline.words.training import Moments, Training, compute_clip_moments, gather_members

LOG_ZERO = -1e30  # a log probability of zero that keeps sums and gradients finite


class Summaries(NamedTuple):
    """A classifier's sufficient statistics of N clips. They do not depend on the training set."""

    moments: Moments
    model_input: Any  # a named tuple of tensors (N, ...)


class WordClassifier(nn.Module):
    """Scores clips against C words, for one training set or for S splits of it at once.

    A subclass passes its arguments to this constructor, and implements `_summarise`, `_fit` (which saves its
    results with `_store`), `_score` and `estimate_split_bytes`, and `_adapt` if it can. These run outside
    autocast in float32 or float64, and all but the first see a leading split dimension.

    Wherever a method takes features, it also takes the result of `summarise` in their place.
    """

    trainable: ClassVar[tuple[str, ...]] = ()  # the stored tensors that are valid at any value

    has_word: Tensor  # (C,) bool, or (S, C) after a fit with `train`
    input_template: Tensor  # (F,) zeros, which follow `.to()`

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options
        self.register_buffer("input_template", torch.zeros(0))
        self.register_state_dict_post_hook(_record_trainability)

    def summarise(self, clips: FeatureSequence) -> Summaries:
        """Compute statistics of `clips` that serve any number of fits and scores."""
        with disable_autocast(clips.features):
            return Summaries(compute_clip_moments(clips), self._summarise(clips))

    def fit(
        self,
        features: Tensor | Summaries,
        labels: Tensor,
        lengths: Tensor | None = None,
        *,
        times: Tensor | None = None,
        weights: Tensor | None = None,
        train: Tensor | None = None,
        speakers: Tensor | None = None,
    ) -> Self:
        """Fit to `features` (N, T, F) with `labels` (N,) from 0 to C - 1, on the features' device.

        Args:
            lengths: (N,) frames of each clip; later frames are padding.
            times: (N, T) seconds, ascending; 25 frames a second by default.
            weights: (N, T) in [0, 1]. Frames of weight 0, or with a NaN feature, are left out.
            train: (S, N) bool. Fits S models at once, each to its True clips alone.
            speakers: (N,) int64, for the classifiers that use them.
        """
        clips = features
        if not isinstance(clips, Summaries):
            clips = self.summarise(make_sequences(clips, lengths, times, weights))
        training = _check_training(clips, labels, train, speakers)
        with disable_autocast(clips.moments.means):
            self._fit(clips, training)
        has_word = training.members.valid_mask.any(-1)
        self._store(has_word=has_word[0] if train is None else has_word)
        self._store(input_template=torch.zeros_like(clips.moments.means[0]))
        return self

    def forward(
        self,
        features: Tensor | Summaries,
        lengths: Tensor | None = None,
        *,
        times: Tensor | None = None,
        weights: Tensor | None = None,
        test: Tensor | None = None,
    ) -> Tensor:
        """Log scores of `features` (B, T, F): (B, C), or (S, B, C) after a fit with `train`.

        A word that had no training clip scores `LOG_ZERO`. With `test` (S, M), int64, each split scores
        only the M clips that its row indexes: (S, M, C).
        """
        return self._apply_scorer(self._score, features, lengths, times, weights, test)

    def adapt(
        self,
        features: Tensor | Summaries,
        labels: Tensor,
        lengths: Tensor | None = None,
        *,
        times: Tensor | None = None,
        weights: Tensor | None = None,
        train: Tensor | None = None,
    ) -> Self:
        """Move the fitted model toward a new speaker's clips (MAP), in place. Not every word needs a clip.

        The arguments are those of `fit`. Without `train`, every split adapts to all the clips.
        """
        clips = self._check_input(features, lengths, times, weights)
        clips = clips if isinstance(clips, Summaries) else self.summarise(clips)
        (split_count, class_count), means = torch.atleast_2d(self.has_word).shape, clips.moments.means
        if train is None:
            train = means.new_ones((split_count, len(means)), dtype=torch.bool)
        check_shape("train", train, (split_count, len(means)))
        with torch.no_grad(), disable_autocast(means):
            self._adapt(clips.model_input, _check_training(clips, labels, train, None, class_count))
        return self

    def make_trainable(self) -> Self:
        """Convert the `trainable` tensors to parameters. Scores do not change.

        From then on `fit`, `adapt` and `load_state_dict` write into those same parameters, so an optimiser
        keeps them. Those of an unfitted classifier are empty until then.
        """
        for name in self.trainable:
            if name not in self._parameters:
                setattr(self, name, nn.Parameter(getattr(self, name, self.input_template).detach().clone()))
        return self

    def get_layout(self) -> dict[str, Any]:
        """Return the dtype and shape of each fitted tensor, in JSON types, for `allocate`."""
        return {name: [str(value.dtype), list(value.shape)] for name, value in self.state_dict().items()}

    def allocate(self, layout: Mapping[str, Any]) -> Self:
        """Create zero tensors of a `layout`, for loaders that bypass `load_state_dict` (transformers')."""
        for name, (dtype_name, shape) in layout.items():
            dtype = getattr(torch, dtype_name.removeprefix("torch."))
            self._store(**{name: self.input_template.new_zeros(shape, dtype=dtype)})
        return self

    def estimate_split_bytes(
        self, clips: int, frames: int, features: int, classes: int, train_clips: int
    ) -> int:
        """Estimate one split's peak memory to fit `train_clips` clips and score `clips`."""
        raise NotImplementedError

    def _summarise(self, clips: FeatureSequence) -> Any:
        raise NotImplementedError

    def _fit(self, clips: Summaries, training: Training) -> None:
        raise NotImplementedError

    def _score(self, summary: Any, test: Tensor | None) -> Tensor:
        """(S, B, C) log scores of the clips that `gather_for_splits` picks by `test`."""
        raise NotImplementedError

    def _adapt(self, summary: Any, training: Training) -> None:
        raise InputError(f"{type(self).__name__}: this classifier cannot be adapted; train a new one")

    def _store(self, **tensors: Tensor) -> None:
        """Store fitted tensors as buffers, with their autograd history, or in the parameters of that name."""
        for name, tensor in tensors.items():
            if (parameter := self._parameters.get(name)) is None:
                self.register_buffer(name, tensor.contiguous())
            else:
                parameter.grad = None
                parameter.data = tensor.detach().clone(memory_format=torch.contiguous_format)

    def _apply_scorer(
        self,
        score: Callable[[Any, Tensor | None], Tensor],
        features: Tensor | Summaries,
        lengths: Tensor | None = None,
        times: Tensor | None = None,
        weights: Tensor | None = None,
        test: Tensor | None = None,
    ) -> Tensor:
        """Check the input, and finish the (S, B, C, ...) result of `score` as `forward` describes."""
        clips = self._check_input(features, lengths, times, weights)
        if test is not None:
            split_count = len(torch.atleast_2d(self.has_word))
            if test.dtype != torch.int64 or test.ndim != 2 or len(test) != split_count:
                actual = f"{test.dtype} of {tuple(test.shape)}"
                raise InputError(f"test: expected int64 of shape ({split_count}, clips), got {actual}")
            test = test.to(self.has_word.device)
        with disable_autocast(self.has_word):
            scores = score(
                clips.model_input if isinstance(clips, Summaries) else self._summarise(clips), test
            )
        has_word = self.has_word.reshape(len(scores), 1, -1, *[1] * (scores.ndim - 3))
        scores = scores.where(has_word, LOG_ZERO)
        return scores[0] if self.has_word.ndim == 1 else scores

    def _check_input(
        self, features: Tensor | Summaries, *frame_arguments: Tensor | None
    ) -> FeatureSequence | Summaries:
        if self.input_template.shape[0] == 0:
            raise InputError(f"{type(self).__name__}: not fitted; call fit or load_state_dict first")
        if isinstance(features, Summaries):
            return features
        lengths, times, weights = frame_arguments
        clips = make_sequences(features, lengths, times, weights, self.input_template.dtype)
        check_shape("features", features, (*features.shape[:2], len(self.input_template)))
        return clips

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        # Shapes depend on the training data, so allocate each tensor before torch copies into it.
        device = self.input_template.device
        for key, saved in state_dict.items():
            name = key.removeprefix(prefix)
            is_member = key.startswith(prefix) and "." not in name
            if is_member and getattr(getattr(self, name, None), "shape", None) != saved.shape:
                self._store(**{name: torch.empty_like(saved, device=device)})
        if metadata.get("trainable"):
            self.make_trainable()
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        # A fit to features that need gradients leaves history on the buffers, which deepcopy rejects.
        buffers = {name: value if value is None else value.detach() for name, value in self._buffers.items()}
        return {**super().__getstate__(), "_buffers": buffers}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


def _record_trainability(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Record in a state dict's metadata, which `torch.save` keeps, that it holds parameters."""
    metadata["trainable"] = bool(module._parameters)


def gather_for_splits(values: Tensor, test: Tensor | None) -> Tensor:
    """Per-clip `values` (B, ...) as (S, M, ...) at `test` (S, M), or as (1, B, ...) for all splits alike."""
    return values[None] if test is None else values[test]


def _check_training(
    clips: Summaries, labels: Tensor, train: Tensor | None, speakers: Tensor | None, class_count: int = 0
) -> Training:
    clip_count = len(clips.moments.frames)
    device = clips.moments.frames.device
    if clip_count == 0:
        raise InputError("features: there are no clips to fit")
    check_shape("labels", labels, (clip_count,))
    check_shape("speakers", speakers, (clip_count,))
    if labels.is_floating_point():
        raise InputError(f"labels: expected whole numbers, got {labels.dtype}")
    min_label, max_label = int(labels.min()), int(labels.max())
    class_count = class_count or max_label + 1
    if min_label < 0 or max_label >= class_count:
        raise InputError(f"labels: expected 0 to {class_count - 1}, got {min_label} to {max_label}")
    if train is None:
        train = torch.ones(1, clip_count, dtype=torch.bool, device=device)
    if train.dtype != torch.bool or train.shape[1:] != (clip_count,) or len(train) == 0:
        raise InputError(
            f"train: expected bool of shape (splits, {clip_count}), got {train.dtype} of {tuple(train.shape)}"
        )
    labels = labels.to(device, torch.int64)
    train = train.to(device) & (clips.moments.frames[:, 0] > 0)
    if not train.any():
        raise InputError("features: no training clip has a usable frame")
    speakers = None if speakers is None else speakers.to(device)
    return Training(labels, train, gather_members(labels, train, class_count), speakers)
