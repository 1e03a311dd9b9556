import csv
import json
import logging
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torchmetrics.functional.classification import binary_calibration_error

from lipspline import FeatureSet, InputError, LipReader, evaluate
from lipspline.data.features import FeatureSetBuilder
from lipspline.encoder import LipEncoder
from lipspline.experiments import runner
from lipspline.experiments.splits import make_splits
from lipspline.reader.batching import Examples
from lipspline.reader.recognizer import Recognizer
from lipspline.recipes import get_recipe
from lipspline.words.registry import CLASSIFIERS
from lipspline.words.sequences import FeatureSequence

BATCHED_PROTOCOLS = "speaker-dependent multi-speaker speaker-independent leave-one-take-out consecutive"


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def mark_split(corpus):
    entries = (replace(e, split="train" if index % 4 else "test") for index, e in enumerate(corpus.entries))
    return replace(corpus, entries=tuple(entries))


@pytest.mark.parametrize("protocol", BATCHED_PROTOCOLS.split())
def test_result_matches_single_fits_to_the_rows_of_the_predictions_file(corpus, protocol, device, tmp_path):
    result = evaluate(corpus, "wang2008", protocol, splits=2, device=device, predictions=tmp_path / "p.csv")
    rows, names = read_rows(tmp_path / "p.csv"), [entry.name for entry in corpus.entries]
    predicted, clips = [], []
    for model_id in sorted({(row["split"], row["fold"]) for row in rows}):
        model_rows = [row for row in rows if (row["split"], row["fold"]) == model_id]
        train = corpus.select([names.index(row["path"]) for row in model_rows if row["trained"] == "1"])
        test_rows = [row for row in model_rows if row["prediction"]]
        clips += (indices := [names.index(row["path"]) for row in test_rows])
        test = corpus.select(indices)
        model = get_recipe("wang2008").build().fit(train.features, train.labels, train.lengths)
        predicted.append(model(test.features, test.lengths).argmax(1))
        assert [row["prediction"] for row in test_rows] == [corpus.words[label] for label in predicted[-1]]
        assert not set(train.entries) & set(test.entries)

    predicted, clips = torch.cat(predicted), torch.tensor(clips)
    labels = corpus.labels[clips]
    is_correct = (predicted == labels).double()
    assert 1 / 3 < result.accuracy == pytest.approx(is_correct.mean()) and result.accuracy < 1
    assert (
        result.confusion.tolist() == torch.bincount(3 * labels + predicted, minlength=9).view(3, 3).tolist()
    )
    assert result.per_word["w1"] == pytest.approx(is_correct[labels == 1].mean())
    assert result.per_speaker["s2"] == pytest.approx(is_correct[corpus.speaker_ids[clips] == 2].mean())
    assert (
        result.per_speaker_interval["s2"][0]
        < result.per_speaker["s2"]
        <= result.per_speaker_interval["s2"][1]
    )
    worst = result.rank_misread_clips()[0]
    assert result.misread_rate[worst] == pytest.approx(1 - is_correct[clips == worst].mean())
    assert result.mistaken_for[worst] in predicted[(clips == worst) & (is_correct == 0)]


def test_given_split_is_the_default_and_gives_the_answers_of_train_and_predict(make_corpus, tmp_path):
    corpus = mark_split(make_corpus(takes=8, words=["a", "b", "c", "_ignore"]))
    result = evaluate(corpus, predictions=tmp_path / "p.csv")
    is_test = torch.tensor([entry.split == "test" for entry in corpus.entries])
    reader = LipReader().fit(corpus.select(~is_test))
    test = corpus.select(is_test).split_off_word("_ignore")[0]
    expected = [answer.word for answer in reader.predict(test, refuse=False)]
    assert [row["prediction"] for row in read_rows(tmp_path / "p.csv") if row["prediction"]] == expected
    assert (result.settings["protocol"], result.words) == ("given", ("a", "b", "c"))

    answers = [
        (a.probability, a.word == e.word)
        for a, e in zip(reader.predict(test), test.entries, strict=True)
        if a.word
    ]
    probability, is_correct = map(torch.tensor, zip(*answers, strict=True))
    assert result.refusals == pytest.approx((1 - len(answers) / 18, int(is_correct.sum()) / 18, 18))
    assert result.calibration_error == pytest.approx(
        float(binary_calibration_error(probability, is_correct)), abs=1e-3
    )
    assert "not the corpus's own split" in evaluate(corpus, splits=1).describe_splits()


