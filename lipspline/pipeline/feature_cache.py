"""An in-memory LRU cache of measured clips, for callers that ask for the same clips repeatedly."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.storage.paths import VIDEO_SUFFIXES
from lipspline.pipeline.driver import Measured
from lipspline.pipeline.extractor import Extractor
from lipspline.pipeline.sources import Source

MAX_FRAME_COUNT = 1_000_000  # 11 hours of video, in 0.8 GB.
_cache: OrderedDict[tuple[str, str], Measured] = OrderedDict()
_lock = threading.Lock()


def measure_cached(extractor: Extractor, sources: Sequence[Source]) -> list[Measured]:
    """`extractor.measure(sources)`. Clips are keyed by content, so a changed file is measured again."""
    settings = repr((extractor.settings, extractor.framing, extractor.face))
    keys = [(settings, _compute_digest(source, extractor.fps)) for source in sources]
    with _lock:
        if missing := {key: source for key, source in zip(keys, sources, strict=True) if key not in _cache}:
            _cache.update(zip(missing, extractor.measure(list(missing.values())), strict=True))
        for key in keys:
            _cache.move_to_end(key)
        results = [_cache[key] for key in keys]
        frame_count = sum(len(lips.times) for lips in _cache.values())
        while frame_count > MAX_FRAME_COUNT:
            frame_count -= len(_cache.popitem(last=False)[1].times)
    return results


def _compute_digest(source: Source, default_fps: float) -> str:
    if isinstance(source, Entry):
        states_rate = source.path.suffix.lower() in VIDEO_SUFFIXES
        return compute_clip_digest(source) + ("" if states_rate else repr(default_fps))
    digest = hashlib.sha256(repr(source.pixels.shape).encode() + source.times.tobytes())
    digest.update(np.ascontiguousarray(source.pixels).data)
    return digest.hexdigest()
