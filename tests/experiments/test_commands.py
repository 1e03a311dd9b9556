"""The commands that measure accuracy and speed."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from lipspline import Extractor, FeatureSet, evaluate
from lipspline.experiments import tables, throughput
from lipspline.experiments.portrait import write_portrait


@pytest.fixture(scope="module")
def features(rendered_corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "features.safetensors"
    Extractor().extract(rendered_corpus).save(path)
    return path


def test_demo_never_replaces_a_file(cli, quick_studies):
    Path("lipspline-demo").mkdir()
    Path("lipspline-demo/demo.png").write_text("mine")
    result = cli("demo", "--json").json
    assert Path("lipspline-demo/demo.png").read_text() == "mine"
    assert result["outer_error"] < 0.03 and result["accuracy"] > 0.9
    assert Image.open(result["picture"]).width > 600
    assert result["read"] == result["said"] and Image.open(result["animation"]).n_frames > 50
    assert cli("predict", result["model"], result["new_clip"], "--json").json[0]["word"] == "one"


def test_evaluate_passes_every_setting_on_and_repeats_from_its_result(cli, features):
    flags = "--classifier spline --order 3 --knots 2 --features I --feature-weights 1,2 --option rounds=5"
    flags += " --protocol multi-speaker --train-per-word 2 --splits 4 --seed 7 --report r.html --log-dir logs"
    shutil.copy(features, "features")
    outcome = cli("evaluate", Path("features").resolve(), *flags.split(), "--json")
    options = {"order": 3, "knots": 2, "feature_weights": [1, 2], "rounds": 5, "features": "I"}
    expected = evaluate("features", None, "multi-speaker", 2, None, 4, 7, classifier="spline", **options)
    assert outcome.json == json.loads(json.dumps(expected.to_json()))
    assert f"{expected.accuracy:.1%} read correctly" in Path("r.html").read_text()
    assert "split_accuracy" in Path("logs/evaluate/version_0/metrics.csv").read_text()
    assert str(Path.cwd().parent) not in outcome.out + Path("r.html").read_text()

    Path("result.json").write_text(outcome.out)
    assert cli("evaluate", "--config", "result.json", "--json").json == outcome.json
    assert cli("evaluate", "--config", "result.json", "--seed", 0, "--json").json["seed"] == 0
    FeatureSet.load(features).select(range(1, 36)).save("features")
    assert "data_digest" in cli("evaluate", "--config", "result.json", code=1).error_lines[0]
    assert "not of compare" in cli("compare", "--config", "result.json", code=1).error_lines[0]


def test_evaluate_prints_text(cli, features):
    flags = "--classifier hmm --states 3,4 --mixtures 1 --no-deltas --protocol speaker-independent"
    out = cli("evaluate", features, *flags.split(), "--train-fraction", 1).out
    assert all(
        text in out for text in ("hmm classifier", "3 folds", "131 features", "over speakers", "Read as")
    )
    assert "Without adaptation" in cli("evaluate", features, "--protocol", "adaptation").out


@pytest.mark.parametrize("command", ["evaluate --report", "evaluate --predictions", "compare --predictions"])
def test_edited_output_is_replaced_only_with_overwrite(cli, features, command):
    arguments = *command.split(), "output", features, "--splits", 1, "--classifier", "rda", "--features", "I"
    cli(*arguments)
    cli(*arguments, "--seed", 1)
    Path("output").write_text("edited")
    assert "--overwrite" in cli(*arguments, code=1).error_lines[0] and Path("output").read_text() == "edited"
    cli(*arguments, "--overwrite")
    assert (
        "one of the inputs" in cli(*command.split(), features, features, "--overwrite", code=1).error_lines[0]
    )


def test_compare_extracts_each_recipe_once_and_repeats_from_its_result(cli, rendered_corpus, monkeypatch):
    shutil.copytree(rendered_corpus / "s1", "corpus", ignore=shutil.ignore_patterns("three"))
    recipes, extract = [], Extractor.extract

    def record_extraction(self, *arguments, **options):
        recipes.append(self.settings["recipe"])
        return extract(self, *arguments, **options)

    monkeypatch.setattr(Extractor, "extract", record_extraction)
    flags = "--recipe default,wang2008 --classifier warped,rda --train-per-word 1,2 --splits 2 -o out"
    assert cli("compare", "corpus", *flags.split()).out.count("baseline\n") == 2
    assert recipes == ["default", "wang2008"]
    expected = json.loads(Path("out/comparison.json").read_text())
    assert len(expected["tables"][0]["cells"]) == 8
    assert cli("compare", "--config", "out/comparison.json", "--json").json == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe nope", "unknown recipe"),
        ("--classifier nope", "unknown classifier"),
        ("--protocol nope", "protocol"),
        ("--states 3", "not an option"),
        ("--classifier hmm --states 5,100000", "states: at most 100"),
        ("--option knots", "knots: expected a number"),
        ("--option name=1", "name"),
        ("--classifier rda --option pooling=1,2", "does not suit"),
        ("--classifier spline --feature-weights 1,2", "expected 131 values"),
        ("--features nope", "lack nope"),
        ("--train-per-word 4", "corpus: "),
        ("--framing nope", "framing"),
        ("--device nope", "device"),
        ("--detector nope", "nope: no such file"),
        ("--shape-model nope", "nope: "),
        ("--report .", "not a regular file"),
    ],
)
def test_bad_settings_are_refused_before_tracking(flags, message, cli, rendered_corpus, monkeypatch):
    monkeypatch.setattr(Extractor, "extract", Mock(side_effect=AssertionError))
    (line,) = cli("evaluate", rendered_corpus, *flags.split(), code=1).error_lines
    assert message in line


def test_tables_are_saved(cli, rendered_corpus, monkeypatch):
    monkeypatch.setattr(tables, "TRAINING_SIZES", (2, 10))
    monkeypatch.setattr(tables, "ORDERS", (3,))
    result = cli("tables", rendered_corpus / "s1", "--splits", 2, "-o", "out", "--json").json
    assert result["features"] == "wang2008" and len(result["tables"]) == 6 and len(result["omitted"]) == 3
    assert sorted(path.suffix for path in Path("out").iterdir()) == [".csv", ".json", ".tex", ".txt"]
    assert not list(Path(".cache/lipspline").iterdir())


def test_benchmark(cli, quick_studies):
    result = cli("benchmark", "--json").json
    assert {"Decoding", "EM, k = 9", "Video files to words"} <= {stage["name"] for stage in result["stages"]}
    assert all(stage["rate"] > 0 and stage["spread"] >= 0 for stage in result["stages"])
    assert [kernel["agrees"] for kernel in result["kernels"]] == [True] * 7 * torch.cuda.is_available()
    assert bool(result["fast_paths"]) == torch.cuda.is_available()
    has_face_stages = any("1080p" in stage["name"] for stage in result["stages"])
    assert has_face_stages != any("--detector" in line for line in result["omitted"])


def test_benchmark_times_a_users_videos(cli, quick_studies, rendered_corpus):
    videos = sorted(rendered_corpus.glob("s1/one/*"))[:2]
    stages = cli("benchmark", *videos, "--json").json["stages"]
    assert [round(stage["rate"] * stage["seconds"]) for stage in stages] == [60] * 4 + [30]
    assert cli("benchmark", "missing.mp4", code=1).error_lines == ["missing.mp4: no such file"]


def test_the_benchmarks_portrait_shows_a_face(real_data, tmp_path):
    write_portrait(tmp_path / "portrait.mp4", 3)
    (lips,) = Extractor().measure([tmp_path / "portrait.mp4"])
    assert lips.confidence.min() > 0.5


@pytest.mark.parametrize(("offset", "agrees"), [(1e-5, True), (0.1, False), (float("nan"), False)])
def test_benchmark_notices_a_wrong_kernel(offset, agrees):
    def run():
        return (torch.ones(3) + (0 if os.environ.get("LIPSPLINE_KERNELS") == "0" else offset),)

    job = throughput._Job("fake", "frames", 1, run, True)
    assert throughput._check_kernel(job, 1.0, torch.device("cpu"))["agrees"] == agrees
