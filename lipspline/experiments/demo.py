"""The whole pipeline on a rendered corpus, whose true contours are known."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain, count
from os.path import lexists
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lipspline.conventions import RING_POINT_COUNT, Progress
from lipspline.data.corpora.synthetic.articulation import get_word_name
from lipspline.data.render import render_clips, render_recording, write_corpus
from lipspline.data.storage.outputs import check_output, open_output
from lipspline.data.transcripts import Transcript
from lipspline.data.video import read_clip, write_video
from lipspline.experiments.evaluation import evaluate
from lipspline.pipeline.overlay import draw_caption, draw_contours, make_contact_sheet, save_picture
from lipspline.reader.lip_reader import LipReader
from lipspline.vision.contours import compute_contour_error

SPEAKERS, WORDS, TAKES = 4, 6, 6
_SPLIT_COUNT = 20
_SPOKEN_WORD_IDS = (2, 0, 4, 3, 1)
_ANIMATION_SIZE, _ANIMATION_STEP = (330, 270), 2  # pixels; frames
_SHOWN_FRAME_COUNT = 6
_SPEECH_FRAMES = slice(4, 23)  # of 30; the mouth is at rest in the others
_FILE_NAMES = {
    "corpus": "corpus",
    "model": "model.safetensors",
    "picture": "demo.png",
    "new_clip": "new-clip.mp4",
    "recording": "recording.mp4",
    "animation": "demo.webp",
}


def run_demo(
    directory: Path, device: str | None, open_stage: Callable[[str], AbstractContextManager[Progress]]
) -> dict[str, Any]:
    """Render, track, train and evaluate, and return the JSON result. `open_stage(title)` wraps each step."""
    candidates = chain([directory], (directory / f"run{number}" for number in count(2)))
    directory = next(path for path in candidates if not any(lexists(path / n) for n in _FILE_NAMES.values()))
    paths = {key: directory / name for key, name in _FILE_NAMES.items()}
    check_output(paths["model"], "model")
    reader = LipReader(device=device)
    with open_stage("Rendering") as progress:
        truth = write_corpus(paths["corpus"], SPEAKERS, WORDS, TAKES, device=reader.device, progress=progress)
        *_, new_clip = render_clips(1, 1, TAKES + 1)
        write_video(paths["new_clip"], new_clip.video)
        spoken_words = [get_word_name(word_id % WORDS) for word_id in _SPOKEN_WORD_IDS]
        write_video(paths["recording"], render_recording(spoken_words))
    with open_stage("Tracking") as progress:
        features = reader.extractor.extract(paths["corpus"], progress=progress)
    with open_stage("Training and evaluating") as progress:
        reader.fit(features).save(paths["model"])
        known_speakers = evaluate(features, splits=_SPLIT_COUNT, device=reader.device, progress=progress)
        new_speakers = evaluate(features, None, "speaker-independent", train_fraction=1, device=reader.device)

    contours = features.read_padded("contours")
    indices = [(speaker * WORDS + speaker) * TAKES for speaker in range(SPEAKERS)]  # a different word each
    rows = [
        (read_clip(features.entries[i].path).frames[_SPEECH_FRAMES], contours[i, _SPEECH_FRAMES])
        for i in indices
    ]
    save_picture(make_contact_sheet(rows, _SHOWN_FRAME_COUNT), paths["picture"])
    outer, inner = contours.split(RING_POINT_COUNT, 2)
    true_contours = torch.stack([truth[entry.path] for entry in features.entries])
    true_outer, true_inner = true_contours.split(RING_POINT_COUNT, 2)
    (lips,) = reader.extractor.measure([paths["recording"]])
    (transcript,) = reader.transcribe(lips)
    _save_animation(paths["animation"], paths["recording"], lips.contours, transcript)
    return {
        "data": "rendered",
        "clips": len(features),
        "accuracy": known_speakers.accuracy,
        "protocol": known_speakers.describe_splits(),
        "new_speaker_accuracy": new_speakers.accuracy,
        "outer_error": float(compute_contour_error(outer, true_outer).mean()),
        "inner_error": float(compute_contour_error(inner, true_inner, true_outer).mean()),
        "said": " ".join(spoken_words),
        "read": transcript.text,
        "new_word": new_clip.word,
        **{key: str(path) for key, path in paths.items()},
    }


def _save_animation(path: Path, recording_path: Path, contours: Tensor, transcript: Transcript) -> None:
    frames, times = read_clip(recording_path)
    images = []
    for index in range(0, len(times), _ANIMATION_STEP):
        image = draw_contours(frames[index].permute(1, 2, 0).numpy(), contours[index], _ANIMATION_SIZE)
        draw_caption(image, transcript.words, float(times[index]))
        images.append(Image.fromarray(image))
    milliseconds = round(1000 * float(times[_ANIMATION_STEP]))
    with open_output(path, "picture") as temporary:
        images[0].save(temporary, save_all=True, append_images=images[1:], duration=milliseconds, loop=0)
