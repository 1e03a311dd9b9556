"""Word accuracy of our recipes and of off-the-shelf pipelines, on the same splits of the real corpora.

    LIPSPLINE_DATA=... python benchmarks/recognition.py --mediapipe .venv-mediapipe/bin/python

The first run takes about 15 minutes on one core. Features and the peers' results are kept in
`build/benchmarks/`. The peers run the first `--peer-splits` of our splits, and errors are compared on those
alone. The best peer is chosen on the test clips, which favours the peers.
"""

import argparse
import functools
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from corpora import CASES, CORPORA, Case, list_corpus_clips, load_corpus_features, make_synthetic_features
from matplotlib.figure import Figure
from peers.features import list_feature_kinds
from reporting import print_table

from lipspline import FeatureSet, evaluate
from lipspline.experiments.splits import make_splits
from lipspline.recipes import RECIPES

GREY_CORPORA = ("avletters",)  # wang2008 needs colour
PAPER_TARGETS = {
    ("wang2008", "names", "10 clips a word"): 80,
    ("wang2008", "grid-digits", "10 clips a word"): 70,
    ("wang2008", "grid-faces", "10 clips a word"): 70,
    ("luettin1996", "avletters", "leave one speaker out"): 20,
}
PEER_MODELS = ("MiniRocket", "SVM", "HMM")
TRAINING_SIZES = range(1, 11)
TABLE_NAMES = ("peers", "default", "papers", "adaptation", "curve")

Peer = tuple[str, str]  # its features and its word model


def can_read(recipe: str, corpus: str) -> bool:
    return not (recipe == "wang2008" and corpus in GREY_CORPORA)


def format_accuracy(accuracy: float, target: float | None) -> str:
    return f"{accuracy:.1f}" + (f" (target {target:g}{', missed' * (accuracy < target)})" if target else "")


class Benchmark:
    """Accuracies are in %, and are listed split by split."""

    def __init__(self, corpora: list[str], splits: int, peer_splits: int, mediapipe: str | None) -> None:
        self.cases = [case for case in CASES if case.corpus in corpora]
        self.splits, self.peer_splits, self.mediapipe = splits, min(splits, peer_splits), mediapipe
        self.evaluate_recipe = functools.cache(self._evaluate_recipe)

    def load_features(self, corpus: str, recipe: str) -> FeatureSet:
        return load_corpus_features(corpus, recipe)

    def _evaluate_recipe(self, corpus: str, recipe: str, **protocol: Any) -> list[float]:
        result = evaluate(self.load_features(corpus, recipe), recipe, splits=self.splits, **protocol)
        return [100 * accuracy for accuracy in result.split_accuracies]

    def evaluate_peer(self, corpus: str, peer: Peer, **protocol: Any) -> list[float]:
        from peers.scores import measure_peer_accuracies  # needs the extra `peers`

        splits = make_splits(list_corpus_clips(corpus), splits=self.peer_splits, **protocol)
        return [100 * accuracy for accuracy in measure_peer_accuracies(corpus, *peer, splits, self.mediapipe)]

    def evaluate_peers(self, case: Case) -> dict[Peer, list[float]]:
        peers = product(list_feature_kinds(case.corpus, self.mediapipe), PEER_MODELS)
        return {peer: self.evaluate_peer(case.corpus, peer, **case.protocol) for peer in peers}

    def find_best_peer(self, case: Case) -> Peer | None:
        """None for whole faces without MediaPipe."""
        peers = self.evaluate_peers(case)
        return max(peers, key=lambda peer: mean(peers[peer]), default=None)

    def print_peers(self) -> None:
        rows = []
        for case in self.cases:
            peers = self.evaluate_peers(case)
            for kind in list_feature_kinds(case.corpus, self.mediapipe):
                scores = [peers[kind, model] for model in PEER_MODELS]
                rows.append(
                    [case.corpus, case.label, len(scores[0]), kind, *(f"{mean(s):.1f}" for s in scores)]
                )
        print_table("The peers' accuracy, %", ("Set", "Protocol", "Splits", "Features", *PEER_MODELS), rows)

    def print_default(self) -> None:
        rows = []
        for case in self.cases:
            accuracies = self.evaluate_recipe(case.corpus, "default", **case.protocol)
            row = [case.corpus, case.label, len(accuracies), format_accuracy(mean(accuracies), case.target)]
            if (best := self.find_best_peer(case)) is None:
                rows.append([*row, "needs --mediapipe", "", "", "", "", ""])
                continue
            peer_accuracies = self.evaluate_peer(case.corpus, best, **case.protocol)
            paired = accuracies[: len(peer_accuracies)]
            gains = [
                accuracy - peer_accuracy
                for accuracy, peer_accuracy in zip(paired, peer_accuracies, strict=True)
            ]
            ratio = (100 - mean(paired)) / (100 - mean(peer_accuracies))
            target = (100 - case.target) / (100 - case.reference_peer)
            row += [
                " + ".join(best),
                len(peer_accuracies),
                f"{mean(peer_accuracies):.1f}",
                f"{mean(paired):.1f}",
            ]
            row += [f"{mean(gains):+.1f} ± {stdev(gains):.1f}"]
            rows.append([*row, f"{ratio:.2f} (target {target:.2f}{', missed' * (ratio > target)})"])
        shared = ("Shared splits", "Peer", "Ours on those", "Gain ± SD", "Ratio of errors")
        header = ("Set", "Protocol", "Splits", "Ours", "Best peer", *shared)
        print_table("The default recipe's accuracy, %", header, rows)

    def print_papers(self) -> None:
        def format_case(case: Case, recipe: str) -> str:
            if not can_read(recipe, case.corpus):
                return "needs colour"
            target = PAPER_TARGETS.get((recipe, case.corpus, case.label))
            return format_accuracy(mean(self.evaluate_recipe(case.corpus, recipe, **case.protocol)), target)

        rows = [
            [case.corpus, case.label, *(format_case(case, name) for name in RECIPES)] for case in self.cases
        ]
        title = f"Each recipe's accuracy, %, over {self.splits} splits or all folds"
        print_table(title, ("Set", "Protocol", *RECIPES), rows)

    def print_adaptation(self) -> None:
        rows = []
        for corpus, recipe in product(dict.fromkeys(case.corpus for case in self.cases), RECIPES):
            if can_read(recipe, corpus) and len(self.load_features(corpus, recipe).speakers) > 1:
                result = evaluate(self.load_features(corpus, recipe), recipe, "adaptation")
                after, before = 100 * result.accuracy, 100 * result.unadapted.accuracy
                rows.append([corpus, recipe, f"{before:.1f}", f"{after:.1f}", f"{after - before:+.1f}"])
        title = "Accuracy, %, on a left-out speaker; adapting with one take should gain"
        print_table(title, ("Set", "Recipe", "Unadapted", "Adapted", "Gain"), rows)

    def compute_curves(self, case: Case) -> dict[str, list[float]]:
        """Mean accuracy against the clips a word, for two recipes and the peer that is best in `case`."""
        curves = {
            recipe: [
                mean(self.evaluate_recipe(case.corpus, recipe, train_per_word=count))
                for count in TRAINING_SIZES
            ]
            for recipe in ("default", "wang2008")
        }
        if best := self.find_best_peer(case):
            curves[" + ".join(best)] = [
                mean(self.evaluate_peer(case.corpus, best, train_per_word=count)) for count in TRAINING_SIZES
            ]
        return curves

    def print_curves(self, picture: Path | None) -> None:
        curves = {c.corpus: self.compute_curves(c) for c in self.cases if c.protocol == {"train_per_word": 5}}
        rows = [
            [corpus, name, *(f"{accuracy:.1f}" for accuracy in curve)]
            for corpus, curves_by_method in curves.items()
            for name, curve in curves_by_method.items()
        ]
        title = f"Accuracy, %, by clips a word; {self.splits} splits, or {self.peer_splits} for the best peer"
        print_table(title, ("Set", "Reader", *map(str, TRAINING_SIZES)), rows)
        if picture and curves:
            plot_curves(curves).savefig(picture, dpi=110)


