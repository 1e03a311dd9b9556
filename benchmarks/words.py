"""Throughput of the word models beside scikit-fda, hmmlearn and pomegranate.

    python benchmarks/words.py [--quick]

The data are synthetic, of the size of Wang's corpus.
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from reporting import DEVICE, ON_GPU, Rows, measure_definition, print_timings, timing_row
from torch import Tensor

from lipspline.experiments.timing import Timing, time_function
from lipspline.words.endpoints import normalise_time
from lipspline.words.papers.em import fit_splines
from lipspline.words.papers.hmm import HMMClassifier
from lipspline.words.sequences import make_sequences
from lipspline.words.statistics import Statistics, compute_curve_statistics
from lipspline.words.training import gather_members

SPEAKERS, SPLITS, WORDS, TAKES, FRAMES, FEATURES = 8, 100, 10, 20, 30, 7
TRAIN_TAKES, EM_ITERATIONS = 10, 30
STATES, MIXTURES, HMM_ITERATIONS = 6, 2, 20


def make_speaker_clips() -> tuple[Tensor, Tensor]:
    """One speaker's features (200, 30, 7), a smooth curve a word plus variation, and their labels."""
    labels = torch.arange(WORDS * TAKES) % WORDS
    curves = torch.randn(WORDS, FRAMES, FEATURES)[labels] + 0.5 * torch.randn(len(labels), FRAMES, FEATURES)
    features = curves.cumsum(1) / 4 + 0.1 * torch.randn_like(curves)
    return features.to(DEVICE), labels.to(DEVICE)


def sample_splits(splits: int, train_takes: int) -> Tensor:
    return (torch.rand(splits, TAKES, WORDS).argsort(1) < train_takes).flatten(1).to(DEVICE)


def compute_roofline_seconds(curves: Statistics) -> float:
    """The minimum time for the EM kernel: its multiply-adds or its reads, at the GPU's peak rates."""
    gpu = torch.cuda.get_device_properties(DEVICE)
    size = curves.cross.shape[-1]
    multiply_adds = curves.energy.numel() * (size * size * (size + 3) / 2 + 3 * (size + 1) * (size + 2) / 2)
    lanes = gpu.multi_processor_count * (64 if (gpu.major, gpu.minor) <= (8, 0) else 128)
    bandwidth = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    reads = sum(x.nbytes for x in curves)
    passes = EM_ITERATIONS if reads > gpu.L2_cache_size else 1
    return max(EM_ITERATIONS * multiply_adds / (lanes * gpu.clock_rate * 1e3), passes * reads / bandwidth)


def time_scikit_fda(features: Tensor, labels: Tensor, size: int) -> tuple[float, Timing]:
    """Return scikit-fda's curve-steps a second on one word and feature, and its timing."""
    from skfda import FDataIrregular
    from skfda.representation.basis import BSplineBasis
    from skfda.representation.conversion import EMMixedEffectsConverter

    values = features[labels == 0][:TRAIN_TAKES, :, 0].double().cpu().numpy()
    grid = np.tile(np.linspace(0, 1, FRAMES), TRAIN_TAKES)
    data = FDataIrregular(np.arange(TRAIN_TAKES) * FRAMES, grid, values.ravel())
    converter = EMMixedEffectsConverter(BSplineBasis((0, 1), n_basis=size, order=4))
    timing = time_function(lambda: converter.fit(data, maxiter=EM_ITERATIONS, rtol=0))
    return TRAIN_TAKES * converter.result_.nit / timing.median, timing


def time_em(features: Tensor, labels: Tensor, train: Tensor, size: int, gpu_target: str, quick: bool) -> Rows:
    statistics, _ = compute_curve_statistics(normalise_time(make_sequences(features)), 4, size - 4)
    members = gather_members(labels, train, WORDS)
    curves = Statistics(*map(members.gather, statistics))
    steps = curves.energy.numel() * EM_ITERATIONS

    eager = measure_definition(lambda: fit_splines(curves, EM_ITERATIONS), repeats=9)
    rate = steps / eager.median
    versus, goal = "", "5,000× on 2 cores" if size == 5 else ""
    if not quick:
        peer_rate, peer = time_scikit_fda(features, labels, size)
        versus = f"{rate / peer_rate:,.0f}× scikit-fda"
        yield timing_row(f"EM k={size}, scikit-fda", f"{peer_rate:,.0f} curve-steps/s", peer)
    yield timing_row(f"EM k={size}, eager", f"{rate / 1e6:,.1f} M curve-steps/s", eager, versus, goal)
    if ON_GPU:
        fused = time_function(lambda: fit_splines(curves, EM_ITERATIONS), DEVICE)
        fraction = compute_roofline_seconds(curves) / fused.median
        result = f"{eager.median / fused.median:.0f}× eager, {fraction:.0%} of roofline"
        rate_text = f"{steps / fused.median / 1e9:.1f} G curve-steps/s"
        yield timing_row(f"EM k={size}, kernel", rate_text, fused, result, f"{gpu_target} and 20× on an H100")


