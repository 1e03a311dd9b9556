"""Training and decoding on synthetic features, in which the time of each word is known."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from lipspline import FeatureSet, InputError, LipReader
from lipspline.data.corpora.entry import Entry
from lipspline.reader import fitting
from lipspline.reader.batching import subsample_per_label
from lipspline.reader.segments import move_segments
from lipspline.words.basis import bspline_basis
from lipspline.words.chunks import index_fields
from lipspline.words.sequences import FeatureSequence

FEATURE_COUNT, FPS = 24, 25
LETTERS = "abcdefghijklmnopqrstuvwxyz"
SHAPES = dict(
    zip(LETTERS, torch.randn(26, 9, FEATURE_COUNT, generator=torch.Generator().manual_seed(1)), strict=True)
)
GRAMMAR = ["a|b c|d e|f", "e|f a|b"]


def make_word(word):
    """A smooth curve from rest to rest, at a slightly varying speed."""
    times = torch.linspace(0, 1, int(torch.randint(19, 23, ())))
    curve = (bspline_basis(times, 4, 5) @ SHAPES[word]) * (torch.pi * times[:, None]).sin()
    return curve + 0.1 * torch.randn_like(curve)


def make_running_word(word):
    """A short curve that neither starts nor ends at rest."""
    curve = bspline_basis(torch.linspace(0, 1, int(torch.randint(7, 11, ()))), 4, 2) @ SHAPES[word][:6]
    return curve + 0.15 * torch.randn_like(curve)


def make_silence(seconds):
    return 0.1 * torch.randn(round(seconds * FPS), FEATURE_COUNT)


def make_recording(words, pause=0.6, make=make_word):
    """Features, and the start and end `(words, 2)` of each word in seconds."""
    pieces, spans = [make_silence(0.6)], []
    for word in words:
        start, curve = sum(map(len, pieces)), make(word)
        spans.append((start / FPS, (start + len(curve)) / FPS))
        pieces += [curve, make_silence(pause)]
    return torch.cat([*pieces, make_silence(0.4)]), np.array(spans)


def make_speech(words):
    return make_recording(words, 0, make_running_word)


def make_clips(words, make=make_word):
    return FeatureSet.from_sequences([make(word) for word in words], list(words))


def make_unlabelled(*sequences):
    return FeatureSet.from_sequences(sequences, [""] * len(sequences))


def make_segments(texts, words, make=make_recording, max_error=0.0):
    """Recordings of `texts` with a segment for each of `words`, moved by up to `max_error` seconds."""
    recordings, cuts = [make(text) for text in texts], []
    for index, (text, (_, spans)) in enumerate(zip(texts, recordings, strict=True)):
        spans = spans + max_error * (2 * torch.rand(len(spans), 1).numpy() - 1) - 0.01
        rows = zip(text, spans.tolist(), strict=True)
        cuts += [
            (index, *span, Entry(Path(str(index)), word, "s", *span)) for word, span in rows if word in words
        ]
    return make_unlabelled(*(features for features, _ in recordings)).cut_segments(cuts)


def make_transcribed(texts, make=make_recording):
    entries = [Entry(Path(f"{index}.mp4"), text=" ".join(text)) for index, text in enumerate(texts)]
    return FeatureSet.from_sequences([make(text)[0] for text in texts], entries=entries)


def predict_words(reader, clips, **options):
    return [prediction.word for prediction in reader.predict(clips, **options)]


def transcribe_text(reader, features, *arguments, **options):
    return reader.transcribe(make_unlabelled(features), *arguments, **options)[0].text


def get_midpoints(words):
    return [(word.start + word.end) / 2 for word in words]


def stream_words(decoder, sequence, max_chunk_size):
    """Each word, and the time of the latest frame when it was returned."""
    stream, results, start = decoder.open_stream("stream"), [], 0
    while start < len(sequence.times):
        stop = start + int(torch.randint(1, max_chunk_size + 1, ()))
        chunk, start = index_fields(sequence, slice(start, stop)), stop
        words = stream.accept_features(chunk, is_last=stop >= len(sequence.times))
        results += [(word, float(chunk.times[-1])) for word in words]
    return results


@pytest.fixture
def reader(device):
    return LipReader(device=device).fit(make_clips("abcdef" * 4))


@pytest.fixture
def speech_reader(device):
    texts = ["".join(words) for words in product("ab", "cd", "ef")] * 2
    return LipReader(device=device).fit(make_segments(texts, "abcdef", make_speech))


def test_transcribe_locates_known_words_and_skips_others(reader):
    features, spans = make_recording("axbcyfa")
    (transcript,) = reader.transcribe(make_unlabelled(features))
    assert transcript.text == "a b c f a"
    assert get_midpoints(transcript.words) == pytest.approx(spans[[0, 2, 3, 5, 6]].mean(1), abs=0.12)
    assert transcribe_text(reader, features, words=["c", "A"]) == "a c a"
    assert transcribe_text(reader, features, threshold=1.0) == ""


def test_silence_has_no_words(reader):
    assert transcribe_text(reader, make_silence(30)) == ""
    assert transcribe_text(reader, make_silence(3), GRAMMAR) == ""
    assert set(predict_words(reader, make_unlabelled(*[make_silence(0.8) for _ in range(20)]))) == {None}


@pytest.mark.parametrize("grammar", [None, ["a|c|e b|d|f"]])
def test_chunking_changes_no_word(reader, grammar):
    pairs = [make_recording(pair, 0.3)[0] for pair in ("ab", "cd", "ef")]
    features = torch.cat([piece for pair in pairs for piece in (pair, make_silence(1))])
    times = torch.cat([torch.zeros(1), 0.03 + 0.02 * torch.rand(len(features) - 1)]).cumsum(0)
    times[-len(pairs[2]) - FPS :] += 100  # The clock jumps, and no mouth is tracked in the first frames.
    sequence = FeatureSequence(features, times, (times > 0.1).float())
    decoder = reader.make_decoder(grammar)
    expected, *others = (
        [word for word, _ in stream_words(decoder, sequence, size)] for size in (10**6, 1, 9)
    )
    assert "".join(word.word for word in expected) == "abcdef"
    for actual in others:
        assert [replace(word, probability=0) for word in actual] == [
            replace(w, probability=0) for w in expected
        ]
        assert [w.probability for w in actual] == pytest.approx([w.probability for w in expected], abs=1e-3)


def test_stream_emits_words_promptly_and_sentences_at_pauses(reader):
    features = torch.cat(
        [make_recording("ace", 0.1)[0], make_silence(2), make_recording("fb", 0.1)[0], make_silence(2)]
    )
    sequence = make_unlabelled(features).get_segment(0)
    spotted = stream_words(reader.make_decoder(), sequence, 1)
    assert len(spotted) == 5
    assert max(time - word.end for word, time in spotted) < 0.25
    sentences = stream_words(reader.make_decoder(GRAMMAR), sequence, 1)
    assert "".join(word.word for word, _ in sentences) == "acefb"
    assert [sentences[index][1] - sentences[index][0].end for index in (2, 4)] == pytest.approx(
        [1.2, 1.2], abs=0.3
    )


def test_pause_inside_a_sentence_does_not_end_it(reader):
    assert transcribe_text(reader, make_recording("bde", pause=2)[0], GRAMMAR[:1]) == "b d e"


def test_word_is_located_in_a_long_clip_also_in_training(reader):
    def add_twitch(word):
        return torch.cat(
            [make_silence(0.3), make_word("z")[::3], make_silence(0.5), make_word(word), make_silence(1)]
        )

    long_clips = make_clips("abcdef" * 2, add_twitch)
    assert predict_words(reader, long_clips) == list("abcdef" * 2)
    mixed = LipReader().fit(FeatureSet.join([make_clips("abcdef" * 4), long_clips]))
    assert predict_words(mixed, make_clips("abcdef")) == list("abcdef")
    assert mixed.classifier.log_duration.exp().max() < 0.95


def test_clip_cut_too_tightly_is_named(reader):
    assert predict_words(reader, make_clips("abcdef", lambda word: make_word(word)[4:-4])) == list("abcdef")


def test_clip_of_several_words_points_to_transcribe(reader):
    several = make_unlabelled(make_recording("abc")[0])
    assert "transcribe" in reader.predict(several)[0].reason
    assert reader.predict(several, refuse=False)[0].word in "abc"


@pytest.mark.parametrize(("words", "take_count"), [("ab", 1), ("ab", 3), ("a", 4)])
def test_small_vocabulary_rejects_unknown_words(words, take_count):
    reader = LipReader().fit(make_clips(words * take_count))
    assert predict_words(reader, make_clips(words * 2)) == list(words * 2)
    predictions = reader.predict(make_clips(LETTERS[6:22]))
    assert sum(prediction.word is None for prediction in predictions) >= len(predictions) / 3
    assert sum(prediction.probability >= 0.9 for prediction in predictions) <= 1


def test_ignored_examples_lower_a_near_miss_and_keep_good_clips(monkeypatch):
    monkeypatch.setitem(SHAPES, "_ignore", torch.lerp(SHAPES["a"], SHAPES["z"], 0.6))
    near_misses = make_clips(["_ignore"] * 10)
    plain, informed = (LipReader().fit(make_clips([*"abcd" * 5, *extra])) for extra in ([], ["_ignore"] * 10))
    assert informed.words == tuple("abcd")
    assert predict_words(informed, make_clips("abcd" * 3)) == list("abcd" * 3)
    rejected_counts = [predict_words(reader, near_misses).count(None) for reader in (plain, informed)]
    assert rejected_counts[0] < 3 < 7 < rejected_counts[1]


def test_predict_is_limited_to_the_requested_words(reader):
    first, second = reader.predict(make_clips("ac"), words=["A", "b"])
    assert (first.word, [word for word, _ in first.runners_up], second.word) == ("a", ["b"], None)
    with pytest.raises(InputError, match="no word 'q'"):
        reader.predict(make_clips("a"), words=["a", "q"])


def test_wake_word_is_learned_against_the_rest_of_its_recordings(monkeypatch, device):
    monkeypatch.setitem(SHAPES, "n", torch.lerp(SHAPES["a"], SHAPES["z"], 0.4))
    reader = LipReader(device=device).fit(make_segments(["xnay", "ayxn", "nxya", "yanx"], "a"))
    features, spans = make_recording("nxaqna")
    (transcript,) = reader.transcribe(make_unlabelled(features))
    assert get_midpoints(transcript.words) == pytest.approx(spans[[2, 5]].mean(1), abs=0.12)


def test_unlabelled_takes_in_the_training_recording_are_no_negatives():
    segments = make_segments(["abxy" * 8], "ab")
    reader = LipReader().fit(segments.select(range(8), as_background=True))
    assert transcribe_text(reader, make_recording("axbyab")[0]) == "a b a b"


def test_rough_times_are_refined():
    reader = LipReader().fit(make_segments(["abcx", "cxab", "bxca", "xacb", "cbax"], "abc", max_error=0.2))
    features, spans = make_recording("abcxcba")
    (transcript,) = reader.transcribe(make_unlabelled(features))
    assert transcript.text == "a b c c b a"
    assert get_midpoints(transcript.words) == pytest.approx(np.delete(spans.mean(1), 3), abs=0.15)


def test_padding_stops_at_held_out_segments():
    segments = make_segments(["abc"], "abc", lambda text: make_recording(text, pause=0.08))
    padded = move_segments(segments.select([1]), -0.2, 0.2)
    assert (int(padded.starts), int(padded.starts + padded.lengths)) == (
        int(segments.starts[0] + segments.lengths[0]),
        int(segments.starts[2]),
    )


def assert_same_predictions(reader, expected_reader, clips):
    """`add` sorts the clips, and their order sets the calibration's folds."""
    for actual, expected in zip(reader.predict(clips), expected_reader.predict(clips), strict=True):
        assert actual.word == expected.word
        assert actual.probability == pytest.approx(expected.probability, abs=0.02)


