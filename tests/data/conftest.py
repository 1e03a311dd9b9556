import numpy as np
import pytest

from lipspline.data.render import render_corpus


@pytest.fixture(scope="session")
def clean():
    """Twelve frames `(T, H, W, 3)` that differ from each other and from their mirror images."""
    frames = render_corpus(1, 1, 1, frames=12, size=(64, 88)).video[0].permute(0, 2, 3, 1).numpy().copy()
    frames[:, :16, :24] = (20 * np.arange(12))[:, None, None, None]
    frames.flags.writeable = False
    return frames
