"""The peers' word models. Each learns from `train` and its `labels`, and returns the labels of `test`.

Clips are `(T, F)` arrays of any length.
"""

import logging

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier
from hmmlearn.hmm import GaussianHMM
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

ROCKET_FRAMES, SVM_FRAMES, STATES, EDGE_COMPONENTS = 32, 12, 6, 30
PRIOR_FRAMES = 3  # of unit variance in each state, or few clips give variances near 0

Clips = list[np.ndarray]


def resampled(clips: Clips, frames: int) -> np.ndarray:
    """`(N, F, frames)` by linear interpolation."""

    def resample_clip(clip: np.ndarray) -> np.ndarray:
        positions = np.linspace(0, len(clip) - 1, frames)
        return clip.T @ np.maximum(0, 1 - np.abs(positions - np.arange(len(clip))[:, None]))

    return np.stack(list(map(resample_clip, clips)))


def _transform_frames(transform: PCA | StandardScaler, train: Clips, test: Clips) -> tuple[Clips, Clips]:
    """Both sets through a `transform` of frames that is fitted on `train`."""
    frames = transform.fit(np.concatenate(train)).transform(np.concatenate(train + test))
    clips = np.split(frames, np.cumsum([len(clip) for clip in train + test])[:-1])
    return clips[: len(train)], clips[len(train) :]


def project_on_principal_components(train: Clips, test: Clips) -> tuple[Clips, Clips]:
    return _transform_frames(PCA(EDGE_COMPONENTS, svd_solver="covariance_eigh"), train, test)


def minirocket(train: Clips, labels: np.ndarray, test: Clips, threads: int = 1) -> np.ndarray:
    model = MiniRocketClassifier(n_jobs=threads, random_state=0)
    return model.fit(resampled(train, ROCKET_FRAMES), labels).predict(resampled(test, ROCKET_FRAMES))


def classify_by_svm(train: Clips, labels: np.ndarray, test: Clips) -> np.ndarray:
    train_vectors, test_vectors = (
        resampled(clips, SVM_FRAMES).reshape(len(clips), -1)
        for clips in _transform_frames(StandardScaler(), train, test)
    )
    return SVC(C=10).fit(train_vectors, labels).predict(test_vectors)


def _fit_word_hmm(clips: Clips) -> GaussianHMM:
    """Left to right, started from equal parts of each clip. The transitions follow from the mean length."""
    frames = np.concatenate(clips)
    states = np.concatenate([np.arange(len(clip)) * STATES // len(clip) for clip in clips])
    model = GaussianHMM(
        STATES,
        n_iter=10,
        params="mc",
        init_params="",
        covars_prior=PRIOR_FRAMES,
        covars_weight=1 + PRIOR_FRAMES,
    )
    model.startprob_ = np.eye(STATES)[0]
    exit_probability = min(0.5, STATES * len(clips) / len(frames))
    model.transmat_ = (1 - exit_probability) * np.eye(STATES) + exit_probability * np.eye(STATES, k=1)
    model.transmat_[-1, -1] = 1
    model.means_ = np.stack([frames[states == state].mean(0) for state in range(STATES)])
    model.covars_ = np.ones_like(model.means_)
    return model.fit(frames, [len(clip) for clip in clips])


def classify_by_hmm(train: Clips, labels: np.ndarray, test: Clips) -> np.ndarray:
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)  # it warns of every model with few frames
    with_deltas = ([np.hstack([c, np.gradient(c, axis=0)]) for c in clips] for clips in (train, test))
    train, test = _transform_frames(StandardScaler(), *with_deltas)
    words = np.unique(labels)
    models = [_fit_word_hmm([train[clip] for clip in np.flatnonzero(labels == word)]) for word in words]
    return words[[np.argmax([model.score(clip) for model in models]) for clip in test]]


MODELS = {"MiniRocket": minirocket, "SVM": classify_by_svm, "HMM": classify_by_hmm}
