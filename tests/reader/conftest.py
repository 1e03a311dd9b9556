import pytest
import torch

from lipspline.data.render import render_corpus
from lipspline.data.video import write_video


@pytest.fixture(scope="session")
def recording_path(tmp_path_factory):
    """A later take of two, one, three and two by the first rendered speaker, 1.2 s each."""
    clips = render_corpus(speakers=1, words=3, takes=6)
    path = tmp_path_factory.mktemp("recording") / "recording.mkv"
    words = ["two", "one", "three", "two"]
    takes = [clips.video[clips.words.index(word) + 4 + index // 3] for index, word in enumerate(words)]
    write_video(path, torch.cat(takes))
    return path