def test_adding_and_removing_equal_training_afresh(tmp_path):
    old, new, tests = make_clips("abc" * 3), make_clips("dda"), make_clips("abcd")
    LipReader().fit(old).save(tmp_path / "model")
    extended = LipReader.load(tmp_path / "model").add(new)
    assert_same_predictions(extended, LipReader().fit(FeatureSet.join([old, new])), tests)
    reduced = LipReader().fit(FeatureSet.join([old, new.select([2])]))
    assert_same_predictions(extended.remove("d"), reduced, tests)


def test_adaptation_survives_adding(tmp_path):
    old, new, adaptation, tests = (make_clips(words) for words in ("abc" * 3, "dd", "ab", "abcd"))
    LipReader().fit(old).adapt(adaptation).save(tmp_path / "model")
    expected = LipReader().fit(FeatureSet.join([old, new])).adapt(adaptation)
    torch.testing.assert_close(
        LipReader.load(tmp_path / "model").add(new).scores(tests), expected.scores(tests)
    )


def test_model_without_training_clips_spots_words_after_adapting(reader, tmp_path):
    reader.training_sets = ()
    reader.save(tmp_path / "model")
    adapted = LipReader.load(tmp_path / "model").adapt(make_clips("ab"))
    (transcript,) = adapted.transcribe(make_unlabelled(make_recording("axbcyf")[0]), threshold=0.5)
    assert transcript.text == "a b c f"


