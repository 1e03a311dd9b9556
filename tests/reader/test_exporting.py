"""ONNX files, run in onnxruntime."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lipspline
from lipspline import FeatureSet, InputError, LipEncoder, LipFeatures, LipReader, SplinePooling, export_onnx
from lipspline.data.video import read_clip

pytest.importorskip("onnxscript", reason="the extra onnx is not installed")
pytest.importorskip("torch", "2.14", reason="the extra onnx is not installed")
InferenceSession = pytest.importorskip("onnxruntime").InferenceSession


def test_exported_model_with_encoder_matches_predict_at_any_length(cli, rendered_corpus, monkeypatch):
    monkeypatch.setattr("lipspline.reader.lip_reader.is_encoder_helpful", lambda *arguments: True)
    encoder = LipEncoder(LipFeatures().feature_names)
    LipReader(encoder=encoder).fit(rendered_corpus).save("model")
    saved = cli("export", "model", "-o", "model.onnx", "--height", 90, "--width", 110, "--json").json
    assert str(Path(lipspline.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    session, reader = InferenceSession(saved["onnx"]), LipReader.load("model")
    words = json.loads(session.get_modelmeta().custom_metadata_map["words"])
    assert words == list(reader.words)

    def run_session(frames):
        return session.run(None, {"video": frames.contiguous().numpy()})[0]

    for first_frame, path in enumerate(sorted(rendered_corpus.glob("s2/*/take01.mp4"))):
        frames = read_clip(path).frames[first_frame:]
        (prediction,) = reader.predict(frames, refuse=False)
        expected = dict([(prediction.word, prediction.probability), *prediction.runners_up])
        assert dict(zip(words, run_session(frames), strict=True)) == pytest.approx(expected, abs=0.02)
    for no_word in (frames[:1], frames[:4], frames[:1].expand(100, -1, -1, -1), 0 * frames):
        assert 0 <= run_session(no_word).sum() < 0.5


def test_pooling_exports_for_any_length(tmp_path):
    pooling, dynamic, path = SplinePooling().eval(), torch.export.Dim.AUTO, str(tmp_path / "pooling.onnx")
    traced = torch.randn(2, 9, 3), torch.tensor([9, 4])
    sizes = {0: dynamic, 1: dynamic}, {0: dynamic}
    torch.onnx.export(pooling, traced, path, dynamic_shapes=sizes, dynamo=True, optimize=False)
    features, lengths = torch.randn(4, 20, 3), torch.tensor([20, 4, 1, 0])
    (actual,) = InferenceSession(path).run(None, {"features": features.numpy(), "lengths": lengths.numpy()})
    assert_close(torch.from_numpy(actual), pooling(features, lengths), atol=1e-4, rtol=1e-4)


def test_unsupported_exports_raise_input_error(rendered_model, rendered_corpus, tmp_path, monkeypatch):
    external_features = FeatureSet.from_sequences(
        np.random.default_rng(0).normal(size=(4, 12, 2)), list("abab")
    )
    cases = {
        "not trained": (LipReader(), {}),
        "reads no video": (LipReader().fit(external_features), {}),
        "only a model of the default recipe": (LipReader(classifier="rda").fit(rendered_corpus / "s1"), {}),
        "size: expected": (LipReader.load(rendered_model), {"size": (0, 96)}),
        "fps: expected": (LipReader.load(rendered_model), {"fps": 0}),
    }
    for message, (reader, options) in cases.items():
        with pytest.raises(InputError, match=message):
            export_onnx(reader, tmp_path / "model.onnx", **options)
    monkeypatch.setattr("lipspline.exporting.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install onnx"):
        export_onnx(reader, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
