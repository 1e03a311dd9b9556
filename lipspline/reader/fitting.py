"""Training a `WordModel` on labelled segments: the classifier, the scorers, and a held-out calibration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.features import FeatureSet
from lipspline.errors import InputError
from lipspline.reader.batching import (
    Examples,
    get_normalised_names,
    iter_batches,
    subsample_per_label,
    summarise_batches,
)
from lipspline.reader.segments import (
    Context,
    choose_padding,
    estimate_frame_shift,
    find_adjoining,
    is_running_speech,
    move_segments,
    read_context,
    refine_windows,
    summarise_curves,
)
from lipspline.search.background import (
    compute_held_out_means,
    find_clusters,
    find_unlabelled_examples,
    sample_background,
)
from lipspline.search.decision import (
    Calibration,
    Detector,
    WordModel,
    fit_floor,
    fit_gain,
    load_weights,
    make_fillers,
)
from lipspline.search.frames import Lattice, Spans, fit_window_curves, make_lattice
from lipspline.search.spans import embed_windows, fit_span_scorer, make_embedding, reconstruct_word_curves
from lipspline.search.states import fit_frame_scorer
from lipspline.words.chunks import concatenate_fields, index_fields
from lipspline.words.classifier import LOG_ZERO, WordClassifier
from lipspline.words.default.warped import WarpedSplineClassifier
from lipspline.words.training import Training, gather_members, make_inner_folds

FOLD_COUNT = 5
SUPPORT_COUNT, DRAFT_SUPPORT_COUNT = 2400, 600  # The second is for the models of folds and alignments.
_ENOUGH_HELD_OUT_COUNT = 400  # clips, after which no more folds are fitted
_MAX_CALIBRATION_CLIPS_PER_WORD = 100
_MAX_CLASSIFIER_CLIP_COUNT, _MIN_CLIPS_PER_WORD = 12_000, 20  # The default classifier holds them at once.
_MAX_CONTEXT_CLIP_COUNT = 3000
_CLASS_COUNT = 20  # Clusters of the background fill a smaller vocabulary up to this.
_MIN_CLUSTERED_WINDOW_COUNT = 200
_REJECTED_QUANTILE = 0.05  # of held-out clips, whose models have seen fewer clips than the final one

MakeClassifier = Callable[[], WordClassifier]


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The windows of labelled words, and all that is known to be no word."""

    windows: FeatureSet
    ignored: FeatureSet | None
    frame_shift: float
    padding: float = 0.0  # Seconds that a window adds at each end of its segment.
    is_running: bool = False
    context: Context | None = None  # Of a sample of `windows`. None for cut clips.
    context_labels: Tensor | None = None

    @property
    def has_background(self) -> bool:
        return self.context is not None and 2 * int(self.context.has_context.sum()) >= len(
            self.context.has_context
        )

    def make_lattice(self, log_durations: Tensor) -> Lattice:
        names = get_normalised_names(self.windows)
        return make_lattice(log_durations.exp(), self.frame_shift, names, self.is_running)


def _drop_duplicates(features: FeatureSet) -> FeatureSet:
    """A clip that is listed twice would be tested against itself, and make the probabilities too high."""
    indices = {
        key: index for index, key in enumerate(zip(features.digests, features.labels.tolist(), strict=True))
    }
    return features if len(indices) == len(features) else features.select(sorted(indices.values()), True)


