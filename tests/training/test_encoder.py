"""The encoder: its context bounds, frame rates, streaming, files and feature sets."""

import pytest
import torch

from lipspline.data.corpora.entry import Entry
from lipspline.data.features import FeatureSet
from lipspline.encoder import (
    ENCODER_FEATURE_NAMES,
    LOOK_AHEAD_SECONDS,
    LOOK_BACK_SECONDS,
    EncoderStream,
    LipEncoder,
    append_encoder_features,
)
from lipspline.errors import InputError
from lipspline.words.sequences import FeatureSequence

NAMES = ("width", "a", "b", "c")


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return LipEncoder(NAMES).requires_grad_(False)


def make_sequence(seconds, fps):
    times = torch.arange(round(seconds * fps)) / fps
    features = (times[:, None] * torch.tensor([3.0, 5.0, 8.0, 11.0])).sin()
    return FeatureSequence(features, times, torch.ones_like(times))


def embed(encoder, sequence):
    return encoder.append_features(sequence).features[..., len(NAMES) :]


def test_embedding_depends_only_on_stated_context(encoder):
    features, times, weights = make_sequence(3, 30)
    features.requires_grad_()
    embed(encoder, FeatureSequence(features, times, weights))[45, 0].backward()
    lags = (times - times[45])[features.grad.abs().amax(1) > 1e-6]
    assert -LOOK_BACK_SECONDS < lags.min() < -0.7
    assert 0.15 < lags.max() < LOOK_AHEAD_SECONDS
    assert not features.grad[:, 0].any()  # the width in pixels


@pytest.mark.parametrize(("fps", "min_cosine"), [(15, 0.95), (30, 0.995), (60, 0.995), (120, 0.995)])
def test_embeddings_agree_between_frame_rates(encoder, fps, min_cosine):
    expected = embed(encoder, make_sequence(3, 25))[5:-5:5]
    actual = embed(encoder, make_sequence(3, fps))[fps // 5 : -fps // 5 : fps // 5]
    assert (expected * actual).sum(1).min() > min_cosine
    assert (expected * actual.roll(1, 0)).sum(1).mean() < 0.9


def test_padding_and_missing_frames_are_ignored(encoder):
    sequence = make_sequence(2, 25)
    sequence.weights[[7, 8, *range(40, 50)]] = 0
    valid_mask = sequence.weights > 0
    expected = embed(encoder, FeatureSequence(*(tensor[valid_mask] for tensor in sequence)))
    sequence.features[~valid_mask], sequence.times[~valid_mask] = torch.nan, 0
    actual = embed(encoder, sequence)
    torch.testing.assert_close(actual[valid_mask], expected)
    torch.testing.assert_close(actual.norm(dim=1), valid_mask.float())


@pytest.mark.parametrize(("fps", "chunk_size"), [(25, 1), (30, 7), (120, 500)])
def test_stream_equals_whole_recording(encoder, fps, chunk_size):
    sequence = make_sequence(6, fps)
    sequence.weights[20:55] = 0
    stream = EncoderStream(encoder)
    chunks = [FeatureSequence(*chunk) for chunk in zip(*(t.split(chunk_size) for t in sequence), strict=True)]
    chunks.insert(0, FeatureSequence(*(tensor[:0] for tensor in sequence)))
    outputs = [*map(stream.push, chunks), stream.finish()]
    assert len(outputs[-1].times) <= LOOK_AHEAD_SECONDS * fps + 1
    actual = tuple(map(torch.cat, zip(*outputs, strict=True)))
    torch.testing.assert_close(actual, tuple(encoder.append_features(sequence)))


def test_saved_encoder_round_trips(encoder, tmp_path):
    encoder.save(tmp_path / "encoder.safetensors")
    loaded = LipEncoder.load(tmp_path / "encoder.safetensors")
    assert (loaded.input_names, loaded.compute_digest()) == (NAMES, encoder.compute_digest())
    assert loaded.compute_digest() != LipEncoder(NAMES).compute_digest()


def test_segments_are_encoded_with_their_recordings(encoder):
    sequences = [make_sequence(seconds, 25) for seconds in (1, 3)]
    recordings = FeatureSet.from_sequences([s.features for s in sequences], ["x", "y"], feature_names=NAMES)
    segments = recordings.cut_segments([(1, 0.99, 1.39, Entry(recordings.entries[1].path, "y"))])
    encoded = append_encoder_features(append_encoder_features(segments, LipEncoder(NAMES)), encoder)
    assert encoded.feature_names == NAMES + ENCODER_FEATURE_NAMES
    torch.testing.assert_close(encoded.features[0], encoder.append_features(sequences[1]).features[25:35])
    assert append_encoder_features(encoded, encoder) is encoded
    with pytest.raises(InputError, match="'d' is missing"):
        append_encoder_features(segments, LipEncoder(["d"]))


def test_onnx_graph_accepts_any_length(encoder, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    traced, other = (tuple(t[None] for t in make_sequence(seconds, 30)) for seconds in (0.6, 5))
    shapes = [{1: torch.export.Dim.AUTO}] * 3
    torch.onnx.export(encoder.eval(), traced, tmp_path / "e.onnx", dynamic_shapes=shapes, optimize=False)
    session = onnxruntime.InferenceSession(tmp_path / "e.onnx")
    (actual,) = session.run(None, dict(zip(FeatureSequence._fields, (t.numpy() for t in other), strict=True)))
    torch.testing.assert_close(torch.from_numpy(actual), encoder(*other), atol=1e-4, rtol=0)
