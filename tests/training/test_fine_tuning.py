"""`FineTuningModule`: from a reader to a checkpoint and back."""

import pytest
import torch
from torch.nn import functional as F

from lipspline import FineTuningModule, InputError, LipEncoder, LipReader
from lipspline.data.corpus import list_corpus
from lipspline.data.dataset import ClipDataset, clip_loader
from lipspline.parallel.trainer import open_trainer


@pytest.fixture(scope="module")
def entries(rendered_corpus):
    return list_corpus(rendered_corpus / "s1")[::2]


def fit(module, *loaders, steps, checkpoint=None, ckpt_path=None):
    with open_trainer(torch.device("cpu"), max_steps=steps, barebones=True) as trainer:
        trainer.fit(module, *loaders, ckpt_path=ckpt_path)
        if checkpoint:
            trainer.save_checkpoint(checkpoint)


def test_untuned_module_scores_video_as_its_reader_does(rendered_model, entries):
    reader = LipReader.load(rendered_model, "cpu")
    (batch,) = clip_loader(ClipDataset(entries), len(entries), shuffle=False)
    expected = reader.scores(reader.extractor.extract(entries))
    tolerance = 0.05 * float(expected.max() - expected.min())  # The extractor's tracking differs a little.
    torch.testing.assert_close(FineTuningModule(reader)(batch), expected, atol=tolerance, rtol=0)


def test_tuned_classifier_survives_checkpoint_and_model_file(rendered_model, tmp_path):
    reader = LipReader.load(rendered_model, "cpu")
    features = reader.training_sets[0]
    initial_scores = reader.scores(features)
    module = FineTuningModule(reader, learning_rate=1e-3)
    fit(module, steps=2, checkpoint=tmp_path / "tuned.ckpt")
    restored = FineTuningModule.load_from_checkpoint(tmp_path / "tuned.ckpt", weights_only=True)
    torch.testing.assert_close(restored.to_reader().scores(features), module.to_reader().scores(features))

    fit(restored, steps=6, ckpt_path=tmp_path / "tuned.ckpt")
    restored.to_reader().save(tmp_path / "tuned.safetensors")
    tuned = LipReader.load(tmp_path / "tuned.safetensors")
    losses = [
        F.cross_entropy(r.scores(features).double(), features.labels)
        for r in (reader, module.to_reader(), tuned)
    ]
    assert losses[0] > losses[1] > losses[2]
    assert [prediction.word for prediction in tuned.predict(features)] == [e.word for e in features.entries]
    assert torch.equal(reader.scores(features), initial_scores)


def test_tuned_tracker_and_encoder_return_in_retrained_reader(entries, monkeypatch):
    monkeypatch.setattr("lipspline.reader.lip_reader.is_encoder_helpful", lambda *_: True)
    reader = LipReader(encoder=LipEncoder(LipReader().extractor.module.feature_names)).fit(entries)
    module = FineTuningModule(reader, ["tracker", "encoder"])
    fit(module, clip_loader(ClipDataset(entries), 3), steps=1)
    with pytest.raises(InputError, match="give the training data again"):
        module.to_reader()
    tuned = module.to_reader(entries)
    assert tuned.extractor.settings != reader.extractor.settings
    assert (
        tuned.encoder.compute_digest() == module.encoder.compute_digest() != reader.encoder.compute_digest()
    )
    assert tuned.predict(entries[0].path, refuse=False)[0].word == entries[0].word


def test_bad_components_and_other_words_are_refused(rendered_model, entries):
    reader = LipReader.load(rendered_model, "cpu")
    with pytest.raises(InputError, match="components: expected some of"):
        FineTuningModule(reader, ["encoder"])
    with pytest.raises(InputError, match="the data has the words"):
        fit(FineTuningModule(reader), clip_loader(ClipDataset(entries[:3]), 3), steps=1)
