"""Word accuracy with and without a pretrained encoder. No tested clip is in the unlabelled video.

python benchmarks/pretraining.py news|grid [--quick] [--work-directory DIR]
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from reporting import print_table
from torchmetrics.functional.text import word_error_rate

from lipspline import Extractor, FeatureSet, LipReader, evaluate, pretrain_encoder
from lipspline.data.corpus import Entry, list_corpus
from lipspline.experiments.detection import match_detections, score_detections

DATA = Path(os.environ.get("LIPSPLINE_DATA", "data"))
SPEECH_MODELS = {"log-mel": None, "whisper-tiny": "openai/whisper-tiny"}
GRID_VOCABULARIES = {
    "digits": ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
    "colours": ["blue", "green", "red", "white"],
    "letters": list("abcdefghijklmnopqrstuvxyz"),
}
WIDENING_SECONDS = 0.08


def list_videos(corpus: str) -> tuple[list[Path], dict[str, list[Entry]]]:
    """The unlabelled videos, and the labelled cuts of each vocabulary."""
    if corpus == "news":
        return sorted((DATA / "news-unlabelled").glob("*.mp4")), {
            "news": list_corpus(DATA / "news/words.csv")
        }
    unlabelled = sorted((DATA / "grid-s1").glob("*.mp4"))[::2]
    cuts = [entry for entry in list_corpus(DATA / "grid-s1") if entry.path not in set(unlabelled)]
    return unlabelled, {
        name: [e for e in cuts if e.word in words] for name, words in GRID_VOCABULARIES.items()
    }


def cut_clips(recordings: FeatureSet, cuts: list[Entry], margin: float = 0.0) -> FeatureSet:
    indices = {entry.path.name: index for index, entry in enumerate(recordings.entries)}
    spans = [
        (indices[cut.path.name], cut.start - margin - 1e-4, cut.end + margin - 1e-4, cut) for cut in cuts
    ]
    return recordings.cut_segments(spans)


def remove_context(clips: FeatureSet) -> FeatureSet:
    """Each clip as a recording of its own, like a file that was cut tightly."""
    features, times, weights = zip(*map(clips.get_segment, range(len(clips))), strict=True)
    names = {"feature_names": clips.feature_names, "entries": clips.entries, "settings": clips.settings}
    return FeatureSet.from_sequences(features, times=times, weights=weights, **names)


def measure_sentences(recordings: FeatureSet, encoder: Path | None) -> list[str]:
    """Train on some of GRID's labelled sentences. The keywords' F1 and the word errors in the others."""
    paths = sorted((DATA / "grid-s1").glob("*.mp4"))[1::2]
    cuts = {path: [] for path in paths}
    for cut in sorted(list_corpus(DATA / "grid-s1"), key=lambda cut: cut.start):
        cuts.get(cut.path, []).append(cut)
    train_cuts = [cut for path in paths[::5] for cut in cuts[path]]
    test_paths = [*paths[1::5], *paths[3::5]]
    names = [entry.path.name for entry in recordings.entries]
    test = recordings.select([names.index(path.name) for path in test_paths])

    keywords = {*GRID_VOCABULARIES["digits"], *GRID_VOCABULARIES["colours"]}
    reader = LipReader(encoder=encoder).fit(
        cut_clips(recordings, [c for c in train_cuts if c.word in keywords])
    )
    transcripts = zip(reader.transcribe(test), test_paths, strict=True)
    is_hit = [
        hit for transcript, path in transcripts for hit in match_detections(transcript.words, cuts[path])
    ]
    f1 = score_detections(is_hit, 2 * len(test), float(test.durations.sum())).f1

    reader = LipReader(encoder=encoder).fit(cut_clips(recordings, train_cuts))
    grammar = " ".join("|".join({cut.word for cut in train_cuts[slot::6]}) for slot in range(6))
    transcripts = zip(reader.transcribe(test, [grammar]), test_paths, strict=True)
    texts = [[" ".join(w.word for w in words) for words in (t.words, cuts[path])] for t, path in transcripts]
    return [f"{f1:.2f}", f"{100 * word_error_rate(*map(list, zip(*texts, strict=True))):.1f}"]


def run_benchmark(corpus: str, directory: Path, is_quick: bool) -> None:
    unlabelled, vocabularies = list_videos(corpus)
    if is_quick:
        name, cuts = next(iter(vocabularies.items()))
        words = sorted({cut.word for cut in cuts})[:2]
        cuts = [cut for word in words for cut in [cut for cut in cuts if cut.word == word][:3]]
        unlabelled, vocabularies = unlabelled[: 40 if corpus == "news" else 15], {name: cuts}
    encoders = {}
    for name, speech_model in list(SPEECH_MODELS.items())[: 1 if is_quick else None]:
        encoders[name] = directory / f"{corpus}-{name}.safetensors"
        if not encoders[name].exists():
            start = time.process_time()
            steps = 50 if is_quick else None
            result = pretrain_encoder(unlabelled, encoders[name], speech_model=speech_model, steps=steps)
            print(
                f"{name}: {result.seconds / 60:.1f} minutes in {time.process_time() - start:.0f} CPU s; "
                f"{result.match_accuracy:.0%} matched among {result.candidate_count}; "
                f"{len(result.audio_delays)} files out of sync, {len(result.skipped)} left out"
            )
    recordings_path = directory / f"{corpus}-features.safetensors"
    if not recordings_path.exists():
        paths = sorted({cut.path for cuts in vocabularies.values() for cut in cuts})
        Extractor().extract([Entry(path) for path in paths]).save(recordings_path)
    recordings = FeatureSet.load(recordings_path)

    for vocabulary, cuts in vocabularies.items():
        clips = cut_clips(recordings, cuts)
        conditions = {
            "No encoder": (clips, None),
            "Wider cuts": (cut_clips(recordings, cuts, WIDENING_SECONDS), None),
        }
        conditions |= {f"Encoder, {name}": (clips, path) for name, path in encoders.items()}
        conditions |= {
            f"Encoder, {name}, no context": (remove_context(clips), path) for name, path in encoders.items()
        }
        sizes = (1,) if is_quick else (1, 3) if vocabulary == "letters" else (1, 5, 10)
        rows = [
            [
                name,
                *(
                    f"{100 * evaluate(data, train_per_word=n, splits=10, encoder=path).accuracy:.1f}"
                    for n in sizes
                ),
            ]
            for name, (data, path) in conditions.items()
        ]
        print_table(f"{vocabulary}: % correct, by training clips per word", ["", *map(str, sizes)], rows)
    if corpus == "grid" and not is_quick:
        rows = [
            [name, *measure_sentences(recordings, path)] for name, path in {"none": None, **encoders}.items()
        ]
        print_table("100 sentences, after training on 50", ["Encoder", "Keyword F1", "% word errors"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", default="news", choices=["news", "grid"])
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that it works")
    parser.add_argument(
        "--work-directory", type=Path, help="keep the encoders and features here, and reuse them"
    )
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary:
        run_benchmark(arguments.corpus, arguments.work_directory or Path(temporary), arguments.quick)