@pytest.mark.parametrize("protocol", ["multi-speaker", "speaker-independent"])
@pytest.mark.parametrize(
    ("classifier", "options"), [*((name, {}) for name in CLASSIFIERS), ("hmm", {"best_features": 2})]
)
def test_test_clips_do_not_affect_the_fitted_model(make_corpus, monkeypatch, protocol, classifier, options):
    """Corrupt the first split's test clips. Its model stays the same; the second split's does not."""
    corpus = make_corpus(takes=6)
    settings = {"train_fraction": 1 if protocol == "speaker-independent" else 0.5, "splits": 2}
    is_tested = make_splits(corpus, protocol, **settings).blocks[0].test[0]
    sequences = [corpus.get_segment(index).features for index in range(len(corpus))]
    sequences = [3 + 5 * torch.randn(15, 7) if is_tested[i] else each for i, each in enumerate(sequences)]
    corrupted = FeatureSet.from_sequences(
        sequences, entries=corpus.entries, feature_names=corpus.feature_names
    )
    scores, fit = [], Examples.fit

    def fit_and_score(examples, model, train):
        fit(examples, model, train)
        scores.append(model(Examples.of(corpus, model, train.device).summaries).log_softmax(-1))

    monkeypatch.setattr(Examples, "fit", fit_and_score)
    monkeypatch.setattr(runner, "get_memory_budget", lambda device: 1 << 40)
    for features in (corpus, corrupted):
        evaluate(features, "wang2008", protocol, classifier=classifier, **settings, **options)
    expected, actual = scores
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-3, atol=1e-3)
    assert not torch.allclose(actual[1], expected[1], rtol=0.05, atol=0.05)


def test_frames_of_test_segments_do_not_affect_training_on_their_recording(make_corpus, monkeypatch):
    clips = mark_split(make_corpus(speakers=1, takes=8, noise=0.5))
    pauses, states, train = 0.5 * torch.randn(len(clips), 10, 7), [], Recognizer.train

    def train_and_record(*arguments):
        result = train(*arguments)
        states.append(result[0].get_state())
        return result

    monkeypatch.setattr(Recognizer, "train", train_and_record)
    for test_scale in (1, -3):
        scales = [test_scale if entry.split == "test" else 1 for entry in clips.entries]
        words = [scale * clips.get_segment(index).features for index, scale in enumerate(scales)]
        frames = torch.cat([torch.cat(pair) for pair in zip(pauses, words, strict=True)])
        builder = FeatureSetBuilder(clips.feature_names, {})
        sequence = FeatureSequence(frames, torch.arange(len(frames)) / 25, torch.ones(len(frames)))
        recording = builder.add_recording(sequence, None, source="recording")
        for entry, word, stop in zip(
            clips.entries, words, (clips.lengths + 10).cumsum(0).tolist(), strict=True
        ):
            cut = replace(entry, path=Path("recording"), start=(stop - len(word)) / 25, end=stop / 25)
            builder.add_segment(recording, cut, entry.name, slice(stop - len(word), stop))
        evaluate(builder.build())
    (expected_tensors, expected_settings), (tensors, settings) = states
    torch.testing.assert_close(tensors, expected_tensors)
    assert settings == expected_settings


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("protocol", ["speaker-dependent", "speaker-independent"])
def test_batch_size_does_not_change_the_result(corpus, monkeypatch, protocol, classifier):
    """One speaker lacks a word and another some takes, so the splits of one batch differ in size."""
    is_missing = (corpus.speaker_ids == 0) & (corpus.labels == 2)
    corpus, steps = corpus.select((~is_missing).nonzero()[:-2, 0].tolist()), []
    options = {"classifier": classifier, "device": "cpu", "progress": lambda *step: steps.append(step)}
    run = partial(evaluate, corpus, "wang2008", protocol, splits=2, **options)
    expected = run()
    monkeypatch.setattr(runner, "CPU_BATCH_BYTES", 1)
    assert torch.equal(run().misread_rate, expected.misread_rate)
    assert steps == [(1, 1), *((done, 6) for done in range(1, 7))]


