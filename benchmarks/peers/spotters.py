"""Off-the-shelf word spotting on DCT features: MiniRocket in a sliding window, and subsequence DTW.

Each gives candidates (score, word, start, end) for a recording, of which the caller keeps the best.
"""

import numpy as np
from aeon.transformations.collection.convolution_based import MiniRocket
from dtaidistance.subsequence.dtw import subsequence_alignment
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lipspline.data.video import read_clip
from peers.features import centre_mouth, compute_dct_coefficients
from peers.models import ROCKET_FRAMES, resampled

FPS, STEP = 30, 3  # frames between windows
MATCHES = 3  # of each training clip in a recording


def compute_frame_features(path):
    return compute_dct_coefficients(centre_mouth(read_clip(path).frames.float().mean(1)))


def _centred(clips):
    return [clip - clip.mean(0) for clip in clips]


def sliding_minirocket(clips, words):
    steps = (
        MiniRocket(random_state=0),
        StandardScaler(with_mean=False),
        RidgeClassifierCV(np.logspace(-3, 3, 10)),
    )
    model = make_pipeline(*steps).fit(resampled(_centred(clips), ROCKET_FRAMES), np.array(words))
    lengths = np.percentile(list(map(len, clips)), [20, 50, 80]).astype(int)

    def spot(recording):
        spans = [(first, first + n) for n in lengths for first in range(0, len(recording) - n, STEP)]
        windows = _centred([recording[first:stop] for first, stop in spans])
        scores = model.decision_function(resampled(windows, ROCKET_FRAMES))
        best = zip(scores.max(1), model.classes_[scores.argmax(1)], spans, strict=True)
        return [(score, word, first / FPS, stop / FPS) for score, word, (first, stop) in best]

    return spot


def subsequence_dtw(clips, words):
    """On changes from frame to frame, as a word's level differs between takes."""
    templates = [np.gradient(clip, axis=0).astype(float) for clip in clips]

    def spot(recording):
        changes, found = np.gradient(recording, axis=0).astype(float), []
        for template, word in zip(templates, words, strict=True):
            for match in subsequence_alignment(template, changes, use_c=True).kbest_matches(MATCHES):
                first, last = match.segment
                found.append(
                    (-match.distance / np.linalg.norm(template), word, first / FPS, (last + 1) / FPS)
                )
        return found

    return spot


SPOTTERS = {"Sliding MiniRocket": sliding_minirocket, "Subsequence DTW": subsequence_dtw}