class QuickBenchmark(Benchmark):
    """Synthetic features in place of each corpus, and no peers."""

    def load_features(self, corpus: str, recipe: str) -> FeatureSet:
        return make_synthetic_features(2, 2, 11)

    def evaluate_peers(self, case: Case) -> dict[Peer, list[float]]:
        return {}


def plot_curves(curves: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure(figsize=(3.4 * len(curves), 3.4), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    styles = {"default": ("o-", "#0072b2"), "wang2008": ("^-", "#d55e00")}
    for panel, (corpus, curves_by_method) in zip(panels, curves.items(), strict=True):
        for name, curve in curves_by_method.items():
            line, colour = styles.get(name, ("s--", "#555555"))
            panel.plot(TRAINING_SIZES, curve, line, color=colour, markersize=4, label=name)
        panel.set(title=corpus, xlabel="Training clips a word", xticks=TRAINING_SIZES)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.3)
        panel.legend(loc="best", frameon=False)
    panels[0].set(ylabel="Words read correctly, %", ylim=(0, 100))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", nargs="+", choices=TABLE_NAMES, default=TABLE_NAMES, help="the tables to print"
    )
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=CORPORA)
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--peer-splits", type=int, default=10)
    parser.add_argument("--mediapipe", metavar="PYTHON", help="an interpreter with mediapipe 0.10.21 and av")
    parser.add_argument("--picture", type=Path, help="where to plot the curve, such as curve.png")
    parser.add_argument("--quick", action="store_true", help="tiny synthetic features, to check that it runs")
    options = parser.parse_args()
    if min(options.splits, options.peer_splits) < 2:
        parser.error("a spread needs at least 2 splits")
    benchmark = Benchmark(options.corpora, options.splits, options.peer_splits, options.mediapipe)
    if options.quick:
        benchmark, options.only = QuickBenchmark(["names"], 2, 2, None), TABLE_NAMES[1:]
    tables = {
        "peers": benchmark.print_peers,
        "default": benchmark.print_default,
        "papers": benchmark.print_papers,
        "adaptation": benchmark.print_adaptation,
        "curve": functools.partial(benchmark.print_curves, options.picture),
    }
    for name in options.only:
        tables[name]()


if __name__ == "__main__":
    main()
