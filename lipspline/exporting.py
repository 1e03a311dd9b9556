"""A trained reader as one ONNX graph, from a clip's mouth crops to its words' probabilities."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import config as fx_config

from lipspline.checks import check_count, check_positive
from lipspline.data.render import render_corpus
from lipspline.data.storage.outputs import check_output, open_output
from lipspline.errors import InputError
from lipspline.pipeline.driver import MIN_CONFIDENCE
from lipspline.reader.inputs import NO_VIDEO
from lipspline.reader.lip_reader import LipReader
from lipspline.reader.recognizer import Recognizer
from lipspline.vision.timeline import Timeline
from lipspline.vision.tracker import make_working_crops
from lipspline.words.sequences import FeatureSequence

KIND = "ONNX model"
_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_MIN_TORCH_VERSION = "2.14"  # As in the extra: earlier exporters cannot translate these ops.
_TRACED_FRAME_COUNT, _CHECKED_FRAME_COUNT = 17, 25  # They differ, so the check covers the dynamic length.
_MIN_SIDE, _MAX_SIDE = 16, 1024
_PROBABILITY_TOLERANCE = 0.01


class CropsToProbabilities(nn.Module):
    """One clip's uint8 mouth crops `(T, 3, H, W)`, `fps` of them a second, to probabilities `(words,)`."""

    def __init__(self, reader: LipReader, fps: float) -> None:
        super().__init__()
        self.lips = copy.deepcopy(reader.extractor.module).cpu()
        self.encoder = reader.active_encoder and copy.deepcopy(reader.active_encoder).cpu()
        state = reader.recognizer.get_state()
        self.recognizer = Recognizer.from_state(reader.recipe, *state, torch.device("cpu"))
        self.classifier = self.recognizer.classifier  # Registers its tensors.
        self.columns = reader.column_indices
        self.fps = fps

    def forward(self, video: Tensor) -> Tensor:
        frame_indices = torch.arange(video.shape[0], device=video.device)
        times = frame_indices[None] / self.fps
        valid_mask = torch.ones_like(times, dtype=torch.bool)
        crops = make_working_crops(video[None] / 255, valid_mask)
        timeline = Timeline(times, frame_indices)
        pose, search_confidence = self.lips.tracker.find_poses(crops, valid_mask, timeline)
        features, *_, confidence = self.lips.measure_lips(
            crops, pose, search_confidence, valid_mask, timeline
        )

        weights = confidence * (confidence > MIN_CONFIDENCE)
        clip = FeatureSequence(features, times, weights)
        clip = self.encoder.append_features(clip) if self.encoder else clip
        clip = clip._replace(features=clip.features[..., self.columns])
        return self.recognizer.compute_probabilities(clip)[0]


def export_onnx(
    reader: LipReader,
    path: str | Path,
    size: tuple[int, int] = (96, 96),
    fps: float | None = None,
    overwrite: bool = False,
) -> None:
    """Write `reader` as an ONNX graph that needs neither torch nor lipspline, and check it in onnxruntime.

    Its input `video` is one clip of uint8 RGB mouth crops `(T, 3, *size)`, of any length T. Its output
    `probabilities` is `(words,)`, in the order of the JSON list `words` in the file's metadata. The
    remainder to 1 is the probability that the clip shows none of the words.

    Args:
        size: the crops' height and width.
        fps: their frames a second; by default those of the training clips.
    """
    fps = reader.extractor.fps if fps is None else fps
    _check_request(reader, size, fps)
    check_output(path, KIND, overwrite=overwrite)
    module = CropsToProbabilities(reader, fps).eval().requires_grad_(False)
    clip = render_corpus(1, 1, 1, _CHECKED_FRAME_COUNT, size).video[0]
    with _silence_exporter():
        program = torch.onnx.export(
            module,
            (clip[:_TRACED_FRAME_COUNT].clone(),),
            input_names=["video"],
            output_names=["probabilities"],
            dynamic_shapes=({0: torch.export.Dim.AUTO},),
            dynamo=True,
            optimize=False,  # it would drop the tiny constants that keep divisions finite
            verbose=False,
        )
    assert program is not None
    _simplify_graph(program.model)
    program.model.metadata_props.update(words=json.dumps(reader.words), fps=repr(fps))
    with open_output(path, KIND, overwrite) as temporary:
        program.save(temporary)
        _check_in_onnxruntime(temporary, module, clip)


def _check_request(reader: LipReader, size: tuple[int, int], fps: float) -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(f"exporting needs lipspline's extra onnx; run: pip install {' '.join(missing)}")
    if torch.__version__ < _MIN_TORCH_VERSION:
        raise InputError(f"exporting needs torch {_MIN_TORCH_VERSION} or later; upgrade torch")
    if reader.recognizer and not reader.reads_video:
        raise InputError(NO_VIDEO)
    if (reader.recipe.vision, reader.recipe.classifier) != ("default", "warped"):
        raise InputError("only a model of the default recipe, with its own classifier, can be exported")
    for side in size:
        check_count("size", side, _MIN_SIDE, _MAX_SIDE)
    check_positive("fps", fps)


def _simplify_graph(model: Any) -> None:
    """Fold the constants of an `onnxscript.ir.Model`, and drop its nodes' debugging metadata."""
    from onnxscript import optimizer

    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    for node in model.graph:
        node.metadata_props.clear()


def _check_in_onnxruntime(path: Path, module: nn.Module, clip: Tensor) -> None:
    from onnxruntime import InferenceSession

    session = InferenceSession(str(path), providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"video": clip.contiguous().numpy()})
    error = float((torch.from_numpy(actual) - module(clip)).abs().max())
    if not error < _PROBABILITY_TOLERANCE:
        raise InputError(
            f"onnxruntime's probabilities differ from torch's by {error:.2g}, so nothing was written; "
            f"upgrade torch, {', '.join(_PACKAGES)}"
        )


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's warnings about its internals, and its stack traces, which are slow."""
    previous_level, previous_setting = logging.root.manager.disable, fx_config.do_not_emit_stack_traces
    logging.disable(logging.WARNING)
    fx_config.do_not_emit_stack_traces = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
        fx_config.do_not_emit_stack_traces = previous_setting
