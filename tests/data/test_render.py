import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader

from lipspline.data.corpora.synthetic.articulation import SpeakingStyle, articulate_word, get_word_name
from lipspline.data.corpora.synthetic.drawing import compute_lip_contours, draw_frames, sample_face
from lipspline.data.corpus import list_corpus
from lipspline.data.dataset import ClipDataset, collate
from lipspline.data.render import render_corpus, write_corpus
from lipspline.data.video import read_clip, write_video
from lipspline.errors import InputError

SMALL = {"frames": 10, "size": (36, 44)}


def test_clips_depend_only_on_their_own_seed(device):
    large, small = render_corpus(2, 2, 2, **SMALL), render_corpus(2, 1, 1, **SMALL, device=device)
    assert large.words == ("one", "one", "two", "two") * 2 and small.speakers == ("s1", "s2")
    assert (small.video.cpu().int() - large.video[[0, 4]]).abs().max() <= 1
    torch.testing.assert_close(small.contours.cpu(), large.contours[[0, 4]], atol=1e-3, rtol=0)
    assert not render_corpus(1, 1, 1, **SMALL, seed=1).video[0].equal(large.video[0])


def test_contours_outline_what_is_drawn():
    rng = np.random.default_rng(0)
    face = sample_face(rng, 0.5)
    marks = torch.tensor(
        [[1.0, 1, 1, 1, 0], [0, 1, 1, 1, 0], [0, 0, 0, 0, 0]]
    )  # red: the mouth; green: inside
    face = face._replace(skin=0 * face.skin, palette=marks)
    pose = torch.tensor([[0.5, 0.3, 0.0, 1, 1, 0, 0], [0.4, -0.8, 0.8, 0, 0, 0, 0]])
    placement = torch.tensor([[150.0, 110, 100, 0.05]] * 2)
    for image, contour in zip(
        draw_frames(face, pose, placement, (260, 300)),
        compute_lip_contours(face, pose, placement),
        strict=True,
    ):
        for channel, ring, level in zip(image, contour.split(14), (0.3, 0.5), strict=False):
            canvas = Image.new("1", (300, 260))
            ImageDraw.Draw(canvas).polygon(ring.round().flatten().tolist(), fill=1)
            outlined, drawn = np.asarray(canvas), channel.numpy() > level
            assert (outlined & drawn).sum() / (outlined | drawn).sum() > 0.94
            assert ring[:, 0].argmin() == 0 and ring[:, 0].argmax() == 7 and ring[3, 1] < ring[11, 1]


def test_words_are_distinct_and_start_and_end_at_rest():
    assert len({get_word_name(index) for index in range(3000)}) == 3000
    rng = np.random.default_rng(0)
    style = SpeakingStyle.sample(rng)
    takes = np.array(
        [[articulate_word(get_word_name(word), style, 30, rng) for _ in range(4)] for word in range(14)]
    )
    assert np.abs(takes[:, :, [0, -1]] - takes[0, 0, 0]).max() < 0.03
    distances = np.square(takes[:, None, 0] - takes[None, :, 1:].mean(2)).sum((2, 3))
    assert (distances.argmin(1) == np.arange(14)).mean() > 0.8


def test_written_corpus_loads_in_worker_processes(tmp_path):
    contours = write_corpus(tmp_path, 2, 2, 1, **SMALL)
    assert [entry.path for entry in list_corpus(tmp_path)] == list(contours)
    short = tmp_path / "s2/two/take01.mp4"
    write_video(short, read_clip(short).frames[:6])
    dataset = ClipDataset(tmp_path)
    (batch,) = DataLoader(dataset, batch_size=4, collate_fn=collate, num_workers=1, timeout=60)
    assert batch.lengths.tolist() == [10, 10, 10, 6] and not batch.video[3, 6:].any() and batch.audio is None
    assert [dataset.words[label] for label in batch.labels] == ["one", "two"] * 2
    assert batch.speakers.tolist() == [0, 0, 1, 1]
    assert (batch.video[:3].float() - render_corpus(2, 2, 1, **SMALL).video[:3]).abs().mean() < 4
    with pytest.raises(InputError, match="one size"):
        collate([dataset[0], ClipDataset(tmp_path, transform=lambda frames: frames[..., :20])[0]])


def test_grid_audio_is_as_long_as_its_video(real_data):
    dataset = ClipDataset(real_data / "grid-digits", audio_rate=16000)
    batch = collate([dataset[0], dataset[499]])
    assert (batch.audio_lengths / 16000 - batch.lengths / 25).abs().max() < 0.1 and batch.audio.std() > 0.005