def make_training_set(
    features: FeatureSet, make_classifier: MakeClassifier, device: torch.device, should_refine: bool = True
) -> TrainingSet:
    """From segments that each have a word, which may be `IGNORE_LABEL`."""
    features = _drop_duplicates(features)
    is_ignored = torch.tensor([entry.word == IGNORE_LABEL for entry in features.entries])
    if is_ignored.all():
        raise InputError(f"every clip is labelled {IGNORE_LABEL}; expected a word", features.entries[0].name)
    words = features.select(~is_ignored, as_background=True)
    ignored = features.select(is_ignored, as_background=True) if is_ignored.any() else None
    frame_shift = estimate_frame_shift(words)
    if (words.lengths == words.whole_recordings.lengths[words.recording_indices]).all():
        return TrainingSet(words, ignored, frame_shift)

    sample = subsample_per_label(words.labels, max(1, _MAX_CONTEXT_CLIP_COUNT // len(words.words)))
    context, labels = read_context(words.select(sample), frame_shift, device), words.labels[sample].to(device)
    training_set = TrainingSet(words, ignored, frame_shift, context=context, context_labels=labels)
    if not context.has_context.any():
        return training_set
    is_running = is_running_speech(context, frame_shift)
    padding = choose_padding(words, is_running, frame_shift)
    extensions = round(padding / frame_shift) * context.has_context  # Cut clips among the segments get none.
    recording, start, stop = context.spans
    spans = padded_spans = Spans(recording, start - extensions, stop + extensions)
    if should_refine and isinstance(make_classifier(), WarpedSplineClassifier):
        lattice = training_set.make_lattice(torch.zeros(1))
        # Adjoining words come from an aligner. Moving each by itself would only add errors.
        is_movable = context.has_context & ~(find_adjoining(context.spans) & is_running)
        movable = context._replace(spans=spans, has_context=is_movable)
        spans = refine_windows(movable, labels, lattice, make_classifier)  # type: ignore[arg-type]
    shifts = torch.tensor([[-padding], [padding]]).repeat(1, len(words))
    shifts[:, sample] += frame_shift * (torch.stack(spans[1:]) - torch.stack(padded_spans[1:])).cpu()
    ignored = ignored and move_segments(ignored, -padding, padding)
    context, is_running = context._replace(spans=spans), is_running and training_set.has_background
    return TrainingSet(
        move_segments(words, *shifts), ignored, frame_shift, padding, is_running, context, labels
    )


class Trainer:
    """Fits the parts of a `WordModel` to a training set, or to a subset of its examples."""

    def __init__(
        self, data: TrainingSet, make_classifier: MakeClassifier, device: torch.device, seed: int = 0
    ) -> None:
        self._data, self._make_classifier, self._device, self._seed = data, make_classifier, device, seed
        template, windows = make_classifier(), data.windows
        max_clips_per_word = max(_MIN_CLIPS_PER_WORD, _MAX_CLASSIFIER_CLIP_COUNT // len(windows.words))
        is_default = isinstance(template, WarpedSplineClassifier)
        indices = subsample_per_label(windows.labels, max_clips_per_word if is_default else len(windows))
        sample = windows if len(indices) == len(windows) else windows.select(indices)
        self._speakers = windows.speaker_ids
        model_count = len(sample.speakers) * len(sample.words)
        if len(sample.speakers) < len(windows.speakers) or model_count > _MAX_CLASSIFIER_CLIP_COUNT:
            self._speakers = torch.zeros_like(self._speakers)  # Too many for a model of each.
        self.examples = Examples.of(sample, template, device)._replace(
            speakers=self._speakers[indices].to(device)
        )
        self._ignored = data.ignored and summarise_batches(template, iter_batches(data.ignored, device))

    def fit_classifier(self) -> WordClassifier:
        windows, device = self._data.windows, self._device
        classifier = self.examples.fit(self._make_classifier().to(device))
        if len(self.examples.labels) < len(windows) and isinstance(classifier, WarpedSplineClassifier):
            labels, speakers = windows.labels.to(device), self._speakers.to(device)
            batches = iter_batches(windows, device)
            classifier.refit_means(
                (classifier.summarise(clips), labels[i], speakers[i]) for i, clips in batches
            )
        return classifier

    def fit_model(
        self, classifier: WordClassifier, support_count: int, examples: Examples | None = None
    ) -> WordModel:
        """An uncalibrated model. With `examples`, a subset of `self.examples`, it can only decide clips."""
        data, (summaries, labels, _) = self._data, examples or self.examples
        clips_per_word = len(labels) / int(classifier.has_word.sum())
        calibration = Calibration(
            load_weights(), clips_per_word=clips_per_word, has_background=data.has_background
        )
        if not isinstance(classifier, WarpedSplineClassifier):
            return WordModel(classifier, calibration)
        generator, word_count = torch.Generator().manual_seed(self._seed), classifier.has_word.numel()
        lattice = data.make_lattice(classifier.log_duration[0][classifier.has_word])
        sample = subsample_per_label(labels, max(1, support_count // 2 // word_count))
        curves, labels = index_fields(summaries.model_input, sample), labels[sample]
        embedding, negatives, frame_scorer = make_embedding(classifier), [], None
        if data.context and (
            windows := self._sample_background(data.context, lattice, support_count, generator)
        ):
            frames = data.context.frames
            points, positives = embed_windows(embedding, frames, windows, lattice), embedding.embed(curves)
            is_negative = ~find_unlabelled_examples(windows, points, positives, labels)
            windows, points = index_fields(windows, is_negative), index_fields(points, is_negative)
            if (
                word_count < _CLASS_COUNT
                and len(windows.start) >= _MIN_CLUSTERED_WINDOW_COUNT
                and not examples
            ):
                word_means, _ = compute_held_out_means(positives, labels)
                clusters = find_clusters(windows, points, word_means, _CLASS_COUNT - word_count)
                cluster_curves = fit_window_curves(frames, index_fields(windows, clusters.flatten()), lattice)
                cluster_labels = word_count + torch.arange(len(clusters)).repeat_interleave(clusters.shape[1])
                all_clips = summarise_curves(concatenate_fields([curves, cluster_curves]))
                extended = self._make_classifier().fit(
                    all_clips, torch.cat([labels, cluster_labels.to(labels)])
                )
                embedding = make_embedding(extended)  # type: ignore[arg-type]
                points = embed_windows(embedding, frames, windows, lattice)
            negatives.append(points)
        fillers = make_fillers(classifier, curves)
        if self._ignored:
            step = 1 + 4 * len(self._ignored.model_input.log_duration) // support_count
            curves = concatenate_fields(
                [curves, index_fields(self._ignored.model_input, slice(None, None, step))]
            )
            labels = F.pad(labels, (0, len(curves.log_duration) - len(labels)), value=word_count)
        span_scorer = fit_span_scorer(
            embedding, curves, labels, word_count, negatives, support_count, generator
        )
        if data.is_running and data.context and data.context_labels is not None and not examples:
            frames, spans = data.context.frames, data.context.spans.extend(-lattice.margin)
            frame_scorer = fit_frame_scorer(
                frames, spans, data.context_labels, word_count, support_count, generator
            )
        return WordModel(
            classifier,
            calibration,
            Detector(lattice, span_scorer, frame_scorer, fillers),
        )

    def calibrate(self, model: WordModel) -> WordModel:
        """Set the gain and the rejection thresholds from clips that the models of folds have not seen.

        With several speakers, folds are made both by clip and by speaker, since the model may meet either.
        """
        examples = self.examples.subset(
            subsample_per_label(self.examples.labels, _MAX_CALIBRATION_CLIPS_PER_WORD)
        )
        modes = (False, True) if len(examples.speakers.unique()) > 1 else (False,)
        tests = [test for by_speaker in modes if (test := self._hold_out(examples, by_speaker))]
        calibration = model.calibration
        if tests:
            scores, labels, _ = concatenate_fields(tests)
            is_contested = (scores > LOG_ZERO).sum(1) > 1
            gain = fit_gain(scores[is_contested], labels[is_contested]) if is_contested.any() else 1.0
            calibration = calibration._replace(gain=gain)
        if model.detector is None:
            floors = [fit_floor(test.scores.amax(1)) for test in tests]
            return replace(model, calibration=calibration._replace(floor=min(floors, default=LOG_ZERO)))
        # Held-out clips can only lower the threshold: consecutive takes are more alike than later ones.
        probabilities = [
            test.presence * (calibration.gain * test.scores).softmax(1).amax(1) for test in tests
        ]
        quantiles = [float(values.quantile(_REJECTED_QUANTILE)) for values in probabilities]
        threshold = min([calibration.weights["clip_threshold"], *quantiles])
        return replace(model, calibration=calibration._replace(threshold=threshold))

    def _sample_background(
        self, context: Context, lattice: Lattice, support_count: int, generator: torch.Generator
    ) -> Spans | None:
        windows = sample_background(context.frames, context.spans, lattice, 5 * support_count // 2, generator)
        return windows if len(windows.start) else None

    def _hold_out(self, examples: Examples, by_speaker: bool) -> "_HeldOut | None":
        word_count, results = int(examples.labels.max()) + 1, []
        max_count = _ENOUGH_HELD_OUT_COUNT // FOLD_COUNT if by_speaker else 2 * _ENOUGH_HELD_OUT_COUNT
        for training_indices, validation_indices in _iter_folds(examples, by_speaker):
            clips, labels, _ = examples.subset(
                validation_indices[:: 1 + len(validation_indices) // max_count]
            )
            subset = examples.subset(training_indices)
            model = self.fit_model(
                subset.fit(self._make_classifier().to(self._device)), DRAFT_SUPPORT_COUNT, subset
            )
            scores = F.pad(model.classifier(clips), (0, word_count - model.word_count), value=LOG_ZERO)
            results.append(
                _HeldOut(scores, labels, model.compute_presence(model.decide_clips(clips), "clip"))
            )
            if sum(len(result.labels) for result in results) >= _ENOUGH_HELD_OUT_COUNT:
                break
        return concatenate_fields(results) if results else None


class _HeldOut(NamedTuple):
    scores: Tensor  # (M, C)
    labels: Tensor  # (M,)
    presence: Tensor  # (M,)


def _iter_folds(examples: Examples, by_speaker: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the indices of the clips to fit, and of the held-out clips whose words are among them."""
    _, labels, speakers = examples
    all_mask = torch.ones_like(labels, dtype=torch.bool)[None]
    members = gather_members(labels, all_mask, int(labels.max()) + 1)
    _, held_out = make_inner_folds(Training(labels, all_mask, members, speakers), FOLD_COUNT, by_speaker)
    for indices, valid_mask in zip(*held_out, strict=True):
        training_mask = all_mask[0].index_fill(0, indices[valid_mask], False)
        validation_indices = (~training_mask & torch.isin(labels, labels[training_mask])).nonzero()[:, 0]
        if len(validation_indices):
            yield training_mask.nonzero()[:, 0], validation_indices


def fit_detector_to_means(
    classifier: WarpedSplineClassifier, frame_shift: float, names: tuple[str, ...]
) -> Detector:
    """A detector for a model that does not keep its training clips, from the means of its words."""
    curves, word_count = reconstruct_word_curves(classifier), classifier.has_word.numel()
    labels, generator = (
        torch.arange(word_count, device=curves.coefficients.device),
        torch.Generator().manual_seed(0),
    )
    scorer = fit_span_scorer(
        make_embedding(classifier), curves, labels, word_count, [], SUPPORT_COUNT, generator
    )
    lattice = make_lattice(curves.log_duration.exp(), frame_shift, names, is_dense=False)
    return Detector(lattice, scorer, None, make_fillers(classifier, curves))
