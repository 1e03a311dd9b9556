import numpy as np
import pytest
import torch

from lipspline import Extractor, FeatureSet, InputError, LipReader, LipTracker, evaluate
from lipspline.data.render import render_corpus
from lipspline.data.video import Clip, read_clip
from lipspline.words.registry import CLASSIFIERS


@pytest.fixture(scope="module")
def features(rendered_corpus):
    return Extractor().extract(rendered_corpus)


def compute_accuracy(reader, features):
    predictions = reader.predict(features, refuse=False)
    return sum(p.word == e.word for p, e in zip(predictions, features.entries, strict=True)) / len(features)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_each_classifier_predicts_new_takes_and_round_trips(features, classifier, tmp_path, device):
    last_take = torch.arange(len(features)) % 4 == 3
    reader = LipReader(classifier=classifier, device=device).fit(features.select(~last_take))
    assert compute_accuracy(reader, features.select(last_take)) > 0.75
    reader.save(tmp_path / "model")
    assert [
        (p.word, p.probability) for p in LipReader.load(tmp_path / "model", device).predict(features)
    ] == [(p.word, pytest.approx(p.probability, abs=1e-4)) for p in reader.predict(features)]


@pytest.mark.parametrize("recipe", ["default", "wang2008", "luettin1996"])
def test_each_recipe_trains_on_frames_in_memory(recipe):
    clips = render_corpus(speakers=1, words=2, takes=4)
    train = [0, 1, 2, 4, 5, 6]
    reader = LipReader(recipe).fit(list(clips.video[train]), [clips.words[n] for n in train])
    assert [p.word for p in reader.predict(list(clips.video[[3, 7]]), refuse=False)] == ["one", "two"]


def test_prediction_ranks_words_by_probability(rendered_model, rendered_corpus):
    (prediction,) = LipReader.load(rendered_model).predict(rendered_corpus / "s2/two/take01.mp4")
    probabilities = [prediction.probability, *(probability for _, probability in prediction.runners_up)]
    assert prediction.word == "two"
    assert probabilities == sorted(probabilities, reverse=True)
    assert 0.9 < sum(probabilities) < 1  # the rest is for "none of these"


def test_predict_rejects_still_mouth_and_unknown_word(rendered_corpus):
    clips = render_corpus(speakers=1, words=6, takes=5)
    reader = LipReader().fit(list(clips.video[:25]), clips.words[:25])
    still = clips.video[0, :1].expand(30, -1, -1, -1)
    rejections = [(p.word, p.reason) for p in reader.predict([still, clips.video[29]])]
    assert rejections == [(None, "still mouth"), (None, "unknown word")]
    assert reader.predict(still, refuse=False)[0].word in reader.words


def test_frames_without_times_use_the_training_frame_rate(tmp_path):
    clips = render_corpus(speakers=1, words=2, takes=3)
    timed = [Clip(frames, torch.arange(30) / 50) for frames in clips.video]
    LipReader().fit(timed, clips.words).save(tmp_path / "model")
    np.save(tmp_path / "clip.npy", clips.video[0].numpy())
    reader = LipReader.load(tmp_path / "model")
    probabilities = [
        p.runners_up[0][1] for p in reader.predict([timed[0], clips.video[0], tmp_path / "clip.npy"])
    ]
    assert probabilities == pytest.approx([probabilities[0]] * 3, rel=0.01)


def test_adapting_raises_a_new_speakers_scores(features):
    reader = LipReader().fit(features.select(features.speaker_ids < 2))
    new = features.select(features.speaker_ids == 2)
    first_take = torch.arange(len(new)) % 4 == 0
    test = new.select(~first_take)
    before = reader.scores(test).gather(1, test.labels[:, None])
    after = reader.adapt(new.select(first_take)).scores(test).gather(1, test.labels[:, None])
    assert (after > before).all()


def test_model_of_external_features_rejects_video(rendered_corpus):
    ramp = torch.linspace(0, 1, 12)[:, None]
    external_features = FeatureSet.from_sequences(
        [ramp, ramp**2, 1 - ramp, 1 - ramp**2], ["up", "up", "down", "down"]
    )
    reader = LipReader().fit(external_features)
    assert compute_accuracy(reader, external_features) == 1
    with pytest.raises(InputError, match="reads no video"):
        reader.predict(rendered_corpus / "s1/one/take01.mp4")


def test_features_of_another_recipe_or_tracker_are_refused(features):
    with pytest.raises(InputError, match="recipe default, not wang2008"):
        LipReader("wang2008").fit(features)
    reader = LipReader()
    reader.extractor.module.tracker.trace.vote.bias.add_(1)
    with pytest.raises(InputError, match="another shape model or tracker"):
        reader.fit(features)


def test_tuned_tracker_is_copied_and_saved(rendered_corpus, tmp_path):
    tracker = LipTracker()
    with torch.no_grad():
        tracker.trace.vote.bias.add_(0.01)
    LipReader(tracker=tracker).fit(rendered_corpus / "s1").save(tmp_path / "model")
    loaded = LipReader.load(tmp_path / "model", "cpu")
    torch.testing.assert_close(loaded.extractor.module.tracker.state_dict(), tracker.state_dict())


def test_invalid_arguments_raise_input_error(features, rendered_corpus):
    with pytest.raises(InputError, match="not trained"):
        LipReader().predict(features)
    with pytest.raises(InputError, match="tracker: expected a LipTracker"):
        LipReader(tracker=torch.nn.Identity())
    with pytest.raises(InputError, match="expected uint8"):
        LipReader().fit([read_clip(rendered_corpus / "s1/one/take01.mp4").frames / 255], ["one"])


@pytest.mark.parametrize(("corpus", "min_accuracy"), [("names", 0.94), ("grid-faces", 0.91)])
def test_accuracy_on_corpora_from_five_clips(real_data, corpus, min_accuracy):
    assert (
        evaluate(Extractor().extract(real_data / corpus), train_per_word=5, splits=20).accuracy > min_accuracy
    )
