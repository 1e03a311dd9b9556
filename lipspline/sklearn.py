"""`LipReader` as a scikit-learn classifier. This is the only module that needs scikit-learn."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from lipspline.checks import check_positive
from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.entry import Entry
from lipspline.data.features import FeatureSet
from lipspline.data.storage.paths import normalise_name
from lipspline.errors import InputError
from lipspline.pipeline.feature_cache import measure_cached
from lipspline.pipeline.locate import FaceChoice, Framing
from lipspline.pipeline.sources import to_source
from lipspline.reader.inputs import NO_VIDEO
from lipspline.reader.lip_reader import LipReader


class LipClassifier(ClassifierMixin, BaseEstimator):
    """Names the word in each sample. If `y` has the label "_ignore", that is the answer for "no match".

    `X` is a `FeatureSet`, or a list or array of one of these kinds of sample:

    - clips: paths, entries of a corpus, or uint8 frames `(T, C, H, W)`. A process tracks each whole clip
      once, however many folds and candidates it is in;
    - float sequences `(T, F)` of your own features, of any lengths;
    - feature sets of one clip each, as `features.select([index])` gives them.

    `fps` is the frame rate of arrays: by default 25, or after `fit` that of the training clips. The other
    arguments are those of `LipReader`. Its `options` are parameters too, so a grid can name them.

    Attributes:
        classes_: the labels, sorted; the order of the columns of `predict_proba`.
        reader_: the fitted `LipReader`, whose words are the labels as text.
    """

    def __init__(
        self,
        recipe: str = "default",
        classifier: str | None = None,
        *,
        fps: float | None = None,
        shape_models: str | Path | None = None,
        framing: Framing = "auto",
        detector: str | Path | None = None,
        device: str | None = None,
        face: FaceChoice = "speaker",
        **options: Any,
    ) -> None:
        self.recipe, self.classifier, self.fps, self.shape_models = recipe, classifier, fps, shape_models
        self.framing, self.detector, self.device, self.face = framing, detector, device, face
        self._options = options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(
            tags.input_tags,
            one_d_array=True,
            two_d_array=False,
            three_d_array=True,
            string=True,
            allow_nan=True,
        )
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | self._options

    def set_params(self, **params: Any) -> Self:
        """A name that is no argument of the constructor is passed to `LipReader`; `fit` checks it."""
        argument_names = super().get_params(deep=False)
        for name, value in params.items():
            if name in argument_names:
                setattr(self, name, value)
            else:
                self._options[name] = value
        return self

    def fit(self, X: Any, y: Any, speakers: Sequence[Any] | None = None) -> Self:
        """Train on the samples `X` and their labels `y`. With `speakers`, each speaker gets a model."""
        labels = column_or_1d(y)
        check_classification_targets(labels)
        # A grid made with NumPy holds NumPy scalars, which a model file cannot store.
        params = self.get_params()
        params.update({name: value.item() for name, value in params.items() if isinstance(value, np.generic)})
        del params["fps"]
        reader = LipReader(**params)
        features = self._load_features(X, reader)
        entries = tuple(replace(entry, split=None) for entry in features.entries)  # The caller splits.
        reader.fit(replace(features, entries=entries), labels, speakers)
        classes = np.unique(labels)
        if len(reader.words) + any(map(_is_ignore_label, classes)) != len(classes):
            raise InputError("y: some labels differ only in case, in spaces or in how an accent is stored")
        self.reader_, self.classes_, self.n_features_in_ = reader, classes, len(features.feature_names)
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Log probabilities `(N, classes)`. Without "_ignore", they assume that a sample is a known word."""
        check_is_fitted(self)
        recognizer = self.reader_.recognizer
        features = self.reader_.prepare_features(self._load_features(X, self.reader_))
        log_probabilities = recognizer.predict_log_proba(features).double().log_softmax(1)
        if any(map(_is_ignore_label, self.classes_)):
            best = torch.tensor([answer.probability for answer in recognizer.predict(features, refuse=False)])
            known = (best / log_probabilities.amax(1).exp()).clamp(0, 1)[:, None]
            log_probabilities = torch.cat([log_probabilities + known.log(), torch.log1p(-known)], 1)
        return log_probabilities[:, self._get_word_indices()].numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities `(N, classes)`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The label `(N,)` that `reader_.predict` gives each sample."""
        check_is_fitted(self)
        refuse = any(map(_is_ignore_label, self.classes_))
        predictions = self.reader_.predict(self._load_features(X, self.reader_), refuse)
        words = [*self.reader_.words, None]
        class_indices = {words[index]: position for position, index in enumerate(self._get_word_indices())}
        return self.classes_[[class_indices[prediction.word] for prediction in predictions]]

    def _get_word_indices(self) -> list[int]:
        """Each class's index in the reader's words; -1 for "_ignore"."""
        get_word_ids = self.reader_.recognizer.get_word_ids
        return [
            -1 if _is_ignore_label(x) else get_word_ids([normalise_name(str(x))])[0] for x in self.classes_
        ]

    def _load_features(self, samples: Any, reader: LipReader) -> FeatureSet:
        """The features of `samples`, in any of the forms of `X`."""
        if self.fps is not None:
            check_positive("fps", self.fps)
            reader.extractor.fps = float(self.fps)
        if isinstance(samples, FeatureSet):
            return samples
        if isinstance(samples, str | Path) or not len(samples):
            raise InputError("X: expected a list of one or more clips or feature sequences")
        samples = list(samples)
        kinds = set(map(_get_sample_kind, samples))
        if len(kinds) > 1:
            raise InputError(f"X: expected samples of one kind, received {' and '.join(sorted(kinds))}")
        if kinds == {"feature sets"}:
            if any(len(sample) != 1 or sample.settings != samples[0].settings for sample in samples):
                raise InputError("X: each feature set must hold one clip, and all must be extracted alike")
            return FeatureSet.join(samples)
        if kinds == {"sequences"}:
            times = [np.arange(len(sample)) / reader.extractor.fps for sample in samples]
            return FeatureSet.from_sequences(samples, [""] * len(samples), times=times)
        if not reader.reads_video:
            raise InputError(NO_VIDEO, "X")
        sources = [to_source(sample, reader.extractor.fps) for sample in samples]
        entries = [x if isinstance(x, Entry) else Entry(Path(f"clip {n}")) for n, x in enumerate(sources, 1)]
        if any(entry.start or entry.end for entry in entries):  # A cut needs its recording's context.
            return reader.extractor.extract(entries)
        return reader.extractor.feature_set(measure_cached(reader.extractor, sources), entries)


def _is_ignore_label(label: Any) -> bool:
    return normalise_name(str(label)).casefold() == IGNORE_LABEL


def _get_sample_kind(sample: Any) -> str:
    if isinstance(sample, FeatureSet):
        return "feature sets"
    if not isinstance(sample, np.ndarray | torch.Tensor):
        return "sequences" if isinstance(sample, list) else "clips"
    is_landmarks = sample.ndim == 3 and torch.as_tensor(sample[:0]).dtype != torch.uint8
    return "sequences" if sample.ndim < 3 or is_landmarks else "clips"