def test_corpus_too_large_to_hold_counts_every_clip(monkeypatch):
    def make_noisy_word(word):
        curve = make_word(word)
        return curve + 2 * torch.randn_like(curve)

    clips, tests = make_clips("abcdef" * 60, make_noisy_word), make_clips("abcdef" * 30, make_noisy_word)
    monkeypatch.setattr(fitting, "_MAX_CLASSIFIER_CLIP_COUNT", 24)
    monkeypatch.setattr(fitting, "_MIN_CLIPS_PER_WORD", 4)
    readers = LipReader().fit(clips), LipReader().fit(clips.select(range(24)))
    all_accuracy, few_accuracy = ((x.scores(tests).argmax(1) == tests.labels).float().mean() for x in readers)
    assert all_accuracy > few_accuracy + 0.1


def test_subsampling_limits_each_label():
    labels = torch.randint(0, 5, (200,)).clamp_max(3)
    labels[0] = 4
    assert torch.bincount(labels[subsample_per_label(labels, 10)]).tolist() == [10, 10, 10, 10, 1]


@pytest.mark.parametrize("is_running", [False, True])
def test_grammar_chooses_among_patterns(is_running, device, request):
    reader = request.getfixturevalue("speech_reader" if is_running else "reader")
    make = make_speech if is_running else lambda text: make_recording(text, 0)
    recordings = make_unlabelled(make("bce")[0], make("ea")[0], make_silence(3), make_silence(0.08))
    assert [transcript.text for transcript in reader.transcribe(recordings, GRAMMAR)] == [
        "b c e",
        "e a",
        "",
        "",
    ]
    log_probabilities = reader.recognizer.score_sentences(recordings, [list("bce"), list("ea"), list("bde")])
    assert log_probabilities[:2].argmax(1).tolist() == [0, 1]
    with pytest.raises(InputError, match="no word 'q', 'r'"):
        reader.transcribe(recordings, ["a|q r"])


