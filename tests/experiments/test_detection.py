"""`evaluate --model` and `evaluate --sentences`."""

from dataclasses import replace
from pathlib import Path

import pytest

from lipspline import FeatureSet, InputError, LipReader, evaluate
from lipspline.data.corpora.entry import Entry
from lipspline.data.render import render_recording
from lipspline.data.transcripts import Word
from lipspline.data.video import write_video
from lipspline.experiments.detection import match_detections, score_detections


def test_each_reference_is_matched_once_to_its_most_probable_detection():
    references = [Entry(Path("a"), "yes", start=1, end=2), Entry(Path("a"), "no", start=3, end=4)]
    detections = [
        Word("yes", 1, 1.4, 0.5),
        Word("yes", 1.9, 2.2, 0.9),
        Word("yes", 3, 4, 1),
        Word("no", 4, 4.4, 1),
    ]
    is_hit = match_detections(detections, references)
    assert is_hit == [False, True, False, False]
    assert score_detections(is_hit, 2, seconds=1800) == (0.25, 0.5, 1 / 3, 6)
    assert score_detections([], 2, seconds=1) == (1, 0, 0, 0)


def test_model_on_clips_counts_the_answers_of_predict(make_corpus):
    corpus = make_corpus(speakers=1, words=4, takes=12, noise=0.8)
    entries = [
        replace(e, split="train" if index % 12 < 6 else "test") for index, e in enumerate(corpus.entries)
    ]
    corpus = replace(corpus, entries=tuple(entries))
    reader = LipReader().fit(corpus.split_off_word("w3")[0])
    test = corpus.select([index for index, entry in enumerate(entries) if entry.split == "test"])
    answers = [
        (answer.word, entry.word) for answer, entry in zip(reader.predict(test), test.entries, strict=True)
    ]
    hit_count = sum(answer == word for answer, word in answers)
    answer_count = sum(answer is not None for answer, _ in answers)
    hours = float(test.lengths.sum()) / 25 / 3600

    result = evaluate(corpus, model=reader).to_json()
    assert 0 < hit_count < answer_count and result["training_clips"] == 0
    assert (result["precision"], result["recall"]) == (hit_count / answer_count, hit_count / 18)
    assert result["false_alarms_per_hour"] == pytest.approx((answer_count - hit_count) / hours)
    assert evaluate(corpus.select(range(6)), model=reader).details["training_clips"] == 6
    with pytest.raises(InputError, match="no clip has a word of the model"):
        evaluate(corpus.split_off_word("w3")[1], model=reader)


def test_model_on_a_labelled_recording(cli, rendered_model):
    write_video("recording.mp4", render_recording(["three", "one", "two"]))
    (transcript,) = LipReader.load(rendered_model).transcribe("recording.mp4")
    assert transcript.text == "three one two"
    labels = zip(["Three", "other", "one"], transcript.words, strict=True)
    rows = [f"recording.mp4,{label},{word.start},{word.end}\n" for label, word in labels]
    Path("words.csv").write_text("".join(["path,word,start,end\n", *rows]))
    result = cli("evaluate", "words.csv", "--model", rendered_model, "--report", "r.html", "--json").json
    assert (result["inputs"], result["precision"], result["recall"]) == ("recordings", 1 / 3, 1 / 2)
    assert result["false_alarms_per_hour"] == pytest.approx(2 * 3600 / transcript.duration, rel=0.05)
    assert "F1 0.400" in Path("r.html").read_text()
    assert "F1 0.000" in cli("evaluate", "words.csv", "--model", rendered_model, "--threshold", 1).out
    assert (
        "splits"
        in cli("evaluate", "words.csv", "--model", rendered_model, "--splits", 2, code=1).error_lines[0]
    )


def test_sentences_are_evaluated_under_a_grammar(cli, make_corpus):
    clips = make_corpus(speakers=1, words="abcd", takes=8, noise=0.05)
    sequences, entries = [], []
    for index, text in enumerate(["a c", "b d", "a d", "b c"] * 2):
        first, second = (clips.get_segment("abcd".index(word) * 8 + index).features for word in text.split())
        sequences.append([*first.tolist(), *second.tolist()])
        entries.append(Entry(Path(f"sentence{index}"), text=text))
    FeatureSet.from_sequences(sequences, entries=entries).save("sentences")
    Path("grammar.txt").write_text("a|b c|d|never\n")
    outcome = cli("evaluate", "sentences", "--grammar", "grammar.txt", "--train-sentences", 6, "--json")
    assert (outcome.json["word_error_rate"], outcome.json["untrained"]) == (0, ["never"])
    Path("result.json").write_text(outcome.out)
    assert "Word error rate 0.0%, in 2 sentences" in cli("evaluate", "--config", "result.json").out
