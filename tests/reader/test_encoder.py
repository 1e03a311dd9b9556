"""A `LipEncoder` inside a model: every route reads the same features."""

import pytest
import torch

from lipspline import Extractor, FeatureSet, InputError, LipReader
from lipspline.data.video import read_clip
from lipspline.encoder import ENCODER_FEATURE_NAMES, LipEncoder, append_encoder_features
from lipspline.reader import lip_reader
from lipspline.reader.cross_validation import is_encoder_helpful
from lipspline.recipes import get_recipe


@pytest.fixture(scope="module")
def features(rendered_corpus):
    return Extractor().extract(rendered_corpus / "s1")


@pytest.fixture
def encoder(features):
    return LipEncoder(features.feature_names).requires_grad_(False)


def set_check_result(monkeypatch, is_helpful):
    monkeypatch.setattr(lip_reader, "is_encoder_helpful", lambda *arguments: is_helpful)


def test_model_file_holds_the_encoder_for_every_route(cli, features, encoder, recording_path, monkeypatch):
    set_check_result(monkeypatch, True)
    encoder.save("encoder")
    features.save("features")
    cli("train", "features", "--encoder", "encoder", "-o", "model")
    reader = LipReader.load("model")
    assert reader.feature_names[-64:] == ENCODER_FEATURE_NAMES
    clip_path = features.entries[0].path
    (from_video,), (from_features,) = reader.predict(clip_path), reader.predict(features.select([0]))
    assert from_video.probability == pytest.approx(from_features.probability, abs=1e-3)

    (expected,) = reader.transcribe(Extractor().extract(recording_path))
    stream = reader.live()
    for frame in read_clip(recording_path).frames:
        stream.push(frame)
    stream.finish()
    assert expected.text == "two one three two"
    for transcript in (stream.transcript(), *reader.transcribe(recording_path)):
        assert [(w.word, w.start, w.end) for w in transcript.words] == [
            (w.word, pytest.approx(w.start, abs=0.002), pytest.approx(w.end, abs=0.002))
            for w in expected.words
        ]
    assert reader.add(recording_path, "long").active_encoder is not None


def test_train_says_when_it_leaves_the_encoder_out(features, encoder, monkeypatch):
    set_check_result(monkeypatch, False)
    reader = LipReader(encoder=encoder).fit(append_encoder_features(features, encoder))
    assert reader.summary.notes == ["Left out the encoder: in cross-validation it did not help these words"]
    torch.testing.assert_close(reader.scores(features), LipReader().fit(features).scores(features))


def test_encoded_features_need_their_encoder(features, encoder):
    with pytest.raises(InputError, match="give the same --encoder"):
        LipReader().fit(append_encoder_features(features, encoder))
    with pytest.raises(InputError, match="default recipe"):
        LipReader("wang2008", encoder=encoder)


@pytest.mark.parametrize("is_informative", [True, False])
def test_check_tells_informative_columns_from_noise(is_informative):
    labels = torch.arange(40) % 4
    signal = torch.sin((2 + 2 * labels[:, None, None]) * torch.linspace(0, 1, 15)[:, None])
    lips = 0.3 * signal + torch.randn(40, 15, 4)
    embeddings = is_informative * 0.3 * signal + torch.randn(40, 15, 64)
    names = ["a", "b", "c", "d", *ENCODER_FEATURE_NAMES]
    features = FeatureSet.from_sequences(
        torch.cat([lips, embeddings], -1), labels.tolist(), feature_names=names
    )
    plain = features.select_columns(names[:4])
    assert is_encoder_helpful(get_recipe(), plain, features, torch.device("cpu")) == is_informative
