"""Several methods on the same splits, with paired tests. The papers' tables are presets of this."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lipspline.conventions import format_count
from lipspline.data.features import FeatureSet
from lipspline.data.storage.outputs import write_output
from lipspline.encoder import ENCODER_FEATURE_NAMES, LipEncoder
from lipspline.errors import InputError
from lipspline.experiments.report import plot_comparison, write_comparison_report
from lipspline.experiments.scoring import (
    adjust_p_values,
    compare_paired,
    score_over_clips,
    score_over_speakers,
)
from lipspline.experiments.splits import NEW_SPEAKER_PROTOCOLS, make_splits
from lipspline.experiments.study import METHOD_COLUMNS, RecipeSpec, Study, describe_features
from lipspline.experiments.table_formats import CellResult, Table, Tables, list_table_paths
from lipspline.experiments.trial import UNTESTED, Trial
from lipspline.reader.data_source import Data
from lipspline.recipes import Recipe

_LEGEND = (
    "Word accuracy in %, and its difference from the baseline, with 95% intervals. "
    "p is from a paired test, with Holm's correction."
)


class Cell(NamedTuple):
    """A cell that is still to be measured."""

    trial: Trial
    variant: int = 0  # of the trial's scores
    baseline: Trial | None = None  # on the same splits


def measure_tables(
    study: Study, plans: Sequence[Table[Cell]]
) -> tuple[list[Table[CellResult]], dict[str, Tensor]]:
    """Run each distinct trial once. Returns the tables, and the predictions as `Study.run_trials` does."""
    cells = [cell for plan in plans for row in plan.rows.values() for cell in row]
    predicted = study.run_trials([cell.trial for cell in cells])
    results = {}
    for cell in cells:
        trial, variant, baseline = cell
        labels, speaker_ids = trial.features.labels, trial.features.speaker_ids
        is_correct, is_tested = predicted[trial.key][variant] == labels, predicted[trial.key][0] != UNTESTED
        if trial.splits.protocol in NEW_SPEAKER_PROTOCOLS:
            cluster_ids: Tensor | None = speaker_ids
            results[cell] = CellResult(*score_over_speakers(is_correct, is_tested, speaker_ids))
        else:
            # If no clip is tested twice, the effect of the training clips shows only between the words.
            cluster_ids = labels if is_tested.sum(0).max() == 1 else None
            results[cell] = CellResult(*score_over_clips(is_correct, is_tested))
        if baseline:
            differences = is_correct.int() - (predicted[baseline.key][0] == labels).int()
            difference = compare_paired(differences, is_tested, cluster_ids)
            results[cell] = results[cell]._replace(difference=difference)
    tests = {cell: result.difference for cell, result in results.items() if result.difference}
    for cell, p_value in zip(tests, adjust_p_values([test.p_value for test in tests.values()]), strict=True):
        results[cell] = results[cell]._replace(difference=tests[cell]._replace(p_value=p_value))
    tables = [
        Table(*plan[:-1], {labels: tuple(results[cell] for cell in row) for labels, row in plan.rows.items()})
        for plan in plans
    ]
    return tables, predicted


def compare(
    data: Data,
    recipe: RecipeSpec | Sequence[RecipeSpec] | None = None,
    classifier: str | Sequence[str] | None = None,
    train_per_word: int | str | Sequence[int] | None = None,
    protocol: str | None = None,
    train_fraction: float | None = None,
    splits: int | None = None,
    seed: int = 0,
    *,
    features: str | Sequence[str] | None = None,
    encoder: LipEncoder | str | Path | None = None,
    output: str | Path | None = None,
    report: str | Path | None = None,
    predictions: str | Path | None = None,
    **options: Any,
) -> Tables:
    """Evaluate each recipe with each classifier on the same splits, and test it against the first method.

    The parameters are those of `lipspline compare`. `options` go to `Study`, or else to the classifiers.
    """
    study = Study("compare", data, **options)
    study.config["encoder"] = encoder
    plot_path, table_paths = output and Path(output, "comparison.png"), list_table_paths(output, "comparison")
    study.check_outputs(report=report, predictions=predictions, plot=plot_path, table=table_paths)
    specs = product(_make_list(recipe), _make_list(classifier))
    recipes = study.apply_options([study.resolve_recipe(*spec, features) for spec in specs])
    if len({(each.name, each.classifier) for each in recipes}) < len(recipes):
        raise InputError("two methods have the same recipe name and classifier; list each one once")
    if encoder and all(each.vision != "default" for each in recipes):
        raise InputError("it needs the default recipe's features", "encoder")
    split_settings = [(protocol, size, train_fraction, splits, seed) for size in _make_list(train_per_word)]

    with study.source.add_error_context():
        for settings in split_settings:  # Too small a corpus is refused before it is tracked.
            make_splits(study.source, *settings)
        loaded = study.load_features(recipes)
        methods = dict(_iter_methods(study, recipes, loaded))
        corpus = loaded[recipes[0].vision]
        trials = {}
        rows: dict[tuple[Any, ...], tuple[Cell, ...]] = {}
        for drawn in (make_splits(corpus, *settings) for settings in split_settings):
            baseline = None
            for labels, method in methods.items():
                trial = trials[drawn.train_per_word, *labels] = Trial(*method, drawn)
                rows[drawn.train_per_word, *labels] = (Cell(trial, 0, baseline),)
                baseline = baseline or trial
        split_count = max(len(trial.splits) for trial in trials.values())
        caption = f"{drawn.protocol.capitalize()}, {format_count(split_count, 'split')}."
        plan = Table("1", caption, METHOD_COLUMNS, ("accuracy",), rows)
        (table,), predicted = measure_tables(study, [plan])

    sizes = list(dict.fromkeys(size for size, *_ in rows))
    study.config |= drawn.settings | {"recipe": recipes, "train_per_word": sizes}
    study.config |= {"splits": split_count, "seed": seed}
    feature_names = {name: columns.feature_names for (name, _), (columns, _) in methods.items()}
    notes = [_LEGEND, *(f"{name}: {describe_features(names)}" for name, names in feature_names.items())]
    result = collect_result(study, corpus, "comparison", [table], notes, features=feature_names)
    if study.is_main_process:
        if output and plot_path:
            result.save(output, study.overwrite)
            write_output(plot_path, "plot", plot_comparison(table), study.overwrite)
        if report:
            write_comparison_report(report, result, study.overwrite)
        if predictions:
            study.write_predictions(predictions, trials, predicted)
        study.finish([{"accuracy": cell.accuracy} for (cell,) in table.rows.values()])
    return result


def _iter_methods(
    study: Study, recipes: Sequence[Recipe], loaded: dict[str, FeatureSet]
) -> Iterator[tuple[tuple[str, str], tuple[FeatureSet, Recipe]]]:
    """Yield each method's labels, features and recipe. With an encoder, the default recipe gives two."""
    for recipe in recipes:
        features = recipe.select(loaded[recipe.vision])
        has_encoder = study.config["encoder"] and recipe.vision == "default"
        names = [
            name for name in features.feature_names if not (has_encoder and name in ENCODER_FEATURE_NAMES)
        ]
        yield (recipe.name, recipe.classifier), (features.select_columns(names), recipe)
        if has_encoder:
            yield (
                (f"{recipe.name}+encoder", recipe.classifier),
                (study.select_features(features, recipe), recipe),
            )


def collect_result(
    study: Study,
    corpus: FeatureSet,
    name: str,
    tables: Sequence[Table[CellResult]],
    notes: Sequence[str],
    omitted: Sequence[str] = (),
    **details: Any,
) -> Tables:
    duplicates = study.list_duplicates(corpus)
    notes = [*notes, *(f"Left out {error}" for error in study.skipped)]
    notes += [f"Left out {name}: a duplicate" for name in duplicates]
    details |= {"duplicates": duplicates, **study.get_provenance()}
    return Tables(name, tuple(tables), tuple(omitted), tuple(notes), details)


def _make_list(value: Any) -> list[Any]:
    """Accept one value, a sequence, or text with commas as on the command line."""
    if isinstance(value, str):
        return [int(item) if item.strip().isdecimal() else item.strip() for item in value.split(",")]
    return list(value or [None]) if isinstance(value, Sequence) else [value]
