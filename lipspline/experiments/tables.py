"""Wang's Tables I to V and Luettin's Tables 1 to 4, as comparisons on any corpus."""

import fnmatch
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipspline.conventions import FEATURE_SETS, WANG_FEATURES
from lipspline.data.corpora.entry import require_words
from lipspline.data.features import FeatureSet
from lipspline.errors import InputError
from lipspline.experiments.comparison import Cell, collect_result, measure_tables
from lipspline.experiments.splits import Splits, TooFewClipsError, make_splits
from lipspline.experiments.study import Study
from lipspline.experiments.table_formats import Table, Tables, list_table_paths
from lipspline.experiments.trial import Trial, score_words
from lipspline.reader.data_source import Data
from lipspline.recipes import get_recipe
from lipspline.words.classifier import Summaries, WordClassifier

Axis = dict[Any, dict[str, Any]]  # the settings of each row or column, by its labels

PAPERS = ("wang2008", "luettin1996")
ORDERS = (3, 4)
KNOTS: Axis = {f"q = {count}": {"knots": count} for count in range(6)}
TRAINING_SIZES = (5, 10)
SWEEP_STATES, SWEEP_MIXTURES = (5, 6, 7, 8), (1, 2, 3, 4)
_SINGLE_COLUMN: Axis = {"accuracy": {}}
_SET_CAPTIONS = {"I": "width and height", "II": "width, height and shape", "III": "all features"}
_OTHER_CLASSIFIERS: Axis = {
    "RDA": {"classifier": "rda"},
    "HMM": {"classifier": "hmm", "deltas": False},
    "HMM with deltas": {"classifier": "hmm", "deltas": True},
}
_PROFILE_ROWS: Axis = {
    ("pw",): {"names": ["profile*"], "deltas": False},
    ("pw + dpw",): {"names": ["profile*"], "deltas": True},
    ("sm + pw",): {"names": ["mode*", "scale", "profile*"], "deltas": False},
    ("sm + pw + deltas",): {"names": ["mode*", "scale", "profile*"], "deltas": True},
}


def make_tables(
    data: Data,
    paper: str | None = None,
    splits: int = 100,
    seed: int = 0,
    hmm_sweep: bool = False,
    output: str | Path | None = None,
    **options: Any,
) -> Tables:
    """Measure the tables of `paper` that the corpus is large enough for; `omitted` names the others.

    The parameters are those of `lipspline tables`, and `options` go to `Study`.
    """
    study = Study("tables", data, **options)
    study.refuse_options("the papers' tables")
    require_words(study.source.entries)
    paper = paper or (study.source.recipe if study.source.recipe in PAPERS else PAPERS[0])
    if paper not in PAPERS:
        raise InputError(f"unknown paper {paper!r}; choose from {', '.join(PAPERS)}")
    if hmm_sweep and paper != "wang2008":
        raise InputError(f"the HMM sweep belongs to wang2008, not to {paper}")
    study.check_outputs(table=list_table_paths(output, paper))
    with study.source.add_error_context():
        (features,) = study.load_features([get_recipe(study.source.recipe or paper)]).values()
        plan = Plan(paper, features, splits, seed, hmm_sweep)
        tables, _ = measure_tables(study, plan.tables)
    settings: dict[str, Any] = {"paper": paper, "splits": splits, "seed": seed}
    study.config |= settings | {"hmm_sweep": hmm_sweep}
    origin = features.settings.get("recipe", "own")
    notes = ["Word accuracy in %, with its 95% interval.", f"Features: {origin}."]
    result = collect_result(study, features, paper, tables, notes, plan.omitted, features=origin, **settings)
    if study.is_main_process:
        if output:
            result.save(output, study.overwrite)
        study.finish()
    return result


def score_feature_sets(model: WordClassifier, clips: Summaries, test: Tensor) -> Tensor:
    """Score with each of `FEATURE_SETS`, from one spline fit to all seven features."""
    scores = model.feature_scores(clips, test=test)  # type: ignore[operator]
    return torch.stack([scores[..., : len(names)].mean(-1) for names in FEATURE_SETS.values()])