def make_hmm_peers(clips: Tensor) -> dict[str, Callable[[], object]]:
    """Training one word's model on `clips` (n, T, D), from the same start in each library."""
    threads = torch.get_num_threads()
    from hmmlearn.hmm import GMMHMM
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel
    from pomegranate.hmm import DenseHMM

    torch.set_num_threads(threads)  # importing pomegranate changes it
    start = np.eye(STATES)[0]
    transitions = 0.8 * np.eye(STATES) + 0.2 * np.eye(STATES, k=1)
    transitions[-1, -1] = 1
    centres = clips.unflatten(1, (STATES, -1)).mean((0, 2)).cpu()
    means = centres[:, None] + torch.linspace(-0.1, 0.1, MIXTURES)[:, None]
    rows = clips.flatten(0, 1).double().cpu().numpy()

    def fit_hmmlearn() -> object:
        model = GMMHMM(
            STATES, MIXTURES, n_iter=HMM_ITERATIONS, tol=-np.inf, init_params="", covars_weight=0.01
        )
        model.startprob_, model.transmat_ = start, transitions.copy()
        model.means_, model.covars_ = means.double().numpy(), np.ones(means.shape)
        model.weights_ = np.full((STATES, MIXTURES), 1 / MIXTURES)
        return model.fit(rows, [FRAMES] * len(clips))

    def fit_pomegranate() -> object:
        normal = partial(Normal, covariance_type="diag", min_cov=0.01, inertia=0.01)
        states = [
            GeneralMixtureModel(
                [normal(m.clone(), torch.ones_like(m)) for m in state], [1 / MIXTURES] * MIXTURES
            )
            for state in means
        ]
        edges, starts = torch.tensor(transitions).float(), torch.tensor(start).float()
        model = DenseHMM(states, edges, starts, max_iter=HMM_ITERATIONS).to(DEVICE)
        for _ in range(HMM_ITERATIONS):  # its `fit` would stop early
            model.summarize(clips)
            model.from_summaries()
        return model

    return {"hmmlearn": fit_hmmlearn, "pomegranate": fit_pomegranate}


def time_hmm(features: Tensor, labels: Tensor, train: Tensor, quick: bool) -> Rows:
    classifier = HMMClassifier(STATES, MIXTURES, deltas=True, rounds=HMM_ITERATIONS)
    timing = time_function(lambda: classifier.fit(features, labels, train=train), DEVICE, repeats=3)
    rate = len(train) * WORDS / timing.median
    yield timing_row("HMM training", f"{rate:,.0f} models/s", timing)
    if quick:
        return

    clips = features[labels == 0][:TRAIN_TAKES]
    clips = torch.cat([clips, clips.diff(dim=1, prepend=clips[:, :1])], -1)
    targets = {"hmmlearn": "100× on 2 cores", "pomegranate": "5× on one GPU"}
    for name, work in make_hmm_peers(clips).items():
        peer = time_function(work, DEVICE, repeats=3)
        result = f"ours is {rate * peer.median:,.0f}×"
        yield timing_row(
            f"HMM training, {name}", f"{1 / peer.median:,.1f} models/s", peer, result, targets[name]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke test: one split, and no peers")
    quick = parser.parse_args().quick
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    torch.manual_seed(0)
    features, labels = make_speaker_clips()
    train = sample_splits(1 if quick else SPEAKERS * SPLITS if ON_GPU else SPLITS, TRAIN_TAKES)
    rows = [*time_em(features, labels, train, 5, "10 G", quick)]
    rows += time_em(features, labels, train, 9, "4 G", quick)
    rows += time_hmm(features, labels, train, quick)
    print_timings(rows)


if __name__ == "__main__":
    main()
