"""`compare`, and the papers' tables that are presets of it."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from lipspline import FeatureSet, InputError, SplineClassifier, evaluate
from lipspline.encoder import LipEncoder
from lipspline.experiments import runner, tables
from lipspline.experiments.comparison import compare
from lipspline.experiments.scoring import Difference
from lipspline.experiments.table_formats import CellResult, Table, Tables
from lipspline.experiments.tables import Plan, make_tables
from lipspline.recipes import get_recipe
from lipspline.words.papers import em

LUETTIN_FEATURES = tuple(
    f"{model}.{name}"
    for model in ("single", "double")
    for name in ("mode1", "mode2", "mode3", "mode4", "scale", "profile1")
)


def test_compare_gives_each_method_the_result_of_evaluate(corpus, tmp_path):
    outputs = {"output": tmp_path, "report": tmp_path / "r.html", "predictions": tmp_path / "p.csv"}
    result = compare(
        corpus, classifier=["rda", "spline"], train_per_word=[1, 3], splits=4, knots=0, **outputs
    )
    rows = result.tables[0].rows
    assert list(rows) == [(size, "default", name) for size in (1, 3) for name in ("rda", "spline")]
    expected = evaluate(corpus, classifier="spline", knots=0, train_per_word=3, splits=4)
    (baseline,), (cell,) = rows[3, "default", "rda"], rows[3, "default", "spline"]
    assert cell[:3] == (expected.accuracy, *expected.interval) and baseline.difference is None
    assert cell.difference.mean == pytest.approx(cell.accuracy - baseline.accuracy)

    predictions = list(csv.DictReader((tmp_path / "p.csv").read_text("utf-8-sig").splitlines()))
    assert len(predictions) == 4 * 4 * len(corpus)
    trained = [[row["trained"] for row in predictions if row["classifier"] == n] for n in ("rda", "spline")]
    assert trained[0] == trained[1]
    *_, last_row = csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines())
    assert float(last_row["p_value"]) == pytest.approx(cell.difference.p_value, rel=1e-3)
    assert Image.open(tmp_path / "comparison.png").width > 600
    assert f"{100 * cell.difference.mean:+.1f}" in (tmp_path / "r.html").read_text()


def test_compare_adds_a_method_with_the_encoder(corpus):
    result = compare(corpus, encoder=LipEncoder(corpus.feature_names), splits=2).to_json()
    assert {name: len(names) for name, names in result["features"].items()} == {
        "default": 7,
        "default+encoder": 71,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classifier": "rda,rda"}, "list each one once"),
        ({"classifier": "rda,warped", "states": 3}, "not an option"),
        ({"train_per_word": "1,x"}, "whole number"),
        ({"train_per_word": [1, 4]}, "too few clips"),
    ],
)
def test_compare_refuses_bad_settings(corpus, options, message):
    with pytest.raises(InputError, match=message):
        compare(corpus, **options)


def test_interrupted_comparison_resumes_unless_the_features_changed(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(runner, "_MIN_TRIALS_PER_WORKER", 100)
    path, totals = tmp_path / "features", []

    def interrupt(done, total):
        raise KeyboardInterrupt

    def run_comparison(progress=lambda done, total: totals.append(total)):
        return compare(path, classifier="rda,spline", splits=2, progress=progress).tables

    corpus.save(path)
    expected = run_comparison()
    for features in (corpus, None):
        with pytest.raises(KeyboardInterrupt):
            run_comparison(interrupt)
        if features is None:
            sequences = [corpus.get_segment(index).features + 1 for index in range(len(corpus))]
            labels = {name: getattr(corpus, name) for name in ("entries", "digests", "feature_names")}
            FeatureSet.from_sequences(sequences, **labels).save(path)
        assert run_comparison() == expected or features is None
    assert totals == [2, 2, 1, 2, 2]
    assert not list((tmp_path / "lipspline").iterdir())


@pytest.fixture(scope="module")
def wang_corpus(make_corpus):
    return make_corpus(speakers=2, takes=11)


@pytest.fixture(scope="module")
def wang_tables(wang_corpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "KNOTS", dict(list(tables.KNOTS.items())[:2]))
        return make_tables(wang_corpus, splits=2, seed=3, hmm_sweep=True)


def test_wang_tables_have_the_papers_layout(wang_tables):
    names = "I(a) I(b) II(a) II(b) III(a) III(b) IV(a) IV(b) IV(c) V(a) V(b) V(c) HMM"
    assert [table.name for table in wang_tables.tables] == names.split()
    assert list(wang_tables["I(a)"].rows) == [("5", "3"), ("5", "4"), ("10", "3"), ("10", "4")]
    assert list(wang_tables["III(b)"].rows) == [("5", "RDA"), ("10", "RDA"), ("10", "HMM with deltas")]
    assert not wang_tables.omitted


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (("III(a)", ("5", "3"), 0), {"order": 3, "knots": 0, "train_per_word": 5}),
        (("I(a)", ("5", "4"), 1), {"feature_weights": [1, 1] + [0] * 5, "train_per_word": 5}),
        (
            ("II(b)", ("10", "HMM"), 0),
            {"classifier": "hmm", "deltas": False, "features": "II", "train_per_word": 10},
        ),
        (("I(b)", ("5", "RDA"), 0), {"classifier": "rda", "features": "I", "train_per_word": 5}),
        (("IV(b)", ("4",), 1), {"classifier": "multi-spline", "knots": 1, "protocol": "multi-speaker"}),
        (("V(a)", ("4",), 1), {"protocol": "speaker-independent"}),
        (("HMM", ("7",), 0), {"classifier": "hmm", "states": 7, "mixtures": 1, "train_per_word": 10}),
    ],
)
def test_cell_equals_the_result_of_evaluate(wang_tables, wang_corpus, cell, options):
    result = evaluate(wang_corpus, "wang2008", splits=2, seed=3, **options)
    table, row, column = cell
    assert wang_tables[table].rows[row][column][:3] == pytest.approx((result.accuracy, *result.interval))


def test_omitted_tables_are_named(make_corpus):
    plan = Plan("wang2008", make_corpus(speakers=1, takes=6), 2, 0, False)
    purposes = [line.split(":")[0].removeprefix("The corpus is too small for ") for line in plan.omitted]
    assert purposes == ["Tables I to III with 10 clips a word", "Table IV", "Table V"]
    assert list(plan.tables[0].rows) == [("5", "3"), ("5", "4")] and len(plan.tables[0].columns) == 6
    result = make_tables(make_corpus(speakers=1))
    assert not result.tables and "too small for Table V" in result.to_text()


def test_features_with_other_names_fill_only_table_three(make_corpus):
    plan = Plan("wang2008", make_corpus(speakers=1, takes=6, names=("a", "b")), 2, 0, False)
    assert [table.name for table in plan.tables] == ["III(a)", "III(b)"]
    assert any("Tables I and II" in line for line in plan.omitted)


def test_luettin_tables(make_corpus, corpus):
    features = make_corpus(takes=2, names=LUETTIN_FEATURES, settings={"recipe": "luettin1996"})
    result = make_tables(features)
    assert [len(result[name].rows) for name in "1234"] == [5, 5, 6, 2]
    for table, options in (("3", {}), ("4", {"best_features": 4})):
        recipe = get_recipe("luettin1996", **options)
        expected = evaluate(features, recipe, "speaker-independent", train_fraction=1)
        assert result[table].rows["sm + dsm",][1].accuracy == expected.accuracy
    with pytest.raises(InputError, match="luettin1996"):
        make_tables(corpus, "luettin1996")


def test_formats_escape_labels(tmp_path):
    table = Table("I(a)", "A 100% test.", ("mode",), ("=q_1",), {("a&b",): (CellResult(0.8125, 0.7, 0.9),)})
    result = Tables("wang2008", (table,), ("Too small for V",), ("Legend.",), {})
    text, sheet, latex, serialised = map(Path.read_text, result.save(tmp_path))
    assert "a&b   81.2 (70, 90)" in text and "Too small for V" in text
    assert sheet.splitlines()[1] == "I(a),mode=a&b,'=q_1,0.8125,0.7000,0.9000"
    assert r"a\&b & $81.2_{70}^{90}$ \\" in latex and r"=q\_1" in latex and r"100\% test" in latex
    (cell,) = json.loads(serialised)["tables"][0]["cells"]
    assert cell == {"row": {"mode": "a&b"}, "column": "=q_1", "accuracy": 0.8125, "interval": [0.7, 0.9]}

    table.rows["b",] = (CellResult(0.5, 0.4, 0.6, Difference(-0.3, -0.45, -0.15, 1e-5)),)
    latex = replace(result, tables=(table,)).to_latex()
    assert r"$-30.0_{-45.0}^{-15.0}$ & \textless{}0.001 \\" in latex and "baseline" in latex


def test_em_on_uneven_classes_is_unchanged_by_dropping_the_padding(monkeypatch):
    """The multi-model's groups differ in size, so most of their padded tensor is empty."""
    features, labels = torch.randn(30, 12, 3, dtype=torch.float64), torch.tensor([0] * 23 + [1] * 5 + [2] * 2)
    train = torch.rand(2, 30) < 0.8
    actual = SplineClassifier().fit(features, labels, train=train)(features)
    monkeypatch.setattr(em, "_MIN_FILL", 0)
    torch.testing.assert_close(actual, SplineClassifier().fit(features, labels, train=train)(features))
