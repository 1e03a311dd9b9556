"""`track_clips`: the lip contours of clips and stills, with optional overlays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lipspline.conventions import RING_POINT_COUNT, Progress
from lipspline.data.storage.outputs import check_output
from lipspline.data.storage.paths import make_absolute
from lipspline.errors import InputError
from lipspline.pipeline.driver import Measured
from lipspline.pipeline.extractor import Extractor
from lipspline.pipeline.overlay import write_overlay

_MAX_NAME_LENGTH = 50  # Characters of up to 4 bytes; file systems allow 255 bytes.


class TrackedClip(NamedTuple):
    clip: str
    lips: Measured
    overlay: Path | None

    def to_json(self) -> dict[str, Any]:
        outer, inner = self.lips.contours.split(RING_POINT_COUNT, 1)
        tensors = {"outer": outer, "inner": inner, "confidence": self.lips.confidence}
        numbers = {name: tensor.double().round(decimals=3).tolist() for name, tensor in tensors.items()}
        return {"clip": self.clip, **numbers} | ({"overlay": str(self.overlay)} if self.overlay else {})


def track_clips(
    inputs: Sequence[str | Path],
    overlay: str | Path | None = None,
    extractor: Extractor | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> tuple[list[TrackedClip], list[InputError]]:
    """The tracks of the good `inputs` and the errors of the bad ones. `overlay` is a directory."""
    stems = make_overlay_stems(inputs, Path(overlay)) if overlay else []
    for path in (Path(f"{stem}{suffix}") for stem in stems for suffix in (".mp4", ".png")):
        check_output(path, "overlay", inputs if path.exists() else (), overwrite)
    tracks, errors = {}, {}
    for index, lips in (extractor or Extractor()).stream(inputs):
        if isinstance(lips, InputError):
            errors[index] = lips
        else:
            overlay_path = (
                write_overlay(inputs[index], lips.contours, stems[index], overwrite=overwrite)
                if stems
                else None
            )
            tracks[index] = TrackedClip(str(inputs[index]), lips, overlay_path)
        if progress:
            progress(len(tracks) + len(errors), len(inputs))
    return [tracks[index] for index in sorted(tracks)], [errors[index] for index in sorted(errors)]


def make_overlay_stems(inputs: Sequence[str | Path], directory: Path) -> list[Path]:
    """A distinct DIRECTORY/NAME.overlay for each input. NAME has as many parent directories as that needs."""
    components = [
        (*path.parts[1:-1], path.name if path.is_dir() else path.stem) for path in map(make_absolute, inputs)
    ]
    depth = 1
    while len({names[-depth:] for names in components}) < len(set(components)):
        depth += 1
    stems = ["-".join(names[-depth:])[-_MAX_NAME_LENGTH:].lstrip(".") for names in components]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return [directory / f"{stem}.overlay" for stem in stems]