def test_batch_is_halved_when_out_of_memory(corpus, monkeypatch):
    expected, fit = evaluate(corpus, "wang2008", splits=3).split_accuracies, Examples.fit

    def fit_small_batch(examples, model, train):
        if len(train) > 2:
            raise torch.OutOfMemoryError
        return fit(examples, model, train)

    monkeypatch.setattr(Examples, "fit", fit_small_batch)
    assert evaluate(corpus, "wang2008", splits=3).split_accuracies == expected


def test_result_lists_duplicate_and_skipped_clips(corpus):
    features = replace(corpus.select([*range(len(corpus)), 0]), skipped=(InputError("empty", "bad.mp4"),))
    result = json.loads(json.dumps(evaluate(features, "wang2008", splits=2).to_json(), allow_nan=False))
    assert (result["duplicates"], result["skipped"]) == (["clip1"], ["bad.mp4: empty"])
    assert result["accuracy"] == evaluate(corpus, "wang2008", splits=2).accuracy


def test_result_names_the_features_and_the_resolved_options(corpus):
    result = evaluate(corpus, classifier="rda", features="width,shape*", samples=4, splits=1)
    assert result.features == ("width", "shape1", "shape2", "shape3")
    assert "4 features: width, shape1 to shape3" in result.summarise()
    assert result.settings["recipe"]["options"] == get_recipe(classifier="rda", samples=4).build().options


def test_encoder_columns_follow_the_selected_features(corpus):
    result = evaluate(corpus, encoder=LipEncoder(corpus.feature_names), features="I", splits=1)
    assert result.features == ("width", "height", *(f"encoder{number}" for number in range(1, 65)))


def test_process_state_is_unchanged(corpus, tmp_path, monkeypatch, capfd, caplog, recwarn):
    def get_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        flags = torch.is_grad_enabled(), torch.get_num_threads(), logging.getLogger("lightning").level
        return dict(os.environ), handlers, flags, torch.get_rng_state().tolist()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "1")
    expected = get_state()
    evaluate(corpus, "wang2008", splits=2)
    assert get_state() == expected
    assert capfd.readouterr() == ("", "") and not caplog.records and not recwarn.list
    assert not list(tmp_path.iterdir())


def test_lightning_logger_receives_settings_and_accuracies(corpus, tmp_path):
    result = evaluate(corpus, "wang2008", splits=3, logger=CSVLogger(tmp_path, name="", version=""))
    *splits, totals = read_rows(tmp_path / "metrics.csv")
    assert tuple(float(row["split_accuracy"]) for row in splits) == result.split_accuracies
    assert float(totals["accuracy"]) == result.accuracy
    assert "speaker-dependent" in (tmp_path / "hparams.yaml").read_text()


def test_adaptation_beats_the_unadapted_model_on_the_same_clips(make_corpus, device):
    corpus = make_corpus(words=6, takes=3, noise=0.4)
    adapted = evaluate(corpus, "wang2008", "adaptation", device=device)
    unadapted = evaluate(corpus, "wang2008", "speaker-independent", train_fraction=1, device=device)
    assert torch.equal(adapted.unadapted.confusion, 2 * unadapted.confusion)  # Each clip is tested twice.
    assert torch.equal(adapted.confusion.sum(1), adapted.unadapted.confusion.sum(1))
    assert adapted.accuracy > unadapted.accuracy + 0.05
    assert adapted.refusals.right > adapted.unadapted.refusals.right
    assert adapted.interval == adapted.speaker_interval