def test_text_is_aligned_and_its_wrong_word_is_improbable(reader):
    features, spans = make_recording("caca", pause=0.2)
    (transcript,) = reader.transcribe(make_unlabelled(features), text="c a f a")
    right_words = [transcript.words[index] for index in (0, 1, 3)]
    assert get_midpoints(right_words) == pytest.approx(spans[[0, 1, 3]].mean(1), abs=0.2)
    assert [word.probability > 0.5 for word in transcript.words] == [True, True, False, True]


def test_running_speech_is_aligned_to_two_frames_also_after_loading(speech_reader, tmp_path):
    features, spans = make_speech("fbcda")
    (transcript,) = speech_reader.transcribe(make_unlabelled(features), text="f b c d a")
    np.testing.assert_allclose([(word.start, word.end) for word in transcript.words], spans, atol=0.081)
    speech_reader.save(tmp_path / "model")
    loaded = LipReader.load(tmp_path / "model", speech_reader.device)
    assert loaded.transcribe(make_unlabelled(features), text="f b c d a") == [transcript]


def test_constant_offset_and_lost_frames_change_no_word(speech_reader):
    features = make_speech("adf")[0] + 3 * torch.randn(FEATURE_COUNT)
    features[[0, 19, 28]] = torch.nan
    assert transcribe_text(speech_reader, features, GRAMMAR) == "a d f"


@pytest.mark.parametrize("make", [make_recording, make_speech])
def test_training_from_transcripts_alone(make):
    texts = ["".join(np.random.default_rng(seed).permutation(list("abcd"))) for seed in range(9)]
    reader = LipReader().fit(make_transcribed(texts, make))
    assert transcribe_text(reader, make("dabbc")[0], [" ".join(["a|b|c|d"] * 5)]) == "d a b b c"


def test_transcripts_teach_a_word_that_has_no_clip():
    transcribed = make_transcribed(["agb", "cgd", "bga", "dgc"], lambda text: make_recording(text, 0))
    reader = LipReader().fit(FeatureSet.join([make_clips("abcd" * 2), transcribed]))
    assert predict_words(reader, make_clips("gabg")) == list("gabg")


def test_tight_segments_added_to_loose_clips_get_their_context():
    clips = make_clips(
        "ab" * 4, lambda word: torch.cat([make_silence(0.2), make_word(word), make_silence(0.2)])
    )
    durations = LipReader().fit(clips).add(make_segments(["cxc"], "c")).classifier.log_duration[0].exp()
    assert float(durations[2]) == pytest.approx(float(durations[:2].mean()), rel=0.15)
