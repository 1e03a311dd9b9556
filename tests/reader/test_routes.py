"""The same labels give the same words by every route, and each form of label trains a usable model."""

import pytest
import torch

from lipspline import Extractor, InputError, LipReader
from lipspline.data.corpus import list_corpus
from lipspline.data.render import render_corpus
from lipspline.data.video import read_clip, write_video
from lipspline.sklearn import LipClassifier

ORDERS = [["one", "two", "three"], ["three", "one", "two"], ["two", "three", "one"], ["one", "three", "two"]]
CLIP_SECONDS = 1.2
SPOKEN_WORDS = ["two", "one", "three", "two"]  # Those of `recording_path`.


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A recording of each of `ORDERS`, and manifests of them."""
    directory, clips = tmp_path_factory.mktemp("routes"), render_corpus(speakers=1, words=3, takes=6)
    rows = []
    for take, words in enumerate(ORDERS):
        write_video(
            directory / f"{take}.mkv", torch.cat([clips.video[clips.words.index(w) + take] for w in words])
        )
        rows += [
            f"{take}.mkv,{w},{CLIP_SECONDS * n + 0.1:.2f},{CLIP_SECONDS * n + 1.1:.2f}"
            for n, w in enumerate(words)
        ]
    manifests = {
        "all": rows,
        "first": rows[:6],
        "second": rows[6:],
        "one": [row for row in rows if ",two," in row],
    }
    for name, selected_rows in manifests.items():
        (directory / f"{name}.csv").write_text("\n".join(["path,word,start,end", *selected_rows]))
    texts = [f'{take}.mkv,"{", ".join(words).capitalize()}."' for take, words in enumerate(ORDERS)]
    (directory / "texts.csv").write_text("\n".join(["path,text", *texts]))
    return directory


@pytest.fixture(scope="module")
def reader(directory):
    return LipReader().fit(directory / "all.csv")


@pytest.fixture(scope="module")
def recording(recording_path):
    return Extractor().measure([recording_path])[0]


def get_words(reader, recording, **options):
    return [word.word for word in reader.transcribe(recording, **options)[0].words]


def get_spans(reader, recording):
    return [(word.word, word.start, word.end) for word in reader.transcribe(recording)[0].words]


def test_train_extract_add_and_scikit_learn_agree(cli, directory, reader, recording, rendered_corpus):
    cli("extract", directory / "all.csv", "-o", "features")
    cli("train", "features", "-o", "model")
    entries = list_corpus(directory / "all.csv")
    estimator = LipClassifier().fit(entries, [entry.word for entry in entries])
    grown = LipReader().fit(directory / "first.csv").add(directory / "second.csv")
    clips = Extractor().extract(rendered_corpus / "s2")
    expected_words = [prediction.word for prediction in reader.predict(clips, refuse=False)]

    assert get_words(reader, recording) == SPOKEN_WORDS
    assert estimator.predict(clips).tolist() == expected_words
    for other in (LipReader.load("model"), estimator.reader_):
        assert get_spans(other, recording) == get_spans(reader, recording)
        assert [(p.word, p.probability) for p in other.predict(clips)] == [
            (p.word, pytest.approx(p.probability, abs=1e-4)) for p in reader.predict(clips)
        ]
    assert get_words(grown, recording) == SPOKEN_WORDS
    assert [prediction.word for prediction in grown.predict(clips, refuse=False)] == expected_words


def test_one_word_is_a_vocabulary(directory, recording):
    assert get_words(LipReader().fit(directory / "one.csv"), recording) == ["two", "two"]


def test_transcripts_without_times_train_and_allow_removal(directory, recording):
    reader = LipReader().fit(directory / "texts.csv")
    assert get_words(reader, recording) == SPOKEN_WORDS
    assert get_words(reader.remove("one"), recording) == ["two", "three", "two"]


def test_threshold_and_words_limit_the_results(cli, reader, recording_path, rendered_corpus):
    reader.save("model")
    (transcript,) = cli("transcribe", "model", recording_path, "--words", "one,three", "--json").json
    assert [word["word"] for word in transcript["words"]] == ["one", "three"]
    assert "no words" in cli("transcribe", "model", recording_path, "--threshold", 1).out
    clip = rendered_corpus / "s1/two/take04.mp4"
    assert [reader.predict(clip, threshold=threshold)[0].word for threshold in (0, 1)] == ["two", None]
    with pytest.raises(InputError, match="threshold: expected a probability from 0 to 1, received 50"):
        reader.predict(clip, threshold=50)


def test_live_grammar_decides_each_sentence_at_a_pause(reader, recording_path):
    frames = read_clip(recording_path).frames
    stream = reader.live(grammar=["two one", "three two"])
    first_words = stream.push(torch.cat([frames[:60], frames[59:60].expand(75, -1, -1, -1)]))
    later_words = stream.push(frames[60:]) + stream.finish()
    assert [[word.word for word in words] for words in (first_words, later_words)] == [
        ["two", "one"],
        ["three", "two"],
    ]


def test_score_sentences_prefers_the_spoken_sentence(reader, recording_path):
    (log_probabilities,) = reader.score_sentences(
        recording_path, ["one two three two", "Two, one, three, two."]
    )
    assert log_probabilities.argmax() == 1 and log_probabilities.exp().sum() == pytest.approx(1)


def test_training_reports_progress(directory):
    calls = []
    LipReader().fit(Extractor().extract(directory / "first.csv"), progress=lambda *call: calls.append(call))
    assert len(calls) > 1 and calls == sorted(calls) and calls[-1][0] == calls[-1][1]