def score_hmm_sizes(model: WordClassifier, clips: Summaries, test: Tensor) -> Tensor:
    return model.size_scores(clips, test=test).movedim(-1, 0)  # type: ignore[operator]


class Plan:
    """A paper's `tables`, still to be measured, and a line in `omitted` for each that is left out."""

    def __init__(self, paper: str, features: FeatureSet, splits: int, seed: int, hmm_sweep: bool) -> None:
        self.paper, self.features = paper, features
        self._make_splits = partial(make_splits, features, splits=splits, seed=seed)
        self.tables: list[Table[Cell]] = []
        self.omitted: list[str] = []
        if paper == "wang2008":
            self._plan_wang(hmm_sweep)
        else:
            self._plan_luettin()

    def _draw_splits(self, purpose: str, protocol: str, min_speakers: int = 1, **size: Any) -> Splits | None:
        try:
            if len(self.features.speakers) < min_speakers:
                raise TooFewClipsError(f"it needs clips of at least {min_speakers} speakers")
            return self._make_splits(protocol, **size)
        except TooFewClipsError as error:
            self.omitted.append(f"The corpus is too small for {purpose}: {error}")
            return None

    def _add_table(
        self, name: str, caption: str, headings: str, rows: Axis, columns: Axis, **shared: Any
    ) -> None:
        """Each cell has the `shared` settings, its row's and its column's. `headings` is split at spaces."""
        cells = {
            labels: tuple(self._make_cell(shared | row | column) for column in columns.values())
            for labels, row in rows.items()
        }
        self.tables.append(Table(name, f"{caption}.", tuple(headings.split()), tuple(columns), cells))

    def _make_cell(self, settings: dict[str, Any]) -> Cell:
        """The settings that are not removed here are arguments of `get_recipe`."""
        names, splits = settings.pop("names"), settings.pop("splits")
        if contour := settings.pop("contour", None):
            names = [name for pattern in names for name in self._match_names(f"{contour}.{pattern}")]
        score, variant = settings.pop("score", score_words), settings.pop("variant", 0)
        variant += settings.pop("variant_offset", 0)
        recipe = get_recipe(self.paper, **settings)
        return Cell(Trial(self.features.select_columns(names), recipe, splits, score), variant)

    def _match_names(self, pattern: str) -> list[str]:
        return fnmatch.filter(self.features.feature_names, pattern)

    def _plan_wang(self, hmm_sweep: bool) -> None:
        # The default recipe measures Wang's seven features too, on the learned tracker's contours.
        vision = "default" if self.features.settings.get("recipe") == "default" else "wang2008"
        names = replace(get_recipe(vision), columns=WANG_FEATURES).select(self.features).feature_names
        splits_by_size = {}
        for size in TRAINING_SIZES:
            purpose = f"Tables I to III with {size} clips a word"
            if splits := self._draw_splits(purpose, "speaker-dependent", train_per_word=size):
                splits_by_size[size] = splits
        if splits_by_size:
            self._plan_speaker_dependent(names, splits_by_size)

        orders: Axis = {(str(order),): {"order": order} for order in ORDERS}
        others: Axis = {(label,): _OTHER_CLASSIFIERS[label] for label in ("RDA", "HMM with deltas")}
        for number, protocol in (("IV", "multi-speaker"), ("V", "speaker-independent")):
            if splits := self._draw_splits(f"Table {number}", protocol, min_speakers=2):
                add = partial(self._add_table, names=names, splits=splits)
                caption = f"{protocol.capitalize()}, all features"
                add(f"{number}(a)", f"{caption}: one spline model a word", "p", orders, KNOTS)
                multi_model_caption = f"{caption}: adaptive multi-model"
                add(f"{number}(b)", multi_model_caption, "p", orders, KNOTS, classifier="multi-spline")
                add(f"{number}(c)", f"{caption}: RDA and HMM", "classifier", others, _SINGLE_COLUMN)

        if hmm_sweep and (size := max(splits_by_size, default=0)):
            rows: Axis = {(str(n),): {"variant": i * len(SWEEP_MIXTURES)} for i, n in enumerate(SWEEP_STATES)}
            columns: Axis = {f"mixtures = {n}": {"variant_offset": i} for i, n in enumerate(SWEEP_MIXTURES)}
            shared = {"names": names, "splits": splits_by_size[size], "score": score_hmm_sizes}
            shared |= {"states": SWEEP_STATES, "mixtures": SWEEP_MIXTURES, "classifier": "hmm"}
            caption = f"Speaker-dependent, {size} clips a word, all features with deltas: HMM sizes"
            self._add_table("HMM", caption, "states", rows, columns, **shared)

    def _plan_speaker_dependent(self, names: tuple[str, ...], splits_by_size: dict[int, Splits]) -> None:
        feature_sets, score = FEATURE_SETS, score_feature_sets
        if names != WANG_FEATURES:
            self.omitted.append(f"Tables I and II need features named {', '.join(WANG_FEATURES)}")
            feature_sets, score = {"III": names}, score_words
        for variant, (number, subset) in enumerate(feature_sets.items()):
            splines: Axis = {}
            others: Axis = {}
            for size, splits in splits_by_size.items():
                splines |= {(str(size), str(order)): {"order": order, "splits": splits} for order in ORDERS}
                hmms = ["HMM with deltas"] if number == "III" else ["HMM", "HMM with deltas"]
                for label in ["RDA", *(hmms if size == max(splits_by_size) else [])]:  # the paper's rows
                    others[str(size), label] = _OTHER_CLASSIFIERS[label] | {"splits": splits, "names": subset}
            caption = f"Speaker-dependent, {_SET_CAPTIONS[number]}"
            shared = {"names": names, "score": score, "variant": variant}
            self._add_table(f"{number}(a)", f"{caption}: spline model", "clips p", splines, KNOTS, **shared)
            self._add_table(
                f"{number}(b)", f"{caption}: RDA and HMM", "clips classifier", others, _SINGLE_COLUMN
            )

    def _plan_luettin(self) -> None:
        if not (self._match_names("single.mode*") and self._match_names("double.mode*")):
            raise InputError("Luettin's tables need the features of the recipe luettin1996")
        if not (splits := self._draw_splits("Tables 1 to 4", "speaker-independent", train_fraction=1)):
            return
        add = partial(self._add_table, splits=splits)
        contours: Axis = {f"{contour} contour": {"contour": contour} for contour in ("single", "double")}
        deltas: Axis = {"sm": {"deltas": False}, "sm + dsm": {"deltas": True}}
        for number, contour in (("1", "single"), ("2", "double")):
            names = self._match_names(f"{contour}.mode*") + self._match_names(f"{contour}.scale")
            rows: Axis = {(name.removeprefix(f"{contour}."),): {"names": [name]} for name in names}
            caption = f"{contour} contour: each shape mode (sm) alone and with its delta (dsm)"
            add(number, f"Leave one speaker out, {caption}", "feature", rows, deltas)

        shape_rows: Axis = {(label,): row | {"names": ["mode*", "scale"]} for label, row in deltas.items()}
        rows = shape_rows | (_PROFILE_ROWS if self._match_names("*.profile*") else {})
        caption = "all shape modes and scale (sm), profile weights (pw) and their deltas"
        add("3", f"Leave one speaker out: {caption}", "features", rows, contours)
        if self._draw_splits("Table 4", "speaker-independent", min_speakers=3, train_fraction=1):
            caption = "the best four of the modes and scale, chosen on the training speakers"
            add("4", f"Leave one speaker out: {caption}", "features", shape_rows, contours, best_features=4)
